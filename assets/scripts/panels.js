// Asks for panels and shows them. A panel's HTML was escaped by the server.
//
// A result carries the settings that it was made from. Whenever they differ from the controls it is dimmed, and
// either asked for again or, if it waits for a button, given a note that names the difference.

import { all, button, byId, download, isSame, make, notice, on, pick } from "./dom.js";
import * as gradio from "./gradio.js";
import * as plots from "./plots.js";
import * as storage from "./storage.js";
import * as store from "./store.js";
import * as tokens from "./tokens.js";
import { upgraded } from "./upgrading.js";

const MOST_KEPT = 40;
const MOST_STORED = 500_000; // characters of one result
const RETRY_MS = 2000;

export const panels = new Map();
const finished = new Map(); // results by key, oldest first
const listeners = [];
const drawers = new Map(); // by panel
let pausedFor = null; // what the page is busy with, such as an upload

export function start() {
  for (const root of all("[data-panel]")) {
    const name = root.dataset.panel;
    const [bar, body] = root.children;
    // `shown` is the result on show, `run` the request under way, and `stopped` why the last one ended early.
    panels.set(name, { name, root, bar, body, ...store.config.sections[name], shown: null, run: null, stopped: null });
  }
  const inputs = inputsOf(panels.get("pack"), store.resolved({}));
  finished.set(keyOf("pack", inputs), { ...store.config.firstPanel, inputs });
  for (const panel of panels.values()) {
    const result = storage.read(`result/${panel.name}`);
    if (!result || (result.server ?? store.config.server) !== store.config.server) continue;
    const given = upgraded(result.inputs);
    result.inputs = inputsOf(panel, store.resolved({ ...(given.architecture && store.settings()), ...given })); // a tiny model is no one's
    finished.set(keyOf(panel.name, result.inputs), result);
  }
  store.subscribe((typing) => panels.forEach((panel) => follow(panel, typing)));
  addEventListener("online", retry);
}

/** The listener is called whenever a panel has changed. */
export function subscribe(listener) {
  listeners.push(listener);
}

/** For a view's script: `draw` gets the panel whenever its HTML has been replaced. */
export function onShow(name, draw) {
  drawers.set(name, draw);
}

export const inputsOf = (panel, settings = store.settings()) => pick(settings, panel.reads);
export const resultFor = (panel, inputs) => finished.get(keyOf(panel.name, inputs));
const keyOf = (name, inputs) => JSON.stringify([name, inputs]);
const isOpen = (panel) => !panel.root.closest("[role=tabpanel][hidden]");

function follow(panel, typing = false) {
  const inputs = inputsOf(panel);
  if (panel.stopped && !isSame(panel.stopped.inputs, inputs)) panel.stopped = null;
  if (!panel.onDemand && panel.run && !isSame(panel.run.inputs, inputs)) stop(panel);
  const isCurrent = panel.shown && !panel.shown.status && isSame(panel.shown.inputs, inputs);
  if (isOpen(panel) && !isCurrent && !panel.run && !panel.stopped) {
    const known = resultFor(panel, inputs);
    if (known) show(panel, known);
    else if (!panel.onDemand && !pausedFor) run(panel, typing ? panel.pauseMs : 0);
  }
  if (!isOpen(panel) && panel.shown?.failed && !panel.onDemand) panel.shown.inputs = null; // try again on return
  refresh(panel);
}

export async function run(panel, delay = 0) {
  stop(panel);
  const current = { inputs: inputsOf(panel), controller: new AbortController(), status: "Updating" };
  const { inputs, controller: { signal } } = current;
  Object.assign(panel, { run: current, stopped: null });
  if (panel.onDemand) current.status = "Waiting for a turn";
  refresh(panel);
  try {
    if (delay) await new Promise((resolve) => setTimeout(resolve, delay));
    for await (const value of gradio.call(panel.name, inputs, signal)) {
      if (signal.aborted) return;
      Object.assign(current, { status: value.status, progress: value.progress });
      const result = { ...value, inputs, server: store.config.server };
      if (!value.status && !value.failed) keep(panel, result);
      if (value.data.reset) { // a setting that no longer applies
        store.change(value.data.reset, { byVisitor: false });
        return panel.onDemand ? run(panel) : undefined;
      }
      if (value.html !== null) show(panel, result);
      refresh(panel);
    }
  } catch (error) {
    if (signal.aborted) return;
    const isUnreachable = error instanceof gradio.Unreachable;
    const outage = panel.onDemand
      ? "This run stopped, because the server could not be reached or was full. Your work is kept. Run it again."
      : "The server cannot be reached, or is full. Your work is kept. Trying again.";
    const why = isUnreachable ? outage : error.message;
    sayIfPartial(panel, "This run stopped before it ended.");
    panel.stopped = { inputs, why, willRetry: isUnreachable && !panel.onDemand };
    if (panel.stopped.willRetry) setTimeout(retry, RETRY_MS); // a server that comes back sends no event
  }
  if (panel.run === current) panel.run = null;
  refresh(panel);
}

function stop(panel) {
  panel.run?.controller.abort();
  panel.run = null;
}

/** In place of a headline that says the run is under way. */
function sayIfPartial(panel, words) {
  if (panel.shown?.status) panel.body.querySelector(".lead")?.replaceChildren(words);
}

