// The browser's storage, for JSON. A stored format: add keys and fields freely, and never change or remove one.

import { notice } from "./dom.js";

const PREFIX = "packing-lab/1/";
const LAST_FORGOTTEN = read("forgotten"); // when this page was loaded

// A tab that was closed or asleep when the work was forgotten still has its own copy.
if (read("forgotten", "sessionStorage") !== LAST_FORGOTTEN) clear("sessionStorage");
if (LAST_FORGOTTEN) write("forgotten", LAST_FORGOTTEN, "sessionStorage");

/** Whether this page's work has been forgotten, in any tab. It then stores nothing more. */
export function isForgotten() {
  return read("forgotten") !== LAST_FORGOTTEN;
}

/** Removes everything, and then stores `kept`. */
export function forget(kept) {
  const put = (key, value) => localStorage.setItem(PREFIX + key, JSON.stringify(value));
  clear("sessionStorage");
  clear("localStorage", ["forgotten", "draft/"]);
  try {
    for (const [key, value] of Object.entries(kept)) put(key, value);
    put("forgotten", Date.now()); // before the drafts go, or another tab would list its own again
    clear("localStorage", ["forgotten", ...Object.keys(kept)]);
  } catch {
    clear("localStorage"); // it is switched off, or was full
  }
}

/** `area` is "localStorage", or "sessionStorage" for what belongs to one tab. A frame may be denied both. */
export function read(key, area = "localStorage") {
  try {
    return JSON.parse(window[area].getItem(PREFIX + key));
  } catch {
    return null;
  }
}

export function write(key, value, area = "localStorage") {
  try {
    if (value === null) window[area].removeItem(PREFIX + key);
    else if (!isForgotten()) window[area].setItem(PREFIX + key, JSON.stringify(value));
  } catch {
    notice("This browser's storage is full or switched off, so your latest work will not survive a reload.");
  }
}

export function keys(beginning, area = "localStorage") {
  try {
    const ours = Object.keys(window[area]).filter((key) => key.startsWith(PREFIX + beginning));
    return ours.map((key) => key.slice(PREFIX.length)).sort();
  } catch {
    return [];
  }
}

function clear(area, except = []) {
  for (const key of keys("", area)) if (!except.some((beginning) => key.startsWith(beginning))) write(key, null, area);
}
