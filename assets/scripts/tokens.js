// A row's tokens: the strip, what each can attend to, and its predictions. None of this asks the server.
//
// A strip is one of three kinds. "row" shows the packed row as it is, "labels" adds each token's position id and
// label, and in "choose" a token is chosen for its predictions. It holds one window of a long row at a time.

import { all, button, byId, clamp, make } from "./dom.js";
import * as store from "./store.js";

const WINDOW = 256; // tokens
const ONE_LINE_FONTS = [12, 11.5, 11, 10.5, 10]; // pixels
const attached = new Map(); // panels that show a row, by name

export const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "→").replace(/^ +| +$/g, (s) => "·".repeat(s.length));
const numberOf = (row, index) => (row.is_shared?.[index] ? null : row.examples[row.seq_idx[index]]);
export const colourOf = (row, index) => (numberOf(row, index) ? `var(--example-${(numberOf(row, index) - 1) % 8})` : "var(--edge)");
export const named = (row, index) => `“${visible(row.captions[index])}” (${numberOf(row, index) ? `example ${numberOf(row, index)}` : "shared"})`;
const rowOf = (panel) => panel.shown.data.row;
const stripsOf = (panel) => all("[data-tokens]", panel.body);

export function start() {
  store.subscribe(() => attached.forEach(showChosen));
}

export function attach(panel) {
  attached.delete(panel.name);
  if (!rowOf(panel)) return;
  attached.set(panel.name, panel);
  for (const strip of stripsOf(panel)) build(panel, strip);
  showChosen(panel);
}

/** The token whose predictions are shown: the visitor's choice, or else the server's. */
export function chosen(panel) {
  return indexOfChoice(rowOf(panel)) ?? Number(panel.body.querySelector("[data-selected]")?.dataset.selected ?? 0);
}

/** The setting is a place in the whole row, and a view may run only some of the row. Null if it lacks that token. */
function indexOfChoice({ places, captions }) {
  const { token } = store.settings();
  const index = token === null ? -1 : places ? places.indexOf(token) : token;
  return index >= 0 && index < captions.length ? index : null;
}

export const choose = (panel, index) => store.change({ token: rowOf(panel).places?.[index] ?? index });

function build(panel, strip) {
  const total = rowOf(panel).captions.length;
  const chooses = strip.dataset.tokens === "choose";
  const ariaLabel = chooses ? "Tokens. Arrow keys choose one." : "Tokens. Arrow keys move, and Enter opens predictions.";
  Object.assign(strip, { id: `${panel.name}-${strip.dataset.tokens}`, tabIndex: 0, role: "group", ariaLabel });
  strip.line = Object.assign(make("p", "reach"), { ariaLive: "polite" });
  strip.after(strip.line);
  if (total > WINDOW) strip.before(windowSlider(panel, strip, total));
  fill(panel, strip, 0);
  describe(panel, strip, null);
  if (strip.dataset.tokens === "row" && total <= WINDOW) keepOnOneLine(panel, strip);

  const indexAt = ({ target }) => (target.dataset.index ? Number(target.dataset.index) : null);
  strip.onpointerover = (event) => indexAt(event) !== null && light(panel, indexAt(event));
  strip.onpointerleave = () => light(panel, panel.pinned ?? null);
  strip.onclick = (event) => indexAt(event) !== null && pick(panel, indexAt(event));
  strip.onkeydown = (event) => {
    const now = chooses ? chosen(panel) : (panel.pinned ?? -1);
    const step = { ArrowLeft: -1, ArrowRight: 1, PageUp: -WINDOW, PageDown: WINDOW }[event.key];
    if (event.key === "Enter" && !chooses && now >= 0 && !rowOf(panel).previous && !store.lesson) openPredictions(now);
    if (event.key === "Escape" && !chooses) light(panel, (panel.pinned = null));
    if (!step) return;
    event.preventDefault();
    pick(panel, clamp(now + step, 0, total - 1));
  };
  panel.pinned = null;
}

/** A row should look like one row. So it is set in one line, in shorter captions, whenever it can be made to fit. */
function keepOnOneLine(panel, strip) {
  const row = rowOf(panel);
  const write = (shown) => strip.tokens.forEach((token, index) => (token.textContent = shown(row.captions[index])));
  const short = (caption) => (caption === row.eos ? "EOS" : visible(caption.replace(/^ (?=\S)/, "")));
  const fits = (size) => {
    strip.style.setProperty("--font", `${size}px`);
    return strip.scrollWidth <= strip.clientWidth;
  };
  const fit = () => {
    strip.classList.add("one-line");
    write(short);
    if (ONE_LINE_FONTS.some(fits)) return;
    strip.classList.remove("one-line");
    write(visible);
  };
  // Fitting changes the strip's height, so what is watched is the width of the line below it.
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(strip.line);
  document.fonts.ready.then(fit);
  fit();
}

function windowSlider(panel, strip, total) {
  const label = make("label", "window");
  strip.slider = Object.assign(make("input"), { type: "range", min: 0, max: total - WINDOW, value: 0 });
  strip.slider.oninput = () => fill(panel, strip, Number(strip.slider.value));
  label.append(make("span"), strip.slider);
  return label;
}

