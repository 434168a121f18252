// @ts-check
// The list of the visitor's own examples, which all their tabs share. A draft is a text or a file, with the options for
// reading it. A small edit changes its draft. Any other makes a new one, so that the earlier text stays in the list.

import { isSame, pick } from "./dom.js";
import * as storage from "./storage.js";

/** @typedef {Record<string, any>} Settings */

const MUCH = 200; // characters

/** @type {Map<string, Settings>} */
export const all = new Map();
/** @type {any} */
let config;

/**
 * @param {any} given the page's config
 * @param {() => void} onOtherTab called when another tab has changed the list
 */
export function start(given, onOtherTab) {
  config = given;
  const load = () => {
    all.clear();
    for (const key of storage.keys("draft/")) all.set(key, examplesIn({ ...config.defaults, ...storage.read(key) }));
  };
  load();
  addEventListener("storage", ({ key }) => {
    if (!key?.includes("/draft/") || storage.isForgotten()) return;
    load();
    onOtherTab();
  });
}

/** @type {(settings: Settings) => Settings} */
export const examplesIn = (settings) => pick(settings, config.groups.source);

/** @type {(settings: Settings) => Settings} */
export const withoutExamples = (settings) => pick(settings, Object.keys(settings).filter((name) => !config.groups.source.includes(name)));

/** @type {(source: string) => Settings} */
export const fieldsOf = (source) => all.get(source) ?? examplesIn({ ...config.defaults, ...pick(config.samples[source] ?? config.defaults, ["text"]) });

/**
 * The sample or draft that has just these examples, or else a new draft.
 * @param {Settings} settings
 */
export const keyOf = (settings) => find(settings) ?? save(`draft/${Date.now()}-${Math.random().toString(36).slice(2, 8)}`, settings);

/**
 * The key of the examples after an edit.
 * @param {Settings} before
 * @param {Settings} after
 */
export function edit(before, after) {
  const isAsListed = isSame(all.get(before.source), examplesIn(before));
  return find(after) ?? (isAsListed && !losesMuch(before, after) ? save(before.source, after) : keyOf(after));
}

/** @param {string} key */
export function remove(key) {
  all.delete(key);
  storage.write(key, null);
}

/**
 * Whether an edit replaces the file, half of the text, or a long stretch of it.
 * @param {Settings} before
 * @param {Settings} after
 */
export function losesMuch({ text: old, file }, { text, file: newFile }) {
  const most = Math.min(old.length, text.length);
  let [start, end] = [0, 0];
  while (start < most && old[start] === text[start]) start++;
  while (start + end < most && old.at(-1 - end) === text.at(-1 - end)) end++;
  const lost = old.length - start - end;
  return !isSame(file, newFile) || (lost > 1 && lost > Math.min(old.length / 2, MUCH));
}

/** @param {Settings} settings */
function find(settings) {
  const known = [...Object.keys(config.samples), ...all.keys()];
  const mayBeIt = known.filter((source) => fieldsOf(source).text === settings.text);
  const matches = mayBeIt.filter((source) => isSame(fieldsOf(source), examplesIn(settings)));
  return matches.includes(settings.source) ? settings.source : matches[0];
}

/** @type {(key: string, settings: Settings) => string} */
function save(key, settings) {
  all.set(key, examplesIn(settings));
  storage.write(key, all.get(key));
  return key;
}
