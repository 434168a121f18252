// @ts-check
// One widget for every mask and matrix: cells between two rows of labels, which a pointer or the arrow keys read.
//
// A cell may name the cells that it was computed from, and the terms of a formula that stand for it. Pointing at the
// cell lights those, and pointing at a term lights its cells. The term is any MathML with the class "term-NAME".

import { clamp, make, on } from "./dom.js";

/**
 * @typedef {{text: string, colour?: string, startsBlock?: boolean}} Label
 * @typedef {object} Cell
 * @property {string} says what it means, for the line below the grid
 * @property {string} [text]
 * @property {string} [state] "open", "leaking" or "lacking"
 * @property {string[]} [terms]
 * @property {string[]} [uses] each as "name/line.column"
 * @typedef {object} Content
 * @property {Label[]} lines
 * @property {Label[]} columns
 * @property {(line: number, column: number) => Cell} cellAt
 * @property {Element} caption where a cell's `says` is shown
 * @property {() => number} [chosenLine]
 * @typedef {object} Actions
 * @property {(line: number, column: number) => void} [onCell] a click, or Space
 * @property {(line: number) => void} [onLine] a click on its label, or Enter
 * @property {(column: number) => void} [onColumn]
 * @property {(line: number, column: number, value: number) => void} [onNumber] makes each cell a box
 * @property {number} [largest] of a number in a box, and of its negative
 */

/** @type {Record<string, [number, number]>} */
const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

/** It outlives the panels that show it, and so keeps its cursor, its scrolling and what is being typed. */
export class Grid {
  /**
   * @param {string} name
   * @param {string} description for a screen reader
   * @param {Actions} [actions]
   */
  constructor(name, description, actions = {}) {
    this.actions = actions;
    /** @type {HTMLElement} */
    this.element = Object.assign(make("div", "grid"), { id: `${name}-grid`, ariaLabel: description });
    Object.assign(this.element, actions.onNumber ? { role: "group" } : { role: "application", tabIndex: 0 });
    /** @type {Content} */
    this.content = { lines: [], columns: [], cellAt: () => ({ says: "" }), caption: make("p") };
    /** @type {HTMLElement[][]} */
    this.cells = [];
    /** @type {[number, number] | null} */
    this.cursor = null;
    this.scrolled = 0;
    this.element.addEventListener("keydown", (event) => actions.onNumber || this.#onKey(event));
    this.element.addEventListener("pointerleave", () => unlight(this.element));
  }

  /**
   * @param {HTMLElement} holder
   * @param {Content} content
   */
  show(holder, content) {
    const labelsOf = (/** @type {Content} */ { lines, columns }) => JSON.stringify([lines, columns]);
    const hasNewLabels = labelsOf(content) !== labelsOf(this.content);
    this.content = content;
    if (hasNewLabels) this.#build();
    holder.replaceChildren(this.element);
    holder.scrollLeft = this.scrolled;
    holder.onscroll = () => (this.scrolled = holder.scrollLeft);
    this.paint();
  }

  paint() {
    const chosen = this.content.chosenLine?.();
    this.cells.forEach((cells, line) => {
      cells.forEach((element, column) => {
        const { text = "", state = "", terms = [] } = this.content.cellAt(line, column);
        if (element.dataset.state !== state) element.dataset.state = state;
        element.dataset.terms = terms.join(" ");
        element.classList.toggle("chosen", line === chosen);
        element.classList.toggle("cursor", line === this.cursor?.[0] && column === this.cursor[1]);
        write(element, text);
      });
      this.element.querySelector(`[data-line="${line}"]`)?.classList.toggle("chosen", line === chosen);
    });
    if (this.cursor && this.actions.onCell) this.#point(...this.cursor);
  }

  #build() {
    const { lines, columns } = this.content;
    const { onLine, onColumn } = this.actions;
    if (lines.length !== this.cells.length) this.cursor = null;
    this.cells = lines.map((_, line) => columns.map((_, column) => this.#cell(line, column)));
    this.element.style.setProperty("--size", String(columns.length));
    this.element.replaceChildren(
      make("span"),
      ...columns.map((each, column) => label("column", column, each, onColumn)),
      ...lines.flatMap((each, line) => [label("line", line, each, onLine), ...this.cells[line]]),
    );
  }

  /**
   * @param {number} line
   * @param {number} column
   */
  #cell(line, column) {
    const { lines, columns } = this.content;
    const cell = this.actions.onNumber ? this.#box(line, column) : make("i");
    cell.dataset.cell = `${line}.${column}`;
    cell.style.setProperty("--c", lines[line].colour ?? "");
    cell.classList.toggle("after-line", Boolean(lines[line].startsBlock));
    cell.classList.toggle("after-column", Boolean(columns[column].startsBlock));
    cell.onpointerover = cell.onfocus = () => this.#point(line, column);
    cell.onclick = () => {
      this.cursor = [line, column];
      this.actions.onCell?.(line, column);
    };
    return cell;
  }

  /**
   * @param {number} line
   * @param {number} column
   */
  #box(line, column) {
    const { largest = 0, onNumber } = this.actions;
    /** @type {HTMLInputElement} */
    const box = Object.assign(make("input"), { type: "number", min: -largest, max: largest, required: true });
    box.id = `${this.element.id}-${line}-${column}`;
    box.ariaLabel = `${this.element.ariaLabel}, ${this.content.lines[line].text}, number ${column + 1}`;
    box.addEventListener("focus", () => box.select());
    box.addEventListener("input", () => {
      if (box.validity.valid) onNumber?.(line, column, box.valueAsNumber);
      else this.content.caption.textContent = `Type a whole number from −${largest} to ${largest}.`;
    });
    box.addEventListener("change", () => box.validity.valid || this.paint());
    return box;
  }

