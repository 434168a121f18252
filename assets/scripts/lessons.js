// Runs a lesson's card against the live panel: starts it, veils it until the reader has predicted, and quotes it.

import { all, button, byId, download, isSame, make, on } from "./dom.js";
import * as panels from "./panels.js";
import * as storage from "./storage.js";
import * as store from "./store.js";

let open = null; // the step on show, with its place and the inputs that it gives its panel

export function start() {
  store.subscribe(follow);
  panels.subscribe((panel) => panel.name === open?.section && update());
  markProgress();
}

const card = () => byId("lesson").firstChild;
const progressKey = ({ number, step }) => `step/${number}.${step}`;
const progress = () => storage.read(progressKey(open.place)) ?? {};

function follow() {
  if (store.lesson !== (open?.place ?? null)) begin(store.lesson);
  if (open) update();
}

function begin(place) {
  const step = place && store.config.course[place.number - 1][place.step - 1];
  const panel = step && panels.panels.get(step.section);
  open = step && { ...step, place, panel, inputs: panels.inputsOf(panel, store.resolved(store.stepSettings(place))) };
  byId("lesson").innerHTML = step?.html ?? "";
  byId("lab").classList.toggle("in-lesson", Boolean(open));
  byId("lesson-focus").textContent = open ? focusStyles(open) : "";
  for (const each of panels.panels.values()) veil(each, false);
  if (open) {
    open.choice = progress().choice;
    const isLast = place.step === store.config.course[place.number - 1].length;
    storage.write(`place/${place.number}`, isLast ? null : place.step);
    if (!card().querySelector(".choice")) storage.write(progressKey(place), { done: true });
    card().querySelector("h2").focus({ preventScroll: true });
    card().closest("aside").scrollTop = 0;
    document.querySelector(`nav [data-lesson="${place.number}"]`).scrollIntoView({ block: "nearest", inline: "center" });
    byId("lab").scrollIntoView();
    const isAsSet = isSame(open.inputs, panels.inputsOf(panel));
    const isKnown = panels.resultFor(panel, open.inputs) || isSame(panel.run?.inputs, open.inputs);
    if (panel.onDemand && isAsSet && !isKnown) panels.run(panel);
  }
  markProgress();
}

/** Shows only the step's figure, without the parts that the course has not reached. */
function focusStyles({ section, figure, hide }) {
  const panel = `#lab [data-panel=${section}]`;
  const others = `${panel} .content > :not([data-figure=${figure}], .problem, .note)`;
  const parts = hide.map((name) => `#lab [data-part=${name}]:is(${panel} *, [data-for=${section}])`);
  return `${[others, ...parts, "#lab [data-figure=architectures]"].join(", ")} { display: none; }`;
}

function update() {
  const { panel, inputs, choice } = open;
  const live = panels.resultFor(panel, inputs)?.facts;
  if (live && !open.facts) storage.write(`facts/${open.place.number}.${open.place.step}`, live, "sessionStorage");
  const isChanged = !isSame(inputs, panels.inputsOf(panel)); // then a reload brings no result for the card
  open.facts ??= live ?? ((isChanged && storage.read(`facts/${open.place.number}.${open.place.step}`, "sessionStorage")) || undefined);
  for (const place of all("[data-fact]", card())) place.textContent = open.facts?.[place.dataset.fact] ?? (open.facts ? "–" : "…");
  card().toggleAttribute("data-ready", Boolean(open.facts));

  const isAsSet = isSame(inputs, panels.inputsOf(panel));
  const asks = Boolean(card().querySelector(".choice"));
  const quotes = asks || Boolean(card().querySelector("[data-fact]"));
  card().querySelector(".changed").hidden = isAsSet || !quotes;
  card().classList.toggle("asking", asks && choice === undefined);
  veil(panel, asks && choice === undefined && isAsSet && !panel.shown?.failed);
  sayWhatIsAwaited(quotes && !open.facts, isAsSet);
  if (choice !== undefined) judge();
}

function veil(panel, isVeiled) {
  panel.root.classList.toggle("veiled", isVeiled);
  panel.body.inert = isVeiled;
}

function sayWhatIsAwaited(isAwaited, isAsSet) {
  const line = card().querySelector(".waiting-for");
  const isRunning = isSame(open.panel.run?.inputs, open.inputs);
  const state = !isAwaited || (!isRunning && !isAsSet) ? "" : isRunning ? "running" : "stopped";
  if (line.dataset.state === state) return;
  line.dataset.state = state;
  line.textContent = { running: "The numbers come when the run has ended.", stopped: "The run did not finish. " }[state] ?? "";
  if (state === "stopped") line.append(make("button", "small again", "Run it again"));
}