function fill(panel, strip, first) {
  const row = rowOf(panel);
  const last = Math.min(first + WINDOW, row.captions.length) - 1;
  const parts = [];
  strip.first = first;
  strip.tokens = [];
  for (let index = first; index <= last; index++) {
    const token = make("span", "token", visible(row.captions[index]));
    token.dataset.index = index;
    token.style.setProperty("--c", colourOf(row, index));
    if (strip.dataset.tokens === "labels") addNumbers(token, row, index);
    if (index === first || row.seq_idx[index] !== row.seq_idx[index - 1] || numberOf(row, index) !== numberOf(row, index - 1)) {
      const name = make("span", "name", row.is_shared?.[index] ? "Shared" : row.titles[row.seq_idx[index]]);
      parts.push(make("span", "opening"));
      parts.at(-1).style.setProperty("--c", colourOf(row, index));
      parts.at(-1).append(name, token);
    } else {
      parts.push(token);
    }
    strip.tokens.push(token);
  }
  strip.replaceChildren(...parts);
  if (!strip.slider) return;
  const [from, to, total] = [first + 1, last + 1, row.captions.length].map((number) => number.toLocaleString("en"));
  strip.slider.value = first;
  strip.slider.previousSibling.textContent = `Tokens ${from} to ${to} of ${total}`;
}

function addNumbers(token, row, index) {
  const label = make("small", "", String(row.labels[index]).replace("-", "−"));
  label.dataset.part = "labels";
  token.append(make("small", "", row.position_ids[index]), label);
  token.classList.toggle("no-loss", row.labels[index] < 0);
}

/** Bring a token into the strip's window, and into the part of it that is scrolled into view. */
function reveal(panel, strip, index) {
  if (!strip.tokens[index - strip.first]) {
    fill(panel, strip, clamp(index - WINDOW / 2, 0, rowOf(panel).captions.length - WINDOW));
  }
  const token = strip.tokens[index - strip.first];
  const [box, around] = [token.getBoundingClientRect(), strip.getBoundingClientRect()];
  if (box.top < around.top || box.bottom > around.bottom) strip.scrollTop += box.top - around.top - 20;
  return token;
}

/** A click, a tap or an arrow key. It keeps what pointing shows for a moment. */
export function pick(panel, index) {
  if (panel.body.querySelector("[data-selected]")) choose(panel, index);
  else panel.pinned = index;
  for (const strip of stripsOf(panel)) reveal(panel, strip, index);
  light(panel, index);
}

/** Light up what one token can attend to, in the strips and on the panel's plots. Null lights none. */
export function light(panel, index) {
  const row = rowOf(panel);
  for (const plot of all(".plot", panel.body)) plot.markToken?.(index);
  const reachOf = index === null ? () => "" : reachFrom(row, index);
  for (const strip of stripsOf(panel)) {
    strip.tokens.forEach((token, offset) => {
      const reach = reachOf(strip.first + offset);
      if (token.dataset.reach !== reach) token.dataset.reach = reach;
    });
    describe(panel, strip, index);
  }
}

/** How each token stands to this one: "lit" itself, "unseen", "leaked" by a naive row, or "" if rightly read. */
function reachFrom(row, index) {
  const path = new Set(); // in a tree, the tokens that lead to this one
  for (let at = row.previous?.[index] ?? -1; at >= 0; at = row.previous[at]) path.add(at);
  return (at) => {
    if (at === index) return "lit";
    if (at > index || (row.previous && !path.has(at))) return "unseen";
    return !row.previous && row.seq_idx[at] !== row.seq_idx[index] ? "leaked" : "";
  };
}

function describe(panel, strip, index) {
  const chooses = strip.dataset.tokens === "choose";
  if (index === null) {
    const hint = chooses ? "" : "Point at a token, tap it, or use the arrow keys, to see what it can read.";
    return strip.line.replaceChildren(make("span", "hint", hint));
  }
  const row = rowOf(panel);
  const own = row.position_ids[index] + 1;
  const leaked = row.cu_seqlens?.[row.seq_idx[index]];
  const parts = [`${named(row, index)} should see ${own} ${own > 1 ? "tokens" : "token"}, itself included. `];
  if (leaked) parts.push(make("b", "leaks", `A naive row shows it ${leaked} more, outlined. `));
  if (index === panel.pinned && !store.lesson && !row.previous) parts.push(button("See its predictions", () => openPredictions(index)));
  strip.line.replaceChildren(...parts);
}

function openPredictions(token) {
  store.change({ view: "leak", part: "leak", token });
  byId("views").scrollIntoView();
  byId("tab-part-leak").focus({ preventScroll: true });
}

function showChosen(panel) {
  if (!panel.body.querySelector("[data-selected]")) return;
  const index = chosen(panel);
  for (const strip of stripsOf(panel)) {
    strip.querySelector(".selected")?.classList.remove("selected");
    reveal(panel, strip, index).classList.add("selected");
  }
  const { row, runs } = panel.shown.data;
  if (!runs) return;
  const isLacking = store.settings().token !== null && indexOfChoice(row) === null;
  const columns = Object.entries(runs).map(([name, run]) => predictions(name, run, index));
  panel.body.querySelector(".predictions").replaceChildren(make("p", "", `${isLacking ? "Your token is past the part that this view runs. " : ""}After ${named(row, index)}:`), ...columns);
}

function predictions(name, run, index) {
  const column = make("div", run.differs[index] ? "run moved" : "run");
  column.dataset.part = name;
  column.append(make("h4", "", run.title));
  run.top_tokens[index].forEach((word, rank) => {
    const chance = 100 * run.top_probabilities[index][rank];
    const guess = column.appendChild(make("div", "guess"));
    guess.append(make("span", "", /^#\d+$/.test(word) ? "(part of a character)" : visible(word)), make("span", "", `${chance.toFixed(chance < 1 ? 1 : 0)}%`));
    guess.style.setProperty("--share", `${chance}%`);
  });
  const note = column.appendChild(make("small"));
  const distance = make("span", "", `, KL ${run.kl[index]?.toPrecision(2)}`);
  distance.dataset.part = "kl";
  if (name === "alone") note.append("the reference");
  else if (run.differs[index]) note.append("✕ not as alone", distance);
  else note.append(run.can_tell ? "✓ as alone" : "? cannot tell");
  return column;
}
