// @ts-check
// What the reader has done of the course, by the ids of its steps.
//
// Earlier releases counted positions, as in "step/3.2" and ?lesson=3&step=2. demos/lessons/positions.toml says which
// step each of those was.

import * as storage from "./storage.js";

/** @typedef {{id: string, isQuick?: boolean}} Place A step, and whether it is being read on the ten-minute path. */

/** @type {string[][]} */
let positions = [];

/**
 * Moves what earlier releases stored.
 * @param {string[][]} released the id of each step of each lesson
 */
export function start(released) {
  positions = released;
  for (const key of storage.keys("step/")) {
    const [number, step] = key.slice("step/".length).split(".");
    const id = idAt(number, step);
    if (id && !of(id).done) finish(id, storage.read(key).choice);
    if (id) storage.write(key, null);
  }
  for (const key of storage.keys("place/")) {
    const id = idAt(key.slice("place/".length), storage.read(key));
    if (id) storage.write(`resume/${id}`, true);
    if (id) storage.write(key, null);
  }
}

/** @type {(number: unknown, step: unknown) => string | undefined} */
export const idAt = (number, step) => positions[Number(number) - 1]?.[Number(step) - 1];

/**
 * @param {any} stored a place of any release, or null
 * @returns {Place | null}
 */
export function placeFrom(stored) {
  const id = stored?.id ?? idAt(stored?.number, stored?.step);
  return id ? { id, ...(stored.isQuick && { isQuick: true }) } : null;
}

/** @type {(id: string) => {done?: boolean, choice?: string}} */
export const of = (id) => storage.read(`done/${id}`) ?? {};

/** @type {(id: string, choice?: string) => void} */
export const finish = (id, choice) => storage.write(`done/${id}`, { done: true, choice });

/**
 * The step at which to go on.
 * @param {string[]} path the ids of a lesson's steps
 */
export const resumeAt = (path) => path.find((id) => storage.read(`resume/${id}`)) ?? path[0];

/**
 * @param {string[]} path
 * @param {string} id the step on show. After the last, the lesson starts again.
 */
export function noteVisit(path, id) {
  for (const each of path) storage.write(`resume/${each}`, (each === id && id !== path.at(-1)) || null);
}
