// @ts-check
// Links a report's tokens to its two masks. demos/views/report.py makes their HTML.

import { on } from "./dom.js";

/**
 * @param {HTMLElement} figure
 * @param {number} place of the token, through all the examples that are shown
 */
function light(figure, place) {
  const tokens = /** @type {HTMLElement[]} */ ([...figure.querySelectorAll(".token")]);
  if (!tokens[place]) return;
  /** @type {[number, number, number, number, boolean][]} */
  const blocks = JSON.parse(figure.dataset.blocks ?? "[]");
  const own = blocks.filter(([first, end]) => first <= place && place < end);
  const leaking = new Set();
  tokens.forEach((token, at) => {
    const block = own.find(([, , start, end]) => start <= at && at < end);
    const isLeak = Boolean(block?.[4]);
    const isRead = block && (isLeak || at <= place || figure.dataset.causal === "0");
    token.dataset.reach = at === place ? "lit" : isLeak ? "leaked" : isRead ? "" : "unseen";
    if (isLeak) leaking.add(token.dataset.example);
  });
  figure.dataset.place = String(place);
  for (const mask of figure.querySelectorAll("svg")) {
    const size = mask.viewBox.baseVal.height;
    mask.parentElement?.style.setProperty("--line-at", `${(mask.clientHeight * (size - place - 0.5)) / size}px`);
  }
  const { textContent: word, dataset } = tokens[place];
  const others = leaking.size ? `also depends on example ${[...leaking].join(", ")}` : "depends only on its own example";
  figure.querySelector(".reach")?.replaceChildren(`“${word}” of example ${dataset.example} ${others}.`);
}

/** @param {Element} inside */
const figureOf = (inside) => /** @type {HTMLElement} */ (inside.closest(".measured"));

on("pointerover", ".measured .token", (/** @type {HTMLElement} */ token) => light(figureOf(token), Number(token.dataset.place)));

on("pointermove", ".measured svg", (/** @type {SVGSVGElement} */ mask, /** @type {PointerEvent} */ event) => {
  const { top, height } = mask.getBoundingClientRect();
  light(figureOf(mask), Math.floor(((event.clientY - top) / height) * mask.viewBox.baseVal.height));
});

on("keydown", ".measured .tokens", (/** @type {HTMLElement} */ strip, /** @type {KeyboardEvent} */ event) => {
  if (event.key !== "ArrowLeft" && event.key !== "ArrowRight") return;
  event.preventDefault();
  light(figureOf(strip), Number(figureOf(strip).dataset.place ?? -1) + (event.key === "ArrowLeft" ? -1 : 1));
});
