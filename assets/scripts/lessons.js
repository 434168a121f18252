// Runs a lesson's card against the live panel: starts it, hides the answer until the reader has predicted, and quotes it.

import { all, button, byId, download, isSame, make, notice, on } from "./dom.js";
import * as panels from "./panels.js";
import * as progress from "./progress.js";
import * as storage from "./storage.js";
import * as store from "./store.js";

let open = null; // the step on show, with its place and the inputs that it gives its panel

export function start() {
  store.subscribe(follow);
  panels.subscribe((panel) => panel.name === open?.section && update());
  markProgress();
}

const card = () => byId("lesson").firstChild;
const lessonOf = (id) => store.config.lessons.find((steps) => steps.includes(id));
const pathOf = ({ id, isQuick }) => (isQuick ? store.config.quickPath : lessonOf(id));

function follow() {
  if (store.lesson !== (open?.place ?? null)) begin(store.lesson);
  if (open) update();
}

function begin(place) {
  const step = place && store.config.steps[place.id];
  const panel = step && panels.panels.get(step.section);
  open = step && { ...step, place, panel, inputs: panels.inputsOf(panel, store.stepSettings(place)) };
  byId("lesson").innerHTML = step?.html ?? "";
  byId("lab").classList.toggle("in-lesson", Boolean(open));
  byId("lab").classList.remove("asking");
  byId("lesson-focus").textContent = open ? focusStyles(open) : "";
  if (open) {
    open.choice = progress.of(place.id).choice;
    if (!place.isQuick) progress.noteVisit(pathOf(place), place.id);
    if (!card().querySelector(".choice") && !open.isTask) progress.finish(place.id);
    sayWhereOnThePath(place);
  }
  markProgress();
  if (!open) return;
  card().querySelector("h2").focus({ preventScroll: true });
  document.querySelector("nav [aria-current]").scrollIntoView({ block: "nearest", inline: "center" });
  byId("lab").scrollIntoView();
  const isAsSet = isSame(open.inputs, panels.inputsOf(panel));
  const isKnown = panels.resultFor(panel, open.inputs) || isSame(panel.run?.inputs, open.inputs);
  if (panel.onDemand && isAsSet && !isKnown) panels.run(panel);
}

function sayWhereOnThePath(place) {
  const path = pathOf(place);
  const isLast = place.id === path.at(-1);
  card().querySelector(".count").textContent = `Step ${path.indexOf(place.id) + 1} of ${path.length}`;
  card().querySelector(".next").textContent = !neighbour(1) ? "Summary" : isLast ? "Next lesson" : "Next";
  card().querySelector(".back").disabled = !neighbour(-1);
  if (place.isQuick) card().querySelector(".top span").textContent = "Packing in ten minutes";
}

/** Shows only the step's figure, without the parts that the course has not reached, or that give the answer away. */
function focusStyles({ section, figure, hide, conceal, formulas }) {
  const panel = `[data-panel=${section}]`;
  const partsNamed = (names) => `:is(${names.map((name) => `[data-part=${name}]`)}):is(${panel} *, [data-for=${section}])`;
  const hidden = [
    `${panel} .content > :not([data-figure=${figure}], .problem, .note)`,
    `${panel} .formula${formulas.map((name) => `:not([data-formula=${name}])`).join("")}`,
    `[role=tabpanel]:has(> ${panel}) > :is(.panel:not(${panel}), [data-for]:not([data-for=${section}]))`,
    partsNamed(hide),
    "[data-figure=architectures]",
  ];
  return `#lab :is(${hidden}) { display: none; }
    #lab.asking ${partsNamed(conceal)} { position: relative; visibility: hidden; --concealed: "?"; }`;
}

