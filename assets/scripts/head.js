// @ts-check
// The worked example's matrices. demos/views/by_hand.py works out every cell; an edit only changes a setting.

import { Grid } from "./grid.js";
import * as panels from "./panels.js";
import * as store from "./store.js";

const GIVEN = ["q", "k", "v"]; // in the order in which the setting `numbers` holds them

/** @type {Map<string, Grid>} */
const grids = new Map();

panels.onShow("head", (/** @type {any} */ { body, shown: { data } }) => {
  if (!data.grids) return;
  /** @type {import("./grid.js").Label[]} */
  const tokens = data.words.map((/** @type {string} */ text, /** @type {number} */ index) => ({
    text,
    colour: `var(--example-${data.examples[index]})`,
    startsBlock: index > 0 && data.examples[index] !== data.examples[index - 1],
  }));
  for (const [name, { title, cells }] of Object.entries(data.grids)) {
    const [size, width] = [cells.length * cells[0].length, cells[0].length];
    /** @type {(line: number, column: number) => number} */
    const placeOf = (line, column) => GIVEN.indexOf(name) * size + line * width + column;
    /** @type {import("./grid.js").Actions} */
    const editing = {
      largest: data.largest,
      onNumber: (line, column, value) => store.change({ numbers: store.settings().numbers.with(placeOf(line, column), value) }),
    };
    const isGiven = GIVEN.includes(name);
    const grid = grids.get(name) ?? new Grid(name, title, isGiven ? editing : {});
    grids.set(name, grid);
    grid.element.classList.add("numbers");
    grid.show(body.querySelector(`[data-grid=${name}]`), {
      lines: tokens,
      columns: width === tokens.length ? tokens : cells[0].map(() => ({ text: "" })),
      cellAt: (line, column) => cells[line][column],
      caption: body.querySelector(".working"),
    });
  }
});
