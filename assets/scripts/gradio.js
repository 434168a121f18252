// All that the scripts know of Gradio: where the page goes, its dark theme, its queue and its uploads.
// 0-gradio.css does the same for the styles.

const API = new URL("../../gradio_api/", import.meta.url);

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

/** Run one of the events of demos/ui/page.py, and yield its results. Aborting the signal cancels it. */
export async function* call(name, argument, signal) {
  const address = new URL(`call/page_${name}`, API);
  const headers = { "content-type": "application/json", "x-gradio-user": "app", ...(await quotaHeaders()) };
  const body = JSON.stringify({ data: [JSON.stringify(argument)] });
  const queued = await (await request(address, { method: "POST", headers, body, signal })).json();
  const stream = await request(`${address}/${queued.event_id}`, { signal });
  let previous;
  for await (const { event, data } of serverEvents(stream, signal)) {
    if (event === "error") break;
    if (event === "heartbeat") continue;
    if (data !== previous) yield JSON.parse(JSON.parse(data)[0]); // "complete" repeats the last result
    if (event === "complete") return;
    previous = data;
  }
  throw new Unreachable();
}

/** The last result of an event. */
export async function ask(name, argument) {
  let last;
  for await (last of call(name, argument));
  return last;
}

/** Returns the file's id on the server. */
export async function upload(file) {
  const body = new FormData();
  body.append("files", file);
  const [path] = await (await request(new URL("upload", API), { method: "POST", body })).json();
  return path.split(/[/\\]/).slice(-2).join("/");
}

async function request(address, options) {
  const response = await fetch(address, options).catch((error) => {
    throw options.signal?.aborted ? error : new Unreachable();
  });
  if (response.ok) return response;
  if (response.status >= 500 || response.status === 404) throw new Unreachable(); // restarting, or its queue is full
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.error ?? `The server refused the request (${response.status}).`);
}

async function* serverEvents(response, signal) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (;;) {
    const { value, done } = await reader.read().catch((error) => {
      throw signal?.aborted ? error : new Unreachable();
    });
    if (done) return;
    const messages = (unread + value).split("\n\n");
    unread = messages.pop();
    for (const message of messages) {
      const [, event, data] = message.match(/^event: (\w+)\ndata: (.*)$/s);
      yield { event, data };
    }
  }
}

/** On ZeroGPU the Hub's page around this one tells whose quota to use. Gradio's own client asks it the same way. */
function quotaHeaders() {
  if (window.parent === window || !window.supports_zerogpu_headers) return {};
  return new Promise((resolve) => {
    const { port1, port2 } = new MessageChannel();
    port1.onmessage = ({ data }) => resolve(data);
    window.parent.postMessage("zerogpu-headers", "*", [port2]);
  });
}
