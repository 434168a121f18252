// @ts-check
// "Forget my work": from this browser's storage, from each of its open tabs, and from the server.

import { button, make, notice, on } from "./dom.js";
import * as gradio from "./gradio.js";
import * as panels from "./panels.js";
import * as storage from "./storage.js";

const UNREACHED = "The server could not be reached, so it may still hold your uploads and examples.";
let isLeaving = false;

export function start() {
  for (const event of ["storage", "focus", "pageshow"]) addEventListener(event, () => storage.isForgotten() && leave());
  if (storage.read("to-forget")) finishLater();
}

on("click", "#forget", () => {
  if (!confirm("Remove your examples, settings and lesson progress from this browser, and your uploads from the server?")) return;
  const ids = [...storage.keys("upload/").map((key) => storage.read(key)), ...(storage.read("to-forget") ?? [])];
  storage.forget({ "to-forget": ids });
  leave(ids);
});

/** @param {string[]} ids of the uploads, in case this browser has no storage */
async function askTheServer(ids = []) {
  await gradio.ask("forget", storage.read("to-forget") ?? ids);
  storage.write("to-forget", null);
}

/**
 * Takes the page off the screen at once, and loads a new one when the server has forgotten too.
 * @param {string[]} [ids]
 */
async function leave(ids) {
  if (isLeaving) return;
  isLeaving = true;
  panels.stopAll();
  history.replaceState(null, "", location.pathname);
  const said = Object.assign(make("p", "problem"), { role: "alert" });
  const page = /** @type {HTMLElement} */ (document.getElementById("lab"));
  page.classList.add("forgotten");
  page.append(said);
  async function attempt() {
    said.textContent = "Forgetting your work.";
    try {
      await askTheServer(ids);
      location.reload();
    } catch {
      said.replaceChildren(`Your work is gone from this browser. ${UNREACHED}`, button("Try again", attempt));
    }
  }
  await attempt();
}

/** On a later visit. */
function finishLater() {
  askTheServer().catch(() => notice(`You asked to have your work forgotten. ${UNREACHED}`, { title: "Try again", onclick: finishLater }));
}
