// Makes elements. Strings only ever become text or attributes, never markup.

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * @template {Element} E
 * @param {E} made @param {Record<string, string | number | boolean | undefined>} attributes @param {Child[]} children
 */
function filled(made, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined && value !== false) made.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children) if (child) made.append(child);
  return made;
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag @param {Parameters<typeof filled>[1]} attributes @param {Child[] | Child} children
 */
export function element(tag, attributes = {}, children = []) {
  return filled(document.createElement(tag), attributes, [children].flat());
}

/** @param {keyof SVGElementTagNameMap} tag @param {Parameters<typeof filled>[1]} attributes @param {Child[] | Child} children */
export function shape(tag, attributes = {}, children = []) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, [children].flat());
}

/** @param {string} label @param {() => void} act */
export function button(label, act) {
  const made = element("button", { type: "button" }, label);
  made.addEventListener("click", act);
  return made;
}

/** Makes a change, and scrolls so that `anchor` stays where it is on the screen.
 * @param {Element} anchor @param {() => void} change */
export function inPlace(anchor, change) {
  const { top } = anchor.getBoundingClientRect();
  change();
  scrollBy(0, anchor.getBoundingClientRect().top - top);
}
