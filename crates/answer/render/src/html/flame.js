// The flame graph. Each box that is wide enough to see is a button, so that keys and screen readers reach it.
"use strict";

/**
 * @typedef {object} Box
 * @property {number} name
 * @property {number} depth
 * @property {number} weight
 * @property {number} left
 * @property {Box | undefined} parent
 * @property {Box[]} children
 * @property {HTMLButtonElement} [button]
 */

for (const flame of document.querySelectorAll(".flame")) {
  const ROW = 20;
  const NARROWEST = 2;
  const MOST_BUTTONS = 6000;
  /** @param {string} selector */
  const part = (selector) => /** @type {HTMLElement} */ (flame.querySelector(selector));
  const [area, pointed, matched] = [".boxes", ".pointed", ".matched"].map(part);
  const search = /** @type {HTMLInputElement} */ (part("input"));
  /** @type {{names: string[], nodes: [number, number, number][], counts: string | null}} */
  const { names, nodes, counts } = JSON.parse(part("script").textContent ?? "");

  /** @type {Box[]} */
  const path = [];
  for (const [depth, name, weight] of nodes) {
    const parent = path[depth - 1];
    const before = parent?.children.at(-1);
    path[depth] = { name, depth, weight, parent, children: [], left: before ? before.left + before.weight : (parent?.left ?? 0) };
    parent?.children.push(path[depth]);
  }
  const root = path[0];
  let zoomed = root;
  let current = root;
  let matches = names.map(() => false);
  /** @type {Map<unknown, Box>} */
  let drawn = new Map();

  /** @param {number} weight */
  const amount = (weight) => {
    const time = weight < 1e9 ? `${(weight / 1e6).toFixed(1)} ms` : `${(weight / 1e9).toFixed(2)} s`;
    return `${((100 * weight) / root.weight).toFixed(1)}%, ${counts === null ? time : `${weight.toLocaleString("en")} ${counts}`}`;
  };

  /** @param {Box} box */
  const describe = (box) => `${amount(box.weight)}: ${names[box.name]}`;

  /** @param {Box} box @param {number} left @param {number} width */
  const add = (box, left, width) => {
    const button = Object.assign(document.createElement("button"), { type: "button", tabIndex: -1, ariaLabel: describe(box) });
    const hue = [...names[box.name]].reduce((hash, it) => (hash * 31 + it.charCodeAt(0)) % 997, 0) % 45;
    button.style.cssText = `left:${left * 100}%;width:${width * 100}%;top:${box.depth * ROW}px;--hue:${8 + hue}`;
    button.className = matches[box.name] ? "match" : box.depth < zoomed.depth || box === root ? "above" : "";
    button.textContent = width > 0.015 ? names[box.name] : "";
    box.button = button;
    drawn.set(button, box);
  };

  const draw = () => {
    const least = (zoomed.weight * NARROWEST) / area.clientWidth;
    for (const box of drawn.values()) box.button = undefined;
    drawn = new Map();
    for (let box = zoomed.parent; box; box = box.parent) add(box, 0, 1);
    // Level by level, so that it is the deepest that are left out if there are too many.
    const queue = [zoomed];
    let deepest = zoomed;
    for (const box of queue) {
      add(box, (box.left - zoomed.left) / zoomed.weight, box.weight / zoomed.weight);
      deepest = box;
      if (queue.length < MOST_BUTTONS) queue.push(...box.children.filter((child) => child.weight >= least));
    }
    area.replaceChildren(...[...drawn.values()].flatMap((box) => box.button ?? []));
    area.style.height = `${(deepest.depth + 1) * ROW}px`;
    point(current.button ? current : zoomed);
  };

  /** @param {Box} box */
  const point = (box) => {
    if (current.button) current.button.tabIndex = -1;
    current = box;
    if (box.button) box.button.tabIndex = 0;
    pointed.textContent = describe(box);
  };

  /** @param {Box} box */
  const zoom = (box) => {
    zoomed = box;
    draw();
    current.button?.focus();
  };

  /** The nearest box to one side, on the same level. @param {number} side */
  const beside = (side) => {
    const level = [...drawn.values()].filter((box) => box.depth === current.depth);
    return level[level.indexOf(current) + side];
  };

  area.addEventListener("click", ({ target }) => {
    const box = drawn.get(target);
    if (box) zoom((current = box));
  });
  area.addEventListener("mouseover", ({ target }) => (pointed.textContent = describe(drawn.get(target) ?? current)));
  area.addEventListener("keydown", (event) => {
    /** @type {Record<string, () => Box | undefined>} */
    const moves = {
      ArrowUp: () => current.parent,
      ArrowDown: () => current.children.filter((box) => box.button).sort((a, b) => b.weight - a.weight)[0],
      ArrowLeft: () => beside(-1),
      ArrowRight: () => beside(1),
    };
    if (event.key === "Escape") zoom(root);
    if (!Object.hasOwn(moves, event.key)) return;
    event.preventDefault();
    point(moves[event.key]() ?? current);
    current.button?.focus();
  });
  part(".controls button").addEventListener("click", () => zoom(root));
  search.addEventListener("input", () => {
    const wanted = search.value.trim().toLowerCase();
    matches = names.map((name) => wanted !== "" && name.toLowerCase().includes(wanted));
    // What is under a match has been counted with it.
    let weight = 0;
    for (let at = 1, under = Infinity; at < nodes.length; at++) {
      const [depth, name, own] = nodes[at];
      if (depth <= under) under = matches[name] ? depth : Infinity;
      if (depth === under) weight += own;
    }
    matched.textContent = wanted === "" ? "" : `matches hold ${amount(weight)}`;
    draw();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
    event.preventDefault();
    search.focus();
  });
  let width = area.clientWidth;
  addEventListener("resize", () => {
    if (width !== area.clientWidth) draw();
    width = area.clientWidth;
  });
  draw();
}
