// Slides each example from its padded row to its place in a packed one: once when first seen, and on request.

import { all, on } from "./dom.js";
import * as panels from "./panels.js";
import * as store from "./store.js";

let seenIn; // the step of a lesson, or null outside one, in which it last ran by itself

const sightings = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (!isIntersecting || seenIn === store.lesson) continue;
    seenIn = store.lesson;
    slide(target.closest("figure"));
  }
}, { threshold: 0.6 });

panels.onShow("pack", ({ body }) => {
  const packed = body.querySelector("[data-rows=packed]");
  if (!packed) return;
  sightings.disconnect();
  sightings.observe(packed);
});

function slide(figure) {
  if (matchMedia("(prefers-reduced-motion: reduce)").matches) return;
  all("[data-rows=padded] [data-segment]", figure).forEach((padded, order) => {
    const packed = figure.querySelector(`[data-rows=packed] [data-segment="${padded.dataset.segment}"]`);
    const [from, to] = [padded.getBoundingClientRect(), packed.getBoundingClientRect()];
    if (!from.width) return; // a lesson hides the padded rows
    const start = `translate(${from.x - to.x}px, ${from.y - to.y}px)`;
    packed.animate({ transform: [start, "none"] }, { duration: 700, delay: 200 + 60 * order, easing: "ease-in-out", fill: "backwards" });
  });
}

on("click", "[data-slide]", (button) => slide(button.closest("figure")));
