// Keeps the controls and the store in step. demos/ui/controls.py makes their HTML.

import { all, byId, make, on } from "./dom.js";
import * as drafts from "./drafts.js";
import * as gradio from "./gradio.js";
import * as storage from "./storage.js";
import * as store from "./store.js";

export function start() {
  store.subscribe(render);
  const theme = storage.read("theme");
  if (theme) gradio.setDark(theme === "dark");
}

function render() {
  const settings = store.settings();
  for (const control of all("[data-setting]")) write(control, settings[control.dataset.setting]);
  for (const list of all("[data-tabs]")) showTab(list, settings[list.dataset.tabs]);
  renderSource(settings);
}

function read(control) {
  const name = control.dataset.setting;
  if (control.type === "number") return control.value === "" ? null : Number(control.value);
  if (control.type !== "checkbox") return control.value;
  return control.name ? all(`[data-setting=${name}]:checked`).map((each) => each.value) : control.checked;
}

function write(control, value) {
  if ("whenDone" in control.dataset && control.dataset.written === value) return; // the visitor may be typing in it
  if ("whenDone" in control.dataset) control.dataset.written = value;
  if (control.type === "radio") control.checked = control.value === value;
  else if (control.type === "checkbox") control.checked = Array.isArray(value) ? value.includes(control.value) : value;
  else if (read(control) !== value) control.value = value ?? ""; // or the caret would jump
}

function showTab(list, value) {
  for (const tab of list.children) {
    const isOpen = tab.value === value;
    tab.setAttribute("aria-selected", isOpen);
    tab.tabIndex = isOpen ? 0 : -1;
    byId(tab.getAttribute("aria-controls")).hidden = !isOpen;
  }
}

function renderSource({ source, file }) {
  const titles = [...drafts.all.values()].map(titleOf);
  const numbered = (title, place) => (titles.indexOf(title) < place ? `${title} (${titles.slice(0, place + 1).filter((each) => each === title).length})` : title);
  const options = [...drafts.all.keys()].map((key, place) => [key, numbered(titles[place], place)]);
  const group = byId("drafts");
  if (group.dataset.listed !== JSON.stringify(options)) { // replacing them would close an open list
    group.replaceChildren(...options.map(([value, title]) => Object.assign(make("option", "", title), { value })));
    group.dataset.listed = JSON.stringify(options);
  }
  group.hidden = !options.length;
  byId("source").value = source;
  byId("set-text").hidden = Boolean(file);
  byId("remove-draft").hidden = !drafts.all.has(source);
  const inUse = file ? `In use: ${file.name}, ${file.size.toLocaleString("en")} bytes.` : "";
  Object.assign(byId("file-in-use"), { hidden: !file, textContent: inUse });
}

const titleOf = ({ text, file }) => (file ? `Your file: ${file.name}` : `Your text: ${text.trim().slice(0, 30) || "(empty)"}`);

on("input", "[data-setting]:not([data-when-done])", (control) => {
  const typing = ["text", "textarea", "number"].includes(control.type);
  store.change({ [control.dataset.setting]: read(control) }, { typing });
});

on("change", "[data-when-done]", (control) => store.change({ [control.dataset.setting]: read(control) }));

on("change", "#source", ({ value }) => store.choose(value));

on("click", "#to-examples", () => {
  byId("source").scrollIntoView();
  byId("set-text").focus({ preventScroll: true });
});

on("change", "[data-column]", () => {
  const picked = all("[data-column]").filter((picker) => picker.value);
  store.change({ columns: Object.fromEntries(picked.map((picker) => [picker.dataset.column, picker.value])) });
});

on("click", "[data-set]", (button) => {
  const changes = JSON.parse(button.dataset.set);
  store.change(changes);
  if ("architecture" in changes) byId("run-detector").focus();
  if ("view" in changes) byId("views").scrollIntoView();
});

on("click", "[role=tab]", (tab) => store.change({ [tab.parentNode.dataset.tabs]: tab.value }));

on("keydown", "[role=tab]", (tab, { key }) => {
  const neighbour = { ArrowLeft: tab.previousElementSibling, ArrowRight: tab.nextElementSibling }[key];
  neighbour?.focus();
  neighbour?.click();
});

on("click", "#remove-draft", () => {
  drafts.remove(store.settings().source); // Undo brings it back
  store.choose("secret");
});

on("click", "#theme", () => {
  gradio.setDark(!gradio.isDark());
  storage.write("theme", gradio.isDark() ? "dark" : "light");
});

on("click", "[data-copy]", async (button) => {
  const holder = button.previousSibling;
  if (holder.select) holder.select();
  else getSelection().selectAllChildren(holder);
  try {
    await navigator.clipboard.writeText(holder.value ?? holder.textContent);
    button.textContent = "Copied";
  } catch {
    button.textContent = "Selected"; // a frame, or plain HTTP, may have no clipboard
  }
});

on("input", "[data-filter]", (box) => {
  const plain = (text) => text.toLowerCase().replace(/[^a-z0-9]/g, "");
  const figure = box.closest("figure");
  const lines = all("tbody tr", figure);
  for (const line of lines) line.hidden = !plain(line.firstChild.textContent).includes(plain(box.value));
  figure.querySelector("[data-no-match]").hidden = lines.some((line) => !line.hidden);
});
