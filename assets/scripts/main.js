// Starts the page. store.js holds the state, and the other modules each keep one part of the page in step with it.

import * as controls from "./controls.js";
import { make } from "./dom.js";
import * as editor from "./editor.js";
import * as gradio from "./gradio.js";
import * as lessons from "./lessons.js";
import "./measured.js";
import * as navigation from "./navigation.js";
import * as panels from "./panels.js";
import * as store from "./store.js";
import * as tokens from "./tokens.js";
import * as uploads from "./uploads.js";

export async function start(element, config) {
  const page = Object.assign(make("div"), { id: "lab", innerHTML: config.html, inert: true });
  page.append(Object.assign(make("style"), { id: "lesson-focus" }));
  gradio.mount(element, page);
  store.load(config);
  await navigation.start();
  for (const module of [controls, uploads, panels, tokens, editor, lessons]) module.start(); // panels need their tabs
  store.publish();
  page.inert = false;
}
