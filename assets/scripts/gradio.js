// All that the scripts know of Gradio: where the page goes, its dark theme, its queue and its uploads.
// 0-gradio.css does the same for the styles.

import { Client } from "../vendor/gradio-client.js";

const APP = new URL("../../", import.meta.url);
const AWAY = /parse server response|not found|currently busy|stopped unexpectedly/i; // restarting, or its queue is full

export class Unreachable extends Error {}

/** Put the page beside the component's own element, whose content Gradio may replace. */
export function mount(element, page) {
  element.after(page);
}

/** Gradio opens its page on the endpoints with `?view=api`, and it and the Hub have parameters such as `__theme`. */
export const isOwnParameter = (name, value) => name.startsWith("__") || (name === "view" && value.startsWith("api"));

export const isDark = () => document.body.classList.contains("dark");
export const setDark = (dark) => document.body.classList.toggle("dark", dark);

export function onThemeChange(listener) {
  new MutationObserver(listener).observe(document.body, { attributeFilter: ["class"] });
}

/** Run one of the events of demos/page/events.py, and yield its results. Aborting the signal cancels it. */
export async function* call(name, argument, signal) {
  // A client for each call, because closing its stream is what makes the server stop the work.
  const client = await Client.connect(APP.href);
  signal?.addEventListener("abort", () => client.close());
  try {
    signal?.throwIfAborted();
    let previous;
    const events = client.submit(`/page_${name}`, [JSON.stringify(argument)], null, null, true, { "x-gradio-user": "app" });
    for await (const { type, data, stage, broken, message } of events) {
      signal?.throwIfAborted();
      if (stage === "error") throw broken || AWAY.test(message) ? new Unreachable() : new Error(message);
      if (type === "data" && data[0] !== previous) yield JSON.parse((previous = data[0])); // the last one comes twice
    }
  } finally {
    client.close();
  }
}

/** The last result of an event. */
export async function ask(name, argument) {
  let last;
  for await (last of call(name, argument));
  return last;
}

/** Returns the file's id on the server. Gradio stores equal files of one name only once, so each gets a random name. */
export async function upload(file) {
  const body = new FormData();
  body.append("files", file, crypto.getRandomValues(new Uint32Array(4)).join("-"));
  const response = await fetch(new URL("gradio_api/upload", APP), { method: "POST", body }).catch(() => null);
  if (!response || response.status >= 500 || response.status === 404) throw new Unreachable();
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.error ?? `The server refused the request (${response.status}).`);
  return answer[0].split(/[/\\]/).slice(-2).join("/");
}
