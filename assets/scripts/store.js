// The one home of this tab's state. Controls, lessons, links and Undo change it here, and everything else follows it.
//
// The settings hold the examples in force, so no other tab can change them. `source` says which sample or draft they
// are (drafts.js). A lesson works on borrowed settings, and the visitor's own wait until it closes.

import { isSame, pick } from "./dom.js";
import * as drafts from "./drafts.js";
import * as progress from "./progress.js";
import * as storage from "./storage.js";
import { upgraded } from "./upgrading.js";

/** @type {any} */
export const config = {}; // from demos/page/events.py
/** @type {any} */
export let lesson = null; // the place of a step, while one is open

const listeners = [];
const recorders = [];
let own;
let borrowed = null;

export function load(given) {
  Object.assign(config, given);
  drafts.start(config, () => {
    for (const each of [own, borrowed].filter(Boolean)) each.source = drafts.keyOf(each);
    for (const listener of listeners) listener(true);
  });
  const saved = storage.read("state", "sessionStorage") ?? storage.read("state") ?? {}; // this tab's, or the latest
  own = resolved(upgraded(saved.own ?? {}, { offersTheRest: true }));
  own.source = drafts.keyOf(own);
  progress.start(config.releasedPositions);
  lesson = placeOf(saved.lesson);
  borrowed = lesson && resolved(upgraded(saved.borrowed ?? {}));
}

/** A stored place of any release. Null if there is no such step. */
export function placeOf(stored) {
  const place = progress.placeFrom(stored);
  if (!place || !Object.hasOwn(config.steps, place.id)) return null;
  return config.quickPath.includes(place.id) ? place : { id: place.id };
}

/** The settings in force. */
export const settings = () => borrowed ?? own;

/** With the defaults for all that is not given, and the examples that its `source` names. */
export const resolved = (given) => ({ ...config.defaults, source: "secret", awaitsFile: false, ...drafts.fieldsOf(given.source), ...given });

export const stepSettings = ({ id }) => resolved({ ...pick(own, config.groups.outlastLessons), ...config.steps[id].settings });

/** The listener is told whether the visitor is still typing. */
export function subscribe(listener) {
  listeners.push(listener);
}

/** The recorder gets the settings before and after each of the visitor's changes, and whether they are typing. */
export function onWork(recorder) {
  recorders.push(recorder);
}

export function change(asked, { typing = false, byVisitor = true } = {}) {
  const before = settings();
  // A challenge brings its own examples and mask. Leaving it brings back what it replaced.
  const isLeaving = asked.challenge === "" && !("beforeChallenge" in asked);
  const changes = isLeaving ? { ...asked, ...before.beforeChallenge } : asked;
  const after = { ...before, ...("source" in changes && drafts.fieldsOf(changes.source)), ...changes };
  if (asked.challenge) after.beforeChallenge = pick(before, Object.keys(asked).filter((name) => name in before));
  if ("source" in changes || !isSame(drafts.examplesIn(before), drafts.examplesIn(after))) {
    after.source = "source" in changes ? drafts.keyOf(after) : drafts.edit(before, after);
    after.awaitsFile = Boolean(changes.awaitsFile);
  }
  if (!isSame(pick(before, config.groups.row), pick(after, config.groups.row))) {
    const tied = Object.entries(config.groups.tiedToTheRow).filter(([, unlessSet]) => !before[unlessSet]);
    const lapsed = tied.map(([name]) => name).filter((name) => !(name in changes));
    Object.assign(after, pick(config.defaults, lapsed));
  }
  if (!borrowed) after.capacities = { ...before.capacities, [before.source]: before.capacity };
  if (byVisitor) for (const recorder of recorders) recorder(before, after, typing);
  put(after, typing);
}

/** Put a sample or a draft in force. A draft comes back with the capacity that it had. */
export function choose(source) {
  const capacity = config.samples[source]?.capacity ?? own.capacities?.[source];
  change({ source, row: 1, ...(capacity !== undefined && { capacity }) });
}

/** Put new examples in force, to be read with the default options unless `changes` has others. */
export function replaceExamples(changes) {
  change({ ...changes, source: null, text: "", row: 1 });
}

/** Take a link's settings, in place of the visitor's or on top of them. */
export function takeFromLink(given, { isWhole }) {
  const hasExamples = config.groups.source.some((name) => name in given);
  const examples = hasExamples && { source: null, text: settings().text, awaitsFile: given.text === "" && !given.file };
  change({ ...(isWhole && { ...resolved({}), beforeChallenge: null }), ...examples, ...given });
}

/** For Undo: go to the step where these settings were in force, or out of the lessons with null, and set them. */
export function restore(place, earlier) {
  const isThere = isSame(place, lesson);
  lesson = isThere ? lesson : place;
  borrowed = place && { ...stepSettings(place), ...(isThere && pick(borrowed, config.groups.neverUndone)) };
  const after = { ...settings(), ...earlier };
  after.source = after.source === settings().source ? drafts.edit(settings(), after) : drafts.keyOf(after);
  put(after);
}

/** Open a step of a lesson with its settings, or close the lesson with null. */
export function enter(place, changes = {}) {
  lesson = place;
  borrowed = place && stepSettings(place);
  own.source = drafts.keyOf(own); // the lesson may have edited or removed that draft
  put({ ...settings(), ...changes });
}

function put(after, typing = false) {
  if (borrowed) [borrowed, own] = [after, { ...own, ...pick(after, config.groups.outlastLessons) }];
  else own = after;
  publish(typing);
}

export function publish(typing = false) {
  storage.write("state", { own, lesson, borrowed }, "sessionStorage");
  storage.write("state", { own: drafts.withoutExamples(own), lesson, borrowed: borrowed && drafts.withoutExamples(borrowed) });
  for (const listener of listeners) listener(typing);
}