function judge() {
  const isLive = typeof open.answer === "string";
  const right = isLive ? open.facts?.[open.answer] : String(open.answer);
  for (const button of all(".choice", card())) {
    button.classList.toggle("right", button.dataset.choice === right);
    button.classList.toggle("wrong", button.dataset.choice === open.choice && ![undefined, open.choice].includes(right));
    button.setAttribute("aria-pressed", button.dataset.choice === open.choice);
  }
  if (right === undefined) return;
  card().querySelector(".judgement").textContent = right === open.choice ? "✓ Right." : "✕ Not quite.";
  for (const why of all("[data-why]", card())) why.hidden = why.dataset.why !== open.choice;
  card().querySelector("[data-reveal]").hidden = !open.facts;
}

function markProgress() {
  for (const link of all("nav [data-lesson]")) {
    const number = Number(link.dataset.lesson);
    const isDone = store.config.course[number - 1].every((_, at) => storage.read(progressKey({ number, step: at + 1 }))?.done);
    link.classList.toggle("done", isDone);
    const steps = store.config.course[number - 1].map((_, at) => at + 1);
    const left = steps.filter((step) => !storage.read(progressKey({ number, step }))?.done);
    if (number === open?.place.number) saySkipped(left.filter((step) => step < open.place.step));
    link.title = left.length && left.length < steps.length ? `Still to do: step ${left.join(", ")}` : "";
    link.ariaDescription = isDone ? "Done" : null;
    link.ariaCurrent = number === open?.place.number ? "step" : null;
  }
}

/** On a lesson's last card: the steps that still keep it from its tick. */
function saySkipped(steps) {
  const buttons = steps.map((step) => button(`Step ${step}`, () => store.enter({ number: open.place.number, step })));
  card().querySelector(".skipped")?.replaceChildren(...(steps.length ? ["Still to do in this lesson: ", ...buttons] : []));
}

function move(by) {
  const places = store.config.course.flatMap((steps, at) => steps.map((_, step) => ({ number: at + 1, step: step + 1 })));
  const next = places[places.findIndex((place) => isSame(place, open.place)) + by];
  store.enter(next ?? null, next ? {} : { view: "summary" });
}

on("click", "[data-lesson]", ({ dataset }, event) => {
  event.preventDefault();
  const number = Number(dataset.lesson);
  const isOpen = number === open?.place.number; // a second click starts it again
  store.enter({ number, step: (!isOpen && storage.read(`place/${number}`)) || 1 });
});

on("click", ".card .next", () => move(1));
on("click", ".card .back", () => move(-1));
on("click", ".card .close", () => store.enter(null));
on("keydown", ".card", (_, { key }) => {
  if (key !== "Escape") return;
  const term = card().querySelector("[data-term][aria-expanded=true]");
  if (term) term.click();
  else store.enter(null);
});

on("click", ".card .again", () => {
  store.enter({ ...open.place });
  if (!open.facts && !open.panel.run) panels.run(open.panel);
});

function toggleFold() {
  const isFolded = card().classList.toggle("folded");
  const button = card().querySelector(".fold");
  button.textContent = isFolded ? "Unfold" : "Fold";
  button.setAttribute("aria-expanded", !isFolded);
  if (!isFolded) card().scrollIntoView();
}

on("click", ".card .fold", toggleFold);

// On a phone the figure is below the card. Folded, the card stays at the top of the screen, with its Next button.
// On a wide screen the button shows only to the keyboard, and saves the way through all the controls.
on("click", ".card .to-figure", () => {
  const figure = open.panel.body.querySelector(`[data-figure=${open.figure}]`) ?? open.panel.root;
  if (matchMedia("(max-width: 799px)").matches) {
    toggleFold();
    figure.scrollIntoView();
  }
  figure.tabIndex = -1;
  figure.focus();
});

on("click", "[data-choice]", (button) => {
  open.choice = button.dataset.choice;
  storage.write(progressKey(open.place), { done: true, choice: open.choice });
  update();
  markProgress();
  card().querySelector(".reveal").scrollIntoView({ block: "nearest" });
});

on("click", "[data-term]", (button) => {
  const wasOpen = button.getAttribute("aria-expanded") === "true";
  card().querySelector(".definition")?.remove();
  for (const term of all("[data-term]")) term.setAttribute("aria-expanded", term === button && !wasOpen);
  const { term } = button.dataset;
  if (!wasOpen) button.closest("p").after(make("p", "definition", `${term}: ${store.config.glossary[term]}`));
});

on("click", "#keep-summary", () => {
  const style = "body { max-width: 46em; margin: 2em auto; font: 14px/1.4 system-ui; } button { display: none; }";
  const head = `<!doctype html><meta charset="utf-8"><title>Packing Lab</title><style>${style}</style>`;
  download("summary.html", head + byId("summary").innerHTML.replace("<details>", "<details open>"));
});
