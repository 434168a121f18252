// The mask that the visitor edits. An edit changes the settings and is drawn at once; the model's answer follows.

import { byId, make, on } from "./dom.js";
import { Grid } from "./grid.js";
import * as panels from "./panels.js";
import * as store from "./store.js";
import * as tokens from "./tokens.js";

let panel = null; // while it shows a mask
let tool = "cell";

const grid = new Grid("mask", "The mask. Arrow keys move, Space switches, and Enter shows the line's predictions.", {
  onCell: (line, column) => toggle(tool, line, column),
  onLine: (line) => tokens.choose(panel, line),
  onColumn: (column) => toggle("column", data().row.captions.length - 1, column),
});

store.subscribe(() => panel && paint());

let switched = new Set(); // as of the last painting
const data = () => panel.shown.data;
/** Those that were made on another row wait until it is on show again. */
const edits = () => (["", data().fingerprint].includes(store.settings().edited_row) ? store.settings() : { flips: "", shifts: [] });
const flips = () => new Set(edits().flips.split("_").filter(Boolean));
const isOpen = (switched, line, column) => Boolean(data().unswitched[line][column]) !== switched.has(`${line}.${column}`);

panels.onShow("editor", (given) => {
  const holder = given.body.querySelector(".grid-holder");
  panel = holder && given;
  if (!panel) return;
  const { row, offsets } = data();
  const labels = row.captions.map((caption, index) => ({
    text: tokens.visible(caption),
    colour: tokens.colourOf(row, index),
    startsBlock: index > 0 && offsets.includes(index),
  }));
  const caption = Object.assign(make("p", "reach"), { id: "mask-cell", ariaLive: "polite" });
  holder.after(caption);
  grid.show(holder, { lines: labels, columns: labels, cellAt, caption, chosenLine: () => tokens.chosen(panel) });
  byId(`tool-${tool}`).checked = true;
  paint();
});

function paint() {
  switched = flips();
  grid.paint();
}

function cellAt(line, column) {
  const { row, right } = data();
  const [open, belongs] = [isOpen(switched, line, column), right[line][column]];
  const says = `${tokens.named(row, line)} ${open ? "can" : "cannot"} read ${tokens.named(row, column)}.`;
  return { says, state: open ? (belongs ? "open" : "leaking") : belongs ? "lacking" : "" };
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
  edit({ flips: [...switched].sort().join("_") });
}

function edit(changes) {
  const { flips, shifts } = edits();
  store.change({ flips, shifts, ...changes, edited_row: data().fingerprint });
}

on("change", "[name=tool]", ({ value }) => (tool = value));

on("click", "[data-boundary]", ({ dataset }) => {
  const { shifts: before } = edits();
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