  /**
   * @param {number} line
   * @param {number} column
   */
  #point(line, column) {
    const { says, terms = [], uses = [] } = this.content.cellAt(line, column);
    this.content.caption.textContent = says;
    unlight(this.element);
    const used = uses.map((place) => place.replace(/(.*)\/(.*)/, '#$1-grid [data-cell="$2"]'));
    light(this.element, [...terms.map((term) => `math .term-${term}`), ...used]);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const step = STEPS[event.key];
    if (!step && event.key !== " " && event.key !== "Enter") return;
    event.preventDefault();
    const [line, column] = this.cursor ?? [this.content.chosenLine?.() ?? 0, 0];
    const [down, across] = step ?? [0, 0];
    this.cursor = [clamp(line + down, 0, this.cells.length - 1), clamp(column + across, 0, this.cells[0].length - 1)];
    if (event.key === " ") this.actions.onCell?.(...this.cursor);
    if (event.key === "Enter") this.actions.onLine?.(this.cursor[0]);
    this.paint();
    this.#point(...this.cursor);
  }
}

/**
 * @param {"line" | "column"} kind
 * @param {number} index
 * @param {Label} about
 * @param {(index: number) => void} [action]
 */
function label(kind, index, { text, colour = "transparent" }, action) {
  const element = make("span", kind, text);
  element.style.setProperty("--c", colour);
  element.dataset[kind] = index;
  element.onclick = () => action?.(index);
  return element;
}

/**
 * A number that has changed flashes, so that one sees what follows from an edit.
 * @param {HTMLElement} cell
 * @param {string} text
 */
function write(cell, text) {
  if (cell instanceof HTMLInputElement) cell.value = text;
  else if (cell.textContent !== text) {
    if (cell.textContent) cell.animate({ boxShadow: ["inset 0 0 0 2px var(--accent)", "inset 0 0 0 2px transparent"] }, 1500);
    cell.textContent = text;
  }
}

/**
 * @param {Element} inside the figure
 * @param {string[]} selectors
 */
function light(inside, selectors) {
  if (selectors.length) inside.closest("figure")?.querySelectorAll(selectors.join()).forEach((each) => each.classList.add("lit"));
}

/** @param {Element} inside the figure */
function unlight(inside) {
  inside.closest("figure")?.querySelectorAll(".lit").forEach((each) => each.classList.remove("lit"));
}

on("pointerover", "math [class^=term-]", (/** @type {Element} */ term) => {
  unlight(term);
  const name = term.classList[0].slice("term-".length);
  light(term, [`.term-${name}`, `[data-terms~=${name}]`]);
});
on("pointerout", "math [class^=term-]", unlight);
