// Reading a plot's values by pointer, by touch or with the arrow keys. All use of Plotly's inner layout is here.

import { clamp, make } from "./dom.js";
import * as store from "./store.js";
import * as tokens from "./tokens.js";

const STEPS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const tooltip = Object.assign(document.body.appendChild(make("div", "lab-tooltip")), { role: "status" });
const hideTooltip = () => (tooltip.style.display = "none");
addEventListener("scroll", hideTooltip, { passive: true });

export function add(plot) {
  plot.hasCursor = true;
  const kind = plot.figure.layout.meta;
  if (kind === "tokens") addTokenCursor(plot);
  else addPlotlyCursor(plot, kind === "heads" ? (x, y) => store.change({ layer: x, head: y }) : null);
}

function onArrow(plot, move, enter) {
  plot.addEventListener("keydown", (event) => {
    if (event.key === "Enter") enter?.();
    if (!STEPS[event.key]) return;
    event.preventDefault();
    move(...STEPS[event.key]);
  });
}

/** Plotly's own labels, which a tap also shows. The arrow keys move through a heatmap's cells or a trace's points. */
function addPlotlyCursor(plot, open) {
  let [x, y] = [-1, 0];
  if (open) plot.on("plotly_click", ({ points: [point] }) => open(point.x, point.y));
  plot.addEventListener("blur", () => plot._fullLayout && Plotly.Fx.unhover(plot));
  onArrow(plot, (across, down) => {
    const [first] = plot._fullData;
    if (first.type === "heatmap") {
      const [bottom, top] = plot._fullLayout.yaxis.range;
      x = clamp(x + across, 0, first.z[0].length - 1);
      y = clamp(y + (bottom < top ? -down : down), 0, first.z.length - 1);
      return Plotly.Fx.hover(plot, { xval: x, yval: y });
    }
    x = clamp(x + across + down, 0, first.y.length - 1);
    Plotly.Fx.hover(plot, plot._fullData.map((_, curveNumber) => ({ curveNumber, pointNumber: x })));
  }, open && (() => x >= 0 && open(x, y)));
}

/** For a plot whose axes are the row's tokens: names them, and lights them up in the whole panel. */
function addTokenCursor(plot) {
  const trace = () => plot._fullData[0];
  const isSquare = () => trace().type === "heatmap";
  const row = () => plot.panel.shown.data.row;
  const inRow = (index) => clamp(index, 0, row().captions.length - 1);
  const tokenAt = ([x, y]) => (isSquare() ? y : x);
  let cursor = [0, 0];

  function under({ clientX, clientY }) {
    const { xaxis, yaxis } = plot._fullLayout;
    const box = plot.getBoundingClientRect();
    const [left, top] = [clientX - box.x - xaxis._offset, clientY - box.y - yaxis._offset];
    if (left < 0 || top < 0 || left > xaxis._length || top > yaxis._length) return null;
    return [snapped(xaxis.p2l(left)), snapped(yaxis.p2l(top))];
  }

  /** A long row's mask is drawn from one token in so many, and the cursor keeps to those. */
  const stride = () => (isSquare() && trace().meta !== "tiles" ? trace().dx : 1);
  const lastDrawn = () => Math.floor((row().captions.length - 1) / stride()) * stride();
  const snapped = (place) => clamp(Math.round(place / stride()) * stride(), 0, lastDrawn());

  function point(place) {
    if (!place) return leave();
    cursor = place;
    const [x, y] = place;
    tokens.light(plot.panel, tokenAt(place));
    tooltip.textContent = isSquare() ? describeCell(row(), trace(), x, y) : `${tokens.named(row(), x)}: ${trace().y[x].toPrecision(3)}`;
    const { xaxis, yaxis } = plot._fullLayout;
    const box = plot.getBoundingClientRect();
    const left = clamp(box.x + xaxis._offset + xaxis.l2p(x) + 14, 4, innerWidth - 290);
    const top = box.y + yaxis._offset + (isSquare() ? yaxis.l2p(y) : yaxis._length) + 14;
    tooltip.style.cssText = `display: block; left: ${left}px; top: ${Math.min(top, innerHeight - 50)}px`;
  }

  function leave() {
    hideTooltip();
    tokens.light(plot.panel, plot.panel.pinned ?? null);
  }

  function pick(place) {
    if (place) tokens.pick(plot.panel, tokenAt(place));
    point(place);
  }

  plot.addEventListener("pointermove", (event) => point(under(event)));
  plot.addEventListener("pointerleave", ({ pointerType }) => pointerType === "mouse" && leave());
  plot.addEventListener("pointerdown", (event) => pick(under(event))); // Plotly swallows the click
  plot.addEventListener("blur", leave);
  onArrow(plot, (across, down) => point([snapped(cursor[0] + across * stride()), snapped(cursor[1] + down * stride())]), () => pick(cursor));
  plot.markToken = (index) => mark(plot, row(), index === null ? null : inRow(index), isSquare());
}

function describeCell(row, trace, x, y) {
  const value = trace.z[Math.round((y - trace.y0) / trace.dy)]?.[Math.round((x - trace.x0) / trace.dx)] ?? 0;
  const [reader, read] = [tokens.named(row, y), tokens.named(row, x)];
  if (trace.meta === "tiles") return `The tile of ${reader} and ${read} is ${["never needed", "skipped", "computed"][value]}`;
  const amount = trace.meta === "percent" ? Math.abs(value - 100) : value;
  const leak = amount && trace.meta !== "tree" && row.seq_idx[x] !== row.seq_idx[y] ? ": a leak" : "";
  if (trace.meta === "percent") return `${reader} gives ${amount}% of its attention to ${read}${leak}`;
  return `${reader} ${amount ? "can" : "cannot"} read ${read}${leak}`;
}

/** Outline a token's bar, or the part of its line that it can read. */
function mark(plot, row, index, isSquare) {
  plot.querySelector(".mark")?.remove();
  if (index === null) return;
  const { xaxis, yaxis } = plot._fullLayout;
  const span = (axis, from, to) => [axis._offset + axis.l2p(from - 0.5), Math.max(2, axis.l2p(to + 1) - axis.l2p(from))];
  const firstRead = plot.dataset.plot === "block" ? row.cu_seqlens[row.seq_idx[index]] : 0;
  const [left, width] = span(xaxis, isSquare ? firstRead : index, index);
  const [top, height] = isSquare ? span(yaxis, index, index) : [yaxis._offset, yaxis._length];
  const box = Object.entries({ left, width, top, height }).map(([side, pixels]) => `${side}: ${pixels}px`);
  plot.appendChild(make("div", "mark")).style.cssText = box.join(";");
}
