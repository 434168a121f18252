// Small helpers. A visitor's text only ever enters the page through textContent.

export function make(name, className = "", text = "") {
  return Object.assign(document.createElement(name), { className, textContent: text });
}

export function button(text, onclick) {
  return Object.assign(make("button", "small", text), { onclick });
}

export const byId = (id) => document.getElementById(id);
export const all = (selector, root = document) => [...root.querySelectorAll(selector)];

/** Handle an event on anything that matches the selector, now or later. */
export function on(type, selector, handler) {
  document.addEventListener(type, (event) => {
    const target = event.target.closest?.(selector);
    if (target) handler(target, event);
  });
}

/**
 * Say something at the top of the page, until the visitor dismisses it.
 * @param {string} text
 * @param {{title: string, set?: object, onclick?: () => void}} [offer] a button, which changes settings or acts
 */
export function notice(text, offer) {
  if (all("#notices span").some((shown) => shown.textContent === text)) return;
  const note = make("p", "note");
  note.append(make("span", "", text));
  if (offer) note.appendChild(button(offer.title, () => (note.remove(), offer.onclick?.()))).dataset.set = JSON.stringify(offer.set ?? {});
  note.append(button("Dismiss", () => note.remove()));
  byId("notices").append(note);
}

export function download(name, content) {
  Object.assign(make("a"), { download: name, href: URL.createObjectURL(new Blob([content])) }).click();
}

export const isSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);
export const pick = (object, names) => Object.fromEntries(names.map((name) => [name, object[name]]));
export const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
