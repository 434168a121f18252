// The mask that the visitor edits. An edit changes the settings and is drawn at once; the model's answer follows.

import { all, byId, clamp, make, on, pick } from "./dom.js";
import * as store from "./store.js";
import * as tokens from "./tokens.js";

let panel = null; // while it shows a mask
let tool = "cell";
let cursor = null; // [line, column], for the keyboard
let scrolled = 0;
let earlier = []; // the edits before each of the latest changes, for Undo

export function start() {
  store.subscribe(() => panel && paint());
}

const flips = () => new Set(store.settings().flips.split("_").filter(Boolean));
const data = () => panel.shown.data;
const isOpen = (switched, line, column) => Boolean(data().unswitched[line][column]) !== switched.has(`${line}.${column}`);

export function attach(given) {
  if (given.name !== "editor") return;
  const holder = given.body.querySelector(".grid-holder");
  panel = holder && given;
  if (!panel) return;
  const { row, offsets } = data();
  const size = row.captions.length;
  const grid = Object.assign(make("div", "grid"), { id: "mask-grid", tabIndex: 0, role: "application" });
  grid.ariaLabel = "The mask. Arrow keys move, Space switches, and Enter shows the line's predictions.";
  grid.style.setProperty("--size", size);

  const label = (className, index) => {
    const element = make("span", className, tokens.visible(row.captions[index]));
    element.style.setProperty("--c", tokens.colourOf(row, index));
    element.dataset[className] = index;
    return element;
  };
  grid.append(make("span"), ...row.captions.map((_, column) => label("column", column)));
  for (let line = 0; line < size; line++) {
    grid.append(label("line", line));
    for (let column = 0; column < size; column++) {
      const cell = grid.appendChild(make("i"));
      cell.dataset.cell = `${line}.${column}`;
      cell.style.setProperty("--c", tokens.colourOf(row, line));
      cell.classList.toggle("after-line", line > 0 && offsets.includes(line));
      cell.classList.toggle("after-column", column > 0 && offsets.includes(column));
    }
  }
  holder.replaceChildren(grid);
  holder.after(Object.assign(make("p", "reach"), { id: "mask-cell", ariaLive: "polite" }));
  holder.scrollLeft = scrolled;
  holder.onscroll = () => (scrolled = holder.scrollLeft);
  byId(`tool-${tool}`).checked = true;
  if (cursor && Math.max(...cursor) >= size) cursor = null;
  paint();
}

function paint() {
  const { row } = data();
  earlier = earlier.filter((each) => each.row === rowKey());
  byId("undo-edit").disabled = !earlier.length;
  const [switched, chosen] = [flips(), tokens.chosen(panel)];
  for (const cell of all("#mask-grid [data-cell]")) {
    const [line, column] = placeOf(cell);
    const belongs = row.seq_idx[line] === row.seq_idx[column] && column <= line;
    const state = isOpen(switched, line, column) ? (belongs ? "open" : "leaking") : belongs ? "lacking" : "";
    if (cell.dataset.state !== state) cell.dataset.state = state;
    cell.classList.toggle("chosen", line === chosen);
    cell.classList.toggle("cursor", line === cursor?.[0] && column === cursor[1]);
  }
  for (const label of all("#mask-grid .line")) label.classList.toggle("chosen", Number(label.dataset.line) === chosen);
  if (cursor) describe(...cursor);
}

const placeOf = (cell) => cell.dataset.cell.split(".").map(Number);

function describe(line, column) {
  const { row } = data();
  const verb = isOpen(flips(), line, column) ? "can" : "cannot";
  byId("mask-cell").textContent = `${tokens.named(row, line)} ${verb} read ${tokens.named(row, column)}.`;
}

/** The cells that a tool switches together with this one. A token always reads itself. */
function cellsOf(toolName, line, column) {
  const { seq_idx: examples } = data().row;
  const isOfSameSort = (l, c) => c < l === column < line && (examples[l] === examples[c]) === (examples[line] === examples[column]);
  const belongsTo = {
    cell: (l, c) => l === line && c === column,
    column: (l, c) => c === column && isOfSameSort(l, c),
    block: (l, c) => examples[l] === examples[line] && examples[c] === examples[column] && isOfSameSort(l, c),
  }[toolName];
  return examples.flatMap((_, l) => examples.map((_, c) => [l, c])).filter(([l, c]) => l !== c && belongsTo(l, c));
}

function toggle(toolName, line, column) {
  const switched = flips();
  const wanted = !isOpen(switched, line, column);
  for (const [l, c] of cellsOf(toolName, line, column)) {
    if (Boolean(data().unswitched[l][c]) === wanted) switched.delete(`${l}.${c}`);
    else switched.add(`${l}.${c}`);
  }
  cursor = [line, column];
  edit({ flips: [...switched].sort().join("_") });
}

function edit(changes) {
  const { flips, shifts } = store.settings();
  earlier.push({ row: rowKey(), edits: { flips, shifts } });
  store.change(changes);
}

const rowKey = () => JSON.stringify(pick(store.settings(), [...store.config.groups.row, "challenge"]));

on("click", "#undo-edit", () => earlier.length && store.change(earlier.pop().edits));

on("click", "#mask-grid [data-cell]", (cell) => toggle(tool, ...placeOf(cell)));
on("pointerover", "#mask-grid [data-cell]", (cell) => describe(...placeOf(cell)));
on("click", "#mask-grid .line", ({ dataset }) => tokens.choose(panel, Number(dataset.line)));
on("click", "#mask-grid .column", ({ dataset }) => toggle("column", data().row.captions.length - 1, Number(dataset.column)));
on("change", "[name=tool]", ({ value }) => (tool = value));

on("keydown", "#mask-grid", (_, event) => {
  const step = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!step && event.key !== " " && event.key !== "Enter") return;
  event.preventDefault();
  cursor ??= [tokens.chosen(panel), 0];
  if (step) cursor = cursor.map((index, axis) => clamp(index + step[axis], 0, data().row.captions.length - 1));
  if (event.key === " ") toggle(tool, ...cursor);
  if (event.key === "Enter") tokens.choose(panel, cursor[0]);
  paint();
});

on("click", "[data-boundary]", ({ dataset }) => {
  const { shifts: before } = store.settings();
  const shifts = data().row.examples.slice(1).map((_, boundary) => before[boundary] ?? 0);
  shifts[dataset.boundary] += Number(dataset.step);
  const offsets = data().row.cu_seqlens.map((offset, index) => offset + (shifts[index - 1] ?? 0));
  if (offsets.some((offset, index) => offset <= offsets[index - 1])) return; // it stops at the next boundary
  // A switched cell stays as the visitor set it, so it needs no switch once the boundaries make it so.
  const old = offsets.map((offset, index) => offset - (index - 1 === Number(dataset.boundary) ? Number(dataset.step) : 0));
  const isJoined = (edges, line, column) => column <= line && !edges.some((edge) => column < edge && edge <= line);
  const isUntouched = (line, column) => isJoined(old, line, column) === isJoined(offsets, line, column);
  const kept = [...flips()].filter((cell) => isUntouched(...cell.split(".").map(Number)));
  edit({ shifts: shifts.some(Boolean) ? shifts : [], flips: kept.join("_") });
});
