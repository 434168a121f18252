// The one home of the visitor's state. Controls, lessons and links change it here, and everything else follows it.
//
// The setting `source` names the examples in force: a sample, or a draft. A draft is the visitor's text or file,
// with the options for reading it. Editing a sample makes a new draft, so nothing that was typed is ever overwritten.
// A lesson works on borrowed settings, and the visitor's own wait until it closes.

import { isSame, pick } from "./dom.js";
import * as progress from "./progress.js";
import * as storage from "./storage.js";

/** @type {any} */
export const config = {}; // from demos/page/events.py
export const drafts = new Map();
export let lesson = null; // the place of a step, while one is open

const listeners = [];
let own;
let borrowed = null;

export function load(given) {
  Object.assign(config, given);
  for (const key of storage.keys("draft/")) drafts.set(key, storage.read(key));
  addEventListener("storage", takeDraftsOfOtherTabs);
  const saved = storage.read("state", "sessionStorage") ?? storage.read("state") ?? {}; // this tab's, or the latest
  own = { ...defaults(), ...saved.own };
  progress.start(config.releasedPositions);
  lesson = placeOf(saved.lesson);
  borrowed = lesson && { ...defaults(), ...saved.borrowed };
}

/** A stored place of any release. Null if there is no such step. */
export function placeOf(stored) {
  const place = progress.placeFrom(stored);
  if (!place || !Object.hasOwn(config.steps, place.id)) return null;
  return config.quickPath.includes(place.id) ? place : { id: place.id };
}

/** Or a change of options here would write this tab's old copy of a draft over what was typed there. */
function takeDraftsOfOtherTabs({ key }) {
  if (!key?.includes("/draft/")) return;
  for (const each of storage.keys("draft/")) drafts.set(each, storage.read(each));
  for (const listener of listeners) listener(true);
}

export function defaults() {
  const names = Object.keys(config.defaults).filter((name) => !config.groups.source.includes(name));
  return { ...pick(config.defaults, names), source: "secret" };
}

/** The settings in force, with the source's text, file and options among them. */
export const settings = () => resolved(borrowed ?? own);

export function resolved(given) {
  const source = drafts.has(given.source) || config.samples[given.source] ? given.source : "secret";
  return { ...config.defaults, ...given, ...(drafts.get(source) ?? { text: config.samples[source].text }), source };
}

/** The listener is told whether the visitor is still typing. */
export function subscribe(listener) {
  listeners.push(listener);
}

export function change(asked, { typing = false } = {}) {
  const before = settings();
  const target = borrowed ?? own;
  // A challenge brings its own examples and mask. Leaving it brings back what it replaced.
  if (asked.challenge) target.beforeChallenge = pick(before, Object.keys(asked));
  const changes = asked.challenge === "" ? { ...asked, ...target.beforeChallenge } : asked;
  const [toSource, others] = split(changes);
  if (!borrowed) own.capacities = { ...own.capacities, [before.source]: before.capacity };
  Object.assign(target, others);
  Object.assign(own, pick(others, config.groups.outlastLessons.filter((name) => name in others)));
  if (Object.keys(toSource).length) {
    const key = drafts.has(before.source) ? before.source : newKey();
    target.source = own.source = saveDraft(key, { ...pick(before, config.groups.source), ...toSource });
  }
  if (!isSame(pick(before, config.groups.row), pick(settings(), config.groups.row))) {
    const lapsed = config.groups.tiedToTheRow.filter((name) => !(name in changes));
    Object.assign(target, pick(config.defaults, lapsed));
  }
  publish(typing);
}

/** Put new examples in force, to be read with the default options. */
export function addDraft(fields, others = {}) {
  const source = sourceFor(fields);
  if (borrowed) own.source = source;
  change({ source, row: 1, ...others });
}

/** Put a sample or a draft in force. A draft comes back with the capacity that it had. */
export function choose(source) {
  const capacity = config.samples[source]?.capacity ?? own.capacities?.[source];
  change({ source, row: 1, ...(capacity !== undefined && { capacity }) });
}

export function removeDraft(key) {
  drafts.delete(key);
  storage.write(key, null);
  change({ source: "secret", capacity: config.samples.secret.capacity, row: 1 });
}

/** Take a link's settings, in place of the visitor's or on top of them. */
export function takeFromLink(given, { isWhole }) {
  const [toSource, others] = split(given);
  const source = Object.keys(toSource).length ? { source: sourceFor({ text: settings().text, ...toSource }) } : {};
  Object.assign(borrowed ?? own, isWhole ? defaults() : {}, others, source);
  publish();
}

/** Open a step of a lesson with its settings, or close the lesson with null. */
export function enter(place, changes = {}) {
  lesson = place;
  borrowed = place && stepSettings(place);
  Object.assign(borrowed ?? own, changes);
  publish();
}

export function stepSettings({ id }) {
  return { ...defaults(), ...pick(own, config.groups.outlastLessons), ...config.steps[id].settings };
}

export function publish(typing = false) {
  for (const area of ["localStorage", "sessionStorage"]) storage.write("state", { own, lesson, borrowed }, area);
  for (const listener of listeners) listener(typing);
}

function split(changes) {
  const isOfSource = (name) => config.groups.source.includes(name);
  const names = Object.keys(changes);
  return [pick(changes, names.filter(isOfSource)), pick(changes, names.filter((name) => !isOfSource(name)))];
}

/** The sample or draft that has just these fields, or else a new draft. */
function sourceFor(fields) {
  const wanted = pick({ ...config.defaults, text: "", ...fields }, config.groups.source);
  const known = [...Object.keys(config.samples), ...drafts.keys()];
  const isIt = (source) => isSame(pick(resolved({ source }), config.groups.source), wanted);
  return known.find(isIt) ?? saveDraft(newKey(), wanted);
}

const newKey = () => `draft/${Date.now()}-${Math.random().toString(36).slice(2, 8)}`;

function saveDraft(key, draft) {
  drafts.set(key, draft);
  storage.write(key, draft);
  return key;
}
