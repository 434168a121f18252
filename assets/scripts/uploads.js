// Files that the visitor chooses. A small file of examples stays in the browser; all others go to the server.

import { button, byId, make, notice, on, pick } from "./dom.js";
import * as gradio from "./gradio.js";
import * as panels from "./panels.js";
import * as storage from "./storage.js";
import * as store from "./store.js";

export function start() {
  let place;
  store.subscribe(() => {
    renderList();
    const { view, part } = store.settings();
    if (place !== (place = `${view}/${part}`)) askIfTheFolderHasChanged();
  });
  addEventListener("focus", askIfTheFolderHasChanged);
}

/** If it has, the answer changes `model_version`, by which every result of that model is keyed. */
function askIfTheFolderHasChanged() {
  if (store.settings().model_version && !storage.isForgotten()) panels.run(panels.panels.get("model"));
}

function renderList() {
  const { model_files: files } = store.settings();
  const lines = files.map((file) => {
    const line = make("li", "", file.name);
    line.append(button("Remove", () => store.change({ model_files: files.filter((other) => other !== file) })));
    return line;
  });
  if (files.length) {
    lines.push(make("li", "hint", "These files are your model. A name above only tells the script where its weights are."));
    lines.at(-1).append(button("Remove all", () => store.change({ model_files: [] })));
  }
  byId("upload-list").replaceChildren(...lines);
}

async function held(file) {
  const { inBrowser, file: most } = store.config.limits;
  return file.size <= inBrowser ? keepInBrowser(file) : sendToServer(file, most);
}

/** A file of the same name, or the one that a link asks for, gets the present options. An earlier one stays listed. */
async function addExamples([file]) {
  const [upload, now] = [await held(file), store.settings()];
  const keepsTheOptions = now.file?.name === file.name || now.awaitsFile;
  store.replaceExamples({ ...(keepsTheOptions ? pick(now, store.config.groups.source) : { capacity: null }), file: upload });
}

/** A report that was made elsewhere, for the setting of that name. */
const addReport = async ([file], name) => store.change({ [name]: await held(file) });

/** A file takes the place of an earlier one of its name. The name of a model that could not be had stays, as a gated one's. */
async function addModelFiles(files) {
  const { model, model_files: earlier } = store.settings();
  const keepsTheName = earlier.length || panels.panels.get("model").shown?.failed;
  const added = [];
  for (const file of files) added.push(await sendToServer(file, store.config.limits.uploads));
  const kept = earlier.filter((old) => !added.some((upload) => upload.name === old.name));
  store.change({ model_files: [...kept, ...added], model: keepsTheName ? model : "" });
}

async function keepInBrowser(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const content = btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
  return { name: file.name, size: file.size, id: "", content };
}

async function sendToServer(file, most) {
  if (file.size > most) throw new Error(`${file.name} is over ${most / 2 ** 20} MB, the most that this server takes.`);
  panels.pause(`Uploading ${file.name}`);
  const id = await gradio.upload(file);
  storage.write(`upload/${id}`, id); // so that "Forget my work" can have it deleted
  return { name: file.name, size: file.size, id, content: "" };
}

on("change", "[data-upload]", async (picker) => {
  const files = [...picker.files];
  picker.value = ""; // so that choosing the same file again is a change
  if (!files.length) return;
  try {
    const name = picker.dataset.upload;
    await ({ file: addExamples, model_files: addModelFiles }[name] ?? addReport)(files, name);
  } catch (error) {
    const cause = error instanceof gradio.Unreachable ? "The server cannot be reached." : error.message;
    notice(`The upload failed, so what was in use still is. ${cause}`);
  }
  panels.resume();
});

on("click", "[data-upload-again]", ({ dataset }) => {
  const name = ["file", "report", "timings"].find((each) => store.settings()[each]?.id === dataset.uploadAgain);
  byId(`set-${name ?? "model_files"}`).click();
});
