// Files that the visitor chooses. A small file of examples stays in the browser; all others go to the server.

import { button, byId, make, notice, on, pick } from "./dom.js";
import * as gradio from "./gradio.js";
import * as panels from "./panels.js";
import * as storage from "./storage.js";
import * as store from "./store.js";

export function start() {
  store.subscribe(renderList);
}

function renderList() {
  const { uploads } = store.settings();
  const lines = uploads.map((upload) => {
    const line = make("li", "", upload.name);
    line.append(button("Remove", () => store.change({ uploads: uploads.filter((other) => other !== upload) })));
    return line;
  });
  if (uploads.length > 1) {
    lines.push(make("li"));
    lines.at(-1).append(button("Remove all", () => store.change({ uploads: [] })));
  }
  byId("upload-list").replaceChildren(...lines);
}

async function held(file) {
  const { inBrowser, file: most } = store.config.limits;
  return file.size <= inBrowser ? keepInBrowser(file) : sendToServer(file, most);
}

/** A file of the same name is read with the same options, and the earlier one stays among the drafts. */
async function addExamples([file]) {
  const [upload, now] = [await held(file), store.settings()];
  if (now.file?.name === file.name) store.addDraft({ ...pick(now, store.config.groups.source), file: upload });
  else store.addDraft({ file: upload }, { capacity: null });
}

/** A report that was made elsewhere, for the setting of that name. */
const addReport = async ([file], name) => store.change({ [name]: await held(file) });

/** A file takes the place of an earlier one of its name. */
async function addCheckpointFiles(files) {
  const added = [];
  for (const file of files) added.push(await sendToServer(file, store.config.limits.uploads));
  const kept = store.settings().uploads.filter((old) => !added.some((upload) => upload.name === old.name));
  store.change({ uploads: [...kept, ...added], checked: "uploaded" });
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
    await ({ file: addExamples, uploads: addCheckpointFiles }[name] ?? addReport)(files, name);
  } catch (error) {
    const cause = error instanceof gradio.Unreachable ? "The server cannot be reached." : error.message;
    notice(`The upload failed, so what was in use still is. ${cause}`);
  }
  panels.resume();
});

on("click", "[data-upload-again]", ({ dataset }) => {
  const name = ["file", "report", "timings"].find((each) => store.settings()[each]?.id === dataset.uploadAgain);
  if (name) return byId(`set-${name}`).click();
  store.change({ view: "detector", checked: "uploaded" });
  byId("set-uploads").click();
});
