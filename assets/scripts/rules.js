// @ts-check
// What the learner's rules make of the exercise's row. demos/views/write.py works them out.

import { Grid } from "./grid.js";
import * as panels from "./panels.js";
import { visible } from "./tokens.js";

const COLUMNS = { example: "example[i]", token: "token[i]", position: "position", label: "label" };
const mask = new Grid("your-mask", "Your mask. Arrow keys read its cells.");
const numbers = new Grid("your-numbers", "Each token's example, id, position and label. Arrow keys read them.");
numbers.element.classList.add("numbers");

panels.onShow("rules", (/** @type {any} */ { body, shown: { data } }) => {
  if (!data.captions) return;
  const caption = body.querySelector(".reach");
  /** @type {import("./grid.js").Label[]} */
  const tokens = data.captions.map((/** @type {string} */ text, /** @type {number} */ i) => ({
    text: `${visible(text).replace(/^<.*>$/, "EOS")} ${i}`,
    colour: `var(--example-${data.example[i]})`,
    startsBlock: i > 0 && data.example[i] !== data.example[i - 1],
  }));

  /** @type {(q: number, k: number) => import("./grid.js").Cell} */
  function maskCell(q, k) {
    const [isOpen, belongs] = [data.may_read?.values[q][k], data.right[q][k]];
    const says = `q = ${q} ${isOpen ? "reads" : "does not read"} k = ${k}, and it ${belongs ? "should" : "should not"}.`;
    return { says, state: isOpen ? (belongs ? "open" : "leaking") : belongs ? "lacking" : "" };
  }

  /** @type {(i: number, column: number) => import("./grid.js").Cell} */
  function numberCell(i, column) {
    const [name, title] = Object.entries(COLUMNS)[column];
    const isGiven = Array.isArray(data[name]);
    const text = String((isGiven ? data[name][i] : data[name]?.values[i]) ?? "?").replace("-", "−");
    const isWrong = !isGiven && data[name]?.wrong[i];
    return { text, state: isWrong ? "leaking" : "", says: `At i = ${i}, ${title} is ${text}${isWrong ? ", which is wrong" : ""}.` };
  }

  const columns = Object.values(COLUMNS).map((text) => ({ text }));
  mask.show(body.querySelector("[data-grid=mask]"), { lines: tokens, columns: tokens, cellAt: maskCell, caption });
  numbers.show(body.querySelector("[data-grid=numbers]"), { lines: tokens, columns, cellAt: numberCell, caption });
});
