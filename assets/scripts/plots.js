// Draws Plotly figures in the page's theme, each when it first comes near the screen. cursors.js makes them readable.

import * as cursors from "./cursors.js";
import { all, make } from "./dom.js";
import * as gradio from "./gradio.js";

const library = new Promise((resolve) => {
  document.head.append(Object.assign(make("script"), { src: new URL("../plotly.js", import.meta.url), onload: resolve }));
});

const AXIS = {
  gridcolor: "var(--line)",
  zeroline: false,
  automargin: true,
  title: { font: { size: 11, color: "var(--muted)" }, standoff: 6 },
};
const THEME = {
  font: { family: "IBM Plex Sans, system-ui, sans-serif", size: 11, color: "var(--ink)" },
  paper_bgcolor: "var(--paper)",
  plot_bgcolor: "var(--paper)",
  margin: { l: 36, r: 8, t: 8, b: 36 },
  showlegend: false,
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
  hoverlabel: { bgcolor: "var(--paper)", bordercolor: "var(--muted)", font: { color: "var(--ink)" } },
  modebar: { bgcolor: "rgba(0, 0, 0, 0)", color: "var(--muted)", activecolor: "var(--accent)" },
  xaxis: AXIS,
  yaxis: AXIS,
};

const sightings = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    target.isNear = isIntersecting;
    draw(target);
  }
}, { rootMargin: "1000px" });
const sizes = new ResizeObserver((entries) => entries.forEach(({ target }) => draw(target)));
gradio.onThemeChange(() => all(".plot").forEach(draw));

/** The plots of a panel that is about to be replaced. Updating one is quicker than drawing it, and does not flicker. */
export function detach(body) {
  return new Map(all(".plot", body).map((plot) => [plot.dataset.plot, plot]));
}

export function attach(panel, reusable) {
  for (const place of all(".plot", panel.body)) {
    const name = place.dataset.plot;
    const figure = panel.shown.figures[name];
    const plot = reusable.get(name) ?? place;
    if (reusable.delete(name)) place.replaceWith(plot);
    Object.assign(plot, { id: `plot-${panel.name}-${name}`, figure, panel, drawnFor: null });
    plot.classList.toggle("square", !figure.layout.height);
    if (figure.layout.height) plot.style.height = `${figure.layout.height}px`;
    sightings.unobserve(plot); // observing anew reports it again, once the words are on screen
    sightings.observe(plot);
    sizes.observe(plot);
  }
  for (const plot of reusable.values()) {
    sightings.unobserve(plot);
    sizes.unobserve(plot);
    window.Plotly?.purge(plot);
  }
}

async function draw(plot) {
  await library;
  const state = `${plot.clientWidth} ${gradio.isDark()}`;
  if (!plot.isNear || !plot.clientWidth || plot.drawnFor === state) return;
  plot.drawnFor = state;
  const style = getComputedStyle(plot);
  const size = { width: plot.clientWidth, height: plot.clientHeight };
  const layout = { ...plot.figure.layout, ...size, dragmode: false, template: { layout: THEME } };
  const text = JSON.stringify({ data: plot.figure.data, layout });
  const themed = text.replace(/var\((--[\w-]+)\)/g, (_, name) => style.getPropertyValue(name));
  const download = { name: "Download this figure", icon: Plotly.Icons.camera, click: () => save(plot, JSON.parse(themed)) };
  await Plotly.react(plot, { ...JSON.parse(themed), config: { displaylogo: false, modeBarButtons: [[download]] } });
  // Plotly names its patterns by the page's address, which changes with each view and each step of a lesson.
  for (const node of all("[style*='url('], [clip-path]", plot)) {
    for (const found of node.attributes) found.value = found.value.replace(/url\((["']?)[^#]*#/, "url($1#");
  }
  if (!plot.hasCursor) cursors.add(plot);
}

/** On the page the title stands beside the plot, and a narrow plot wraps its legend. A file gets room for both. */
function save(plot, { data, layout }) {
  const headings = [plot.closest("figure").querySelector("h3"), plot.parentNode.querySelector("h4")];
  const [text, subtitle] = headings.map((heading) => heading?.innerHTML.replace(/<[^>]*>/g, "") ?? "");
  const title = { text, subtitle: { text: subtitle }, x: 0.02, y: 1, yanchor: "top", pad: { t: 16 }, font: { size: 15 } };
  const width = Math.max(layout.width, 720);
  const height = (plot.figure.layout.height ?? width) + 100;
  const titled = { ...layout, title, width, height, margin: { ...layout.margin, t: 100 } };
  Plotly.downloadImage({ data, layout: titled }, { format: "png", filename: plot.dataset.plot, width, height, scale: 3 });
}
