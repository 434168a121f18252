// @ts-check
// One history for all that the visitor changes in this tab: text, files, settings and masks. It outlives a reload.

import { all, isSame, on, pick } from "./dom.js";
import * as drafts from "./drafts.js";
import * as storage from "./storage.js";
import * as store from "./store.js";

/** @typedef {Record<string, any>} Settings */
/** @typedef {{place: any, names: string[], before: Settings, after: Settings}} Change `place` is a lesson's step, or null. */

const MOST_CHANGES = 500;
const MOST_STORED = 2_500_000; // characters; a tab's storage takes about twice that
const ONE_BURST_MS = 1500; // of typing, which is undone as a whole

/** @type {Change[]} */
let done = [];
/** @type {Change[]} */
let undone = [];
let typedAt = 0;

/** It must run before a link is opened, which is a change like any other. */
export function start() {
  ({ done, undone } = storage.read("history", "sessionStorage") ?? { done, undone });
  store.onWork(record);
  store.subscribe(renderButtons);
  addEventListener("pagehide", keep);
  document.addEventListener("visibilitychange", keep);
}

/** @type {(before: Settings, after: Settings, typing: boolean) => void} */
function record(before, after, typing) {
  const names = differing(before, after);
  if (!names.some((name) => name in store.config.titles)) return;
  // Text that was typed and then undone stays in the history, as a change and its reverse.
  if (undone.some((change) => change.names.includes("text"))) done.push(...undone.toReversed(), ...undone.map(reversed));
  undone = [];
  const last = done.at(-1);
  const goesOn = typing && Date.now() - typedAt < ONE_BURST_MS && !drafts.losesMuch(before, after);
  const isOneBurst = goesOn && last && isSame(last.place, store.lesson) && names.every((name) => last.names.includes(name));
  typedAt = typing ? Date.now() : 0;
  if (isOneBurst) return void (last.after = pick(after, Object.keys(last.after)));
  // A step starts from its own settings whenever it is opened, so a change there holds all that differs from those.
  const fromTheStep = store.lesson ? differing(store.stepSettings(store.lesson), before) : [];
  const touchesExamples = [...names, ...fromTheStep].some((name) => store.config.groups.source.includes(name));
  const kept = [...names, ...fromTheStep, ...(touchesExamples ? ["source", ...store.config.groups.source] : [])];
  done = [...done.slice(1 - MOST_CHANGES), { place: store.lesson, names, before: pick(before, kept), after: pick(after, kept) }];
}

/** @type {(before: Settings, after: Settings) => string[]} */
function differing(before, after) {
  const skipped = [...store.config.groups.neverUndone, "capacities"];
  return Object.keys(after).filter((name) => !skipped.includes(name) && before[name] !== after[name] && !isSame(before[name], after[name]));
}

/** @type {(change: Change) => Change} */
const reversed = (change) => ({ ...change, before: change.after, after: change.before });

/** @param {string} way "undo" or "redo" */
function go(way) {
  const [from, to] = way === "undo" ? [done, undone] : [undone, done];
  const change = from.pop();
  if (!change) return;
  to.push(change);
  typedAt = 0;
  const place = store.placeOf(change.place);
  if (place || !change.place) store.restore(place, way === "undo" ? change.before : change.after);
}

export function renderButtons() {
  for (const button of all("[data-history]")) {
    const change = (button.dataset.history === "undo" ? done : undone).at(-1);
    const titles = new Set(change?.names.map((name) => store.config.titles[name]).filter(Boolean));
    Object.assign(button, { disabled: !change, title: [...titles].join(", ") });
  }
}

/** The latest changes, as many as fit. */
function keep() {
  let room = MOST_STORED;
  /** @type {(changes: Change[]) => Change[]} */
  const latest = (changes) => changes.toReversed().filter((change) => (room -= JSON.stringify(change).length) > 0).reverse();
  storage.write("history", { done: latest(done), undone: latest(undone) }, "sessionStorage");
}

on("click", "[data-history]", (/** @type {any} */ button) => go(button.dataset.history));

on("keydown", "body", (/** @type {unknown} */ _, /** @type {any} */ event) => {
  const key = (event.ctrlKey || event.metaKey) && !event.altKey && event.key.toLowerCase();
  if (!["z", "y"].includes(key) || event.target.matches("[data-when-done], [data-filter]")) return;
  event.preventDefault();
  go(key === "y" || event.shiftKey ? "redo" : "undo");
});