function retry() {
  for (const panel of panels.values()) {
    if (!panel.stopped?.willRetry) continue;
    panel.stopped = null;
    follow(panel);
  }
}

function keep(panel, result) {
  finished.set(keyOf(panel.name, result.inputs), result);
  const isSmall = panel.onDemand && JSON.stringify(result).length < MOST_STORED;
  if (isSmall) storage.write(`result/${panel.name}`, result); // a run takes a while, so its last result outlives a reload
  if (finished.size > MOST_KEPT) finished.delete(finished.keys().next().value);
}

export function pause(reason) {
  pausedFor = reason;
  panels.forEach(refresh);
}

export function stopAll() {
  pausedFor = "Stopped";
  panels.forEach(stop);
}

export function resume() {
  pausedFor = null;
  for (const panel of panels.values()) {
    if (panel.shown?.failed && !panel.onDemand) panel.shown.inputs = null; // an expired file may be back
    follow(panel);
  }
}

function show(panel, result) {
  const focused = panel.body.contains(document.activeElement) && document.activeElement.id;
  const reusable = plots.detach(panel.body);
  const unfolded = all("details[id][open]", panel.body).map((details) => details.id);
  panel.shown = result;
  panel.body.innerHTML = result.html;
  for (const id of unfolded) byId(id)?.setAttribute("open", "");
  tokens.attach(panel);
  drawers.get(panel.name)?.(panel);
  plots.attach(panel, reusable);
  if (!result.status) addDownloads(panel, result);
  if (result.data.needsAttention) panel.root.closest("details").open = true;
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

function refresh(panel) {
  const { shown, run, stopped } = panel;
  const status = pausedFor ?? run?.status;
  const madeFrom = run && panel.onDemand ? run.inputs : shown?.inputs; // of what is on show, or is about to be
  const differences = panel.onDemand && madeFrom ? differencesOf(madeFrom, inputsOf(panel)) : [];
  const isWaiting = Boolean(run?.status) && shown?.inputs !== run.inputs;
  const isStale = Boolean(shown) && (Boolean(pausedFor) || isWaiting || !isSame(shown.inputs, inputsOf(panel)));

  const parts = [];
  if (status) { // no animation, which would take from the timings
    parts.push(Object.assign(make("progress"), { value: run?.progress ?? 0.05 }), make("span", "", status));
  }
  if (stopped) parts.push(make("p", "note", stopped.why));
  if (differences.length) {
    const note = make("p", "note outdated", `This ${run ? "run" : "result"} is for other settings: ${differences.join("; ")}.`);
    note.append(button("Run with the present ones", () => runNow(panel.name)));
    parts.push(note);
  } else if (shown?.status && !run && !stopped && panel.onDemand) {
    parts.push(make("p", "note", "What is shown is incomplete."));
  }
  panel.bar.replaceChildren(...parts);
  panel.root.classList.toggle("stale", isStale);
  panel.root.setAttribute("aria-busy", Boolean(status));
  if (panel.onDemand) {
    byId(`run-${panel.name}`).disabled = Boolean(status) && !differences.length;
    byId(`cancel-${panel.name}`).disabled = !run;
  }
  for (const listener of listeners) listener(panel);
}

/** In words, such as "Seed was 0". */
function differencesOf(before, now) {
  const { titles, choices } = store.config;
  const words = Object.keys(before)
    .filter((name) => !isSame(before[name], now[name]))
    .map((name) => {
      const value = before[name];
      if (typeof value === "number") return `${titles[name]} was ${value}`;
      const isNameable = typeof value === "string" && !["text", "model_version"].includes(name);
      if (isNameable) return `${titles[name]} was “${choices[name]?.[value] ?? (value || "the default")}”`;
      return `${titles[name]} changed`;
    });
  return [...new Set(words)];
}

function addDownloads(panel, { files, data }) {
  const offered = data.format ? { [`${panel.name}.json`]: null } : files;
  const buttons = Object.entries(offered).map(([name, content]) =>
    button(`Download ${name}`, () => download(name, content ?? JSON.stringify(data))),
  );
  if (buttons.length) panel.body.appendChild(make("div", "downloads")).append(...buttons);
}

const runNow = (name) => run(panels.get(name));

on("click", "[data-run]", ({ dataset }) => runNow(dataset.run));

on("click", "[data-cancel]", ({ dataset }) => {
  const panel = panels.get(dataset.cancel);
  const isPartial = panel.shown?.status;
  stop(panel);
  sayIfPartial(panel, "This run was cancelled before it ended.");
  panel.stopped = { inputs: inputsOf(panel), why: isPartial ? "Cancelled. What is shown is incomplete." : "Cancelled." };
  refresh(panel);
});

/** A download that is too large to come with its panel. */
on("click", "[data-download]", async (target) => {
  const { download: name } = target.dataset;
  target.disabled = true;
  const result = await gradio.ask(name, inputsOf(store.config.sections[name])).catch(() => ({ failed: true }));
  target.disabled = false;
  const problem = new DOMParser().parseFromString(result.html ?? "", "text/html").querySelector(".problem")?.firstChild;
  if (result.failed) return notice(`The download could not be made. ${problem?.textContent ?? "Try it again."}`);
  for (const [file, content] of Object.entries(result.files)) {
    download(file, file.endsWith(".zip") ? await (await fetch(`data:;base64,${content}`)).blob() : content);
  }
});
