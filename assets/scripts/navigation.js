// Links, and the browser's Back button. Each view and each step of a lesson is an entry in the history.

import { byId, isSame, make, notice, on } from "./dom.js";
import * as gradio from "./gradio.js";
import * as store from "./store.js";
import { offerModel } from "./upgrading.js";

let isMoving = false; // a move passes through states that are no entries of their own

/** A reload, or a return from another site, has a place in its history entry. Anything else may be a link. */
export async function start() {
  if (history.state?.view) goTo(history.state);
  else await openLink();
  record("replaceState");
  store.subscribe(() => {
    if (!isSame(place(), history.state)) record("pushState");
    byId("link").replaceChildren(); // it was made for other settings
  });
  addEventListener("popstate", async ({ state }) => {
    if (state?.view) return goTo(state);
    await openLink(); // one that differs from this page only in its fragment
    record("replaceState");
  });
}

function place() {
  const { view, part } = store.settings();
  return { lesson: store.lesson, view, part };
}

function record(method) {
  if (isMoving) return;
  const { lesson, view } = place();
  const query = new URLSearchParams(lesson ? queryOf(lesson) : { view });
  history[method](place(), "", `?${query}`);
}

const queryOf = ({ id, isQuick }) => ({ step: id, ...(isQuick && { path: "quick" }) });

function goTo({ lesson: stored, view, part }) {
  const lesson = store.placeOf(stored);
  isMoving = true;
  if (!isSame(lesson, store.lesson)) store.enter(lesson);
  store.change({ view, part });
  isMoving = false;
}

async function openLink() {
  const link = location.search + location.hash;
  const query = new URLSearchParams(location.search);
  const named = [...query.keys()].filter((name) => !gradio.isOwnParameter(name, query.get(name)));
  if (!named.length) return;
  const asksServer = location.hash || named.some((name) => !["lesson", "step", "path"].includes(name));
  const opened = asksServer && (await untilReachable(() => gradio.ask("open_link", link)));
  const asked = query.has("lesson")
    ? { number: query.get("lesson"), step: query.get("step") ?? 1 } // as earlier releases wrote it
    : { id: query.get("step"), isQuick: query.get("path") === "quick" };
  const step = store.placeOf(asked);
  if (!step && (query.has("lesson") || query.has("step"))) notice("The link names a lesson or a step that does not exist.");
  isMoving = true;
  store.enter(step);
  if (opened) store.takeFromLink(opened.settings, { isWhole: query.has("v") });
  isMoving = false;
  for (const problem of opened?.problems ?? []) notice(problem);
  if (opened?.offered) offerModel("A link does not load a model by itself. This one names", { model: opened.offered, model_files: [] });
}

async function untilReachable(action) {
  for (;;) {
    try {
      return await action();
    } catch (error) {
      if (!(error instanceof gradio.Unreachable)) return { settings: {}, problems: [error.message] };
      await new Promise((resolve) => setTimeout(resolve, 2000)); // a server that comes back sends no event
    }
  }
}

on("click", "#share", async () => {
  const [settings, { lesson }] = [store.settings(), store];
  const made = await gradio.ask("make_link", settings).catch(() => ({ problem: "The server cannot be reached." }));
  if (!isSame(settings, store.settings())) return;
  if (made.problem) return notice(`No link could be made. ${made.problem}`);
  const link = new URL(made.link, store.config.address ?? location.href);
  if (lesson) link.search += `&${new URLSearchParams(queryOf(lesson))}`;
  const box = Object.assign(make("input"), { value: link.href, readOnly: true, ariaLabel: "The link" });
  const copy = make("button", "small", "Copy");
  copy.dataset.copy = "";
  const holds = "It holds the view, the settings and the examples. Nothing is stored on the server.";
  const about = made.leftOut.length ? `It leaves out ${made.leftOut.join(", and ")}. All else of your settings and examples is in it.` : holds;
  byId("link").replaceChildren(box, copy, make("span", made.leftOut.length ? "leaks" : "", about));
  box.select();
});
