// @ts-check
// Settings as earlier releases stored them. Those had a model for the Detector, and another for the other views.

import { notice } from "./dom.js";

/** @typedef {Record<string, any>} Settings */

/**
 * The Detector's model becomes the one model, unless the other views had their own. Then it can be offered.
 * @param {Settings} stored
 */
export function upgraded(stored, { offersTheRest = false } = {}) {
  const { own_checkpoint: name, own_uploads: files, checked, checkpoint = "", uploads = [], ...settings } = stored;
  delete settings.own_saved;
  if (settings.model === "own") Object.assign(settings, { model: name, model_files: files });
  const isUploaded = checked === "uploaded" && uploads.length > 0;
  if (checkpoint.startsWith("tiny:") && !isUploaded) return { ...settings, architecture: checkpoint.slice("tiny:".length) };
  if (!checkpoint && !isUploaded) return settings;
  const other = isUploaded ? { model: "", model_files: uploads } : { model: checkpoint, model_files: [] };
  if (!stored.model) return { ...settings, ...other };
  if (offersTheRest && other.model !== settings.model) offerModel("The Detector had a model of its own:", other);
  return settings;
}

/**
 * @param {string} words how the notice begins
 * @param {Settings} model its settings
 */
export function offerModel(words, model) {
  notice(`${words} ${model.model || "your uploaded files"}.`, { title: "Use it as your model", set: model });
}
