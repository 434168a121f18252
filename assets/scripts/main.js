// Starts the page. store.js holds the state, and the other modules each keep one part of the page in step with it.

import * as controls from "./controls.js";
import { make } from "./dom.js";
import * as forgetting from "./forgetting.js";
import * as gradio from "./gradio.js";
import * as lessons from "./lessons.js";
import * as navigation from "./navigation.js";
import * as panels from "./panels.js";
import * as store from "./store.js";
import * as tokens from "./tokens.js";
import * as undo from "./undo.js";
import * as uploads from "./uploads.js";

export async function start(element, config) {
  const page = Object.assign(make("div"), { id: "lab", innerHTML: config.html, inert: true });
  page.append(Object.assign(make("style"), { id: "lesson-focus" }));
  gradio.mount(element, page);
  // The style sheet is inlined in the page, and so cannot name a file beside it.
  document.fonts.add(new FontFace("STIX Two Math", `url(${new URL("../vendor/stix-two-math.woff2", import.meta.url)})`));
  store.load(config);
  undo.start();
  await navigation.start();
  await Promise.all(config.scripts.map((name) => import(`./${name}.js`))); // those of the views
  for (const module of [controls, uploads, panels, tokens, lessons, forgetting]) module.start(); // panels need their tabs
  panels.subscribe(undo.renderButtons); // the editor has a pair of its own
  store.publish();
  page.inert = false;
}
