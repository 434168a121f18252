// The browser's storage, for JSON. A stored format: add keys and fields freely, and never change or remove one.

import { notice } from "./dom.js";

const PREFIX = "packing-lab/1/";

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
    else window[area].setItem(PREFIX + key, JSON.stringify(value));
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

export function clear() {
  for (const area of ["localStorage", "sessionStorage"]) {
    for (const key of keys("", area)) write(key, null, area);
  }
}
