// What the reader has chosen. It lives in the URL's fragment, so Back works and a view can be sent.

/** @typedef {"from" | "until" | "threads" | "measure" | "view" | "function" | "module" | "search" | "zoom" | "at"} Field */
/** @typedef {Partial<Record<Field, string | undefined>>} Changes */

/** @type {(() => void)[]} */
const listeners = [];
const tell = () => listeners.forEach((listener) => listener());
addEventListener("popstate", tell);

/** @param {Field} field */
export const chosen = (field) => new URLSearchParams(location.hash.slice(1)).get(field) ?? "";

/** The fragment with some fields changed. @param {Changes} changes */
export function fragment(changes) {
  const fields = new URLSearchParams(location.hash.slice(1));
  for (const [field, value] of Object.entries(changes)) {
    if (value) fields.set(field, value);
    else fields.delete(field);
  }
  return `#${fields}`;
}

/** @param {Changes} changes @param {boolean} amends Back skips it, as it should each letter of a search. */
export function choose(changes, amends = false) {
  const url = fragment(changes);
  if (url !== (location.hash || "#")) history[amends ? "replaceState" : "pushState"](null, "", url);
  tell();
}

/** Calls `listener` now, and whenever one of `fields` changes. @param {Field[]} fields @param {() => void} listener */
export function follow(fields, listener) {
  let last = "";
  const check = () => {
    const now = JSON.stringify(fields.map(chosen));
    if (now === last) return;
    last = now;
    listener();
  };
  listeners.push(check);
  check();
}