function update() {
  const { panel, inputs, choice, place } = open;
  const isAsSet = isSame(inputs, panels.inputsOf(panel));
  const live = panels.resultFor(panel, inputs)?.facts;
  if (live && !open.facts) storage.write(`facts/${place.id}`, live, "sessionStorage");
  // With other settings in force, a reload brings no result for the card.
  open.facts ??= live ?? ((!isAsSet && storage.read(`facts/${place.id}`, "sessionStorage")) || undefined);
  for (const each of all("[data-fact]", card())) each.textContent = open.facts?.[each.dataset.fact] ?? (open.facts ? "–" : "…");
  card().toggleAttribute("data-ready", Boolean(open.facts));

  if (open.isTask && panel.shown?.facts.solved === "yes" && isSame(panel.shown.inputs, panels.inputsOf(panel))) {
    progress.finish(place.id);
    markProgress();
  }

  const asks = Boolean(card().querySelector(".choice"));
  const quotes = asks || Boolean(card().querySelector("[data-fact]"));
  card().querySelector(".changed").hidden = isAsSet || !quotes;
  card().classList.toggle("asking", asks && choice === undefined);
  byId("lab").classList.toggle("asking", asks && choice === undefined && isAsSet);
  sayWhatIsAwaited(quotes && !open.facts, isAsSet);
  if (choice !== undefined) judge();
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
    const path = pathAt(link);
    const left = path.filter((id) => !progress.of(id).done);
    const isOpen = Boolean(open) && path === pathOf(open.place);
    link.classList.toggle("done", !left.length);
    link.title = left.length && left.length < path.length ? `Still to do: step ${left.map((id) => path.indexOf(id) + 1).join(", ")}` : "";
    link.ariaDescription = left.length ? null : "Done";
    link.ariaCurrent = isOpen ? "step" : null;
    if (isOpen) saySkipped(path, open.place.id === path.at(-1) ? left.filter((id) => id !== open.place.id) : []);
  }
}

const pathAt = ({ dataset }) => (dataset.lesson === "quick" ? store.config.quickPath : store.config.lessons[dataset.lesson - 1]);

/** On a lesson's last card: the steps that still keep it from its tick. */
function saySkipped(path, skipped) {
  const buttons = skipped.map((id) => button(`Step ${path.indexOf(id) + 1}`, () => store.enter({ ...open.place, id })));
  card().querySelector(".skipped").replaceChildren(...(skipped.length ? ["Still to do: ", ...buttons] : []));
}

function neighbour(by) {
  const ids = open.place.isQuick ? store.config.quickPath : store.config.lessons.flat();
  const id = ids[ids.indexOf(open.place.id) + by];
  return id ? { ...open.place, id } : null;
}

on("click", "[data-lesson]", (link, event) => {
  event.preventDefault();
  const path = pathAt(link);
  if (link.dataset.lesson === "quick") return store.enter({ id: path[0], isQuick: true });
  store.enter({ id: link.ariaCurrent ? path[0] : progress.resumeAt(path) }); // a second click starts it again
});

on("click", "a[data-step]", ({ dataset }, event) => {
  event.preventDefault();
  store.enter({ id: dataset.step });
});

on("click", ".card .next", () => store.enter(neighbour(1), neighbour(1) ? {} : { view: "summary" }));
on("click", ".card .back", () => store.enter(neighbour(-1)));
function close() {
  const [now, asSet] = [store.settings(), store.stepSettings(open.place)];
  const hasOwn = ["source", "model", "model_files"].some((name) => !isSame(now[name], asSet[name]));
  store.enter(null);
  if (hasOwn) notice("Your examples and model from before the lesson are back. What you put in during it is one Undo away.");
}

on("click", ".card .close", close);
on("keydown", ".card", (_, { key }) => {
  if (key !== "Escape") return;
  const term = card().querySelector("[data-term][aria-expanded=true]");
  if (term) term.click();
  else close();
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

/** The way back from the picture: the button after it, or Escape anywhere in it. */
const backToTheCard = () => card().querySelector(card().matches(".asking:not(.folded)") ? ".choice" : ".next").focus();
on("click", "#to-card", backToTheCard);
on("keydown", ".in-lesson #views", (_, { key }) => key === "Escape" && backToTheCard());

on("click", "[data-choice]", (button) => {
  open.choice = button.dataset.choice;
  progress.finish(open.place.id, open.choice);
  update();
  markProgress();
  card().querySelector(".reveal").scrollIntoView({ block: "nearest" });
});

on("click", "[data-term]", (button) => {
  const wasOpen = button.getAttribute("aria-expanded") === "true";
  card().querySelector(".definition")?.remove();
  for (const term of all("[data-term]")) term.setAttribute("aria-expanded", term === button && !wasOpen);
  const { term } = button.dataset;
  if (!wasOpen) button.closest("p, ul, ol").after(make("p", "definition", `${term}: ${store.config.glossary[term]}`));
});

on("click", "#keep-summary", () => {
  const style = "body { max-width: 46em; margin: 2em auto; font: 14px/1.4 system-ui; } button { display: none; }";
  const page = byId("summary").cloneNode(true);
  for (const link of all("a", page)) link.href = new URL(link.search, store.config.address ?? location.href);
  const head = `<!doctype html><meta charset="utf-8"><title>Packing Lab</title><style>${style}</style>`;
  download("summary.html", head + page.innerHTML.replace("<details>", "<details open>"));
});
