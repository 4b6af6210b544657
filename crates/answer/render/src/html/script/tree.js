// The call tree, from the top down or from the bottom up. A branch is worked out when it is opened.
import { button, element } from "./elements.js";
import { figureColumns, ranked, withNames } from "./figures.js";
import { choose } from "./state.js";
import { cellOf } from "./table.js";

/**
 * @typedef {import("./figures.js").Figures & {path: string, level: number, leaves: number[], nodes: number[]}} Branch
 * Top down, it is one node. Bottom up, it is the nodes that are so many calls above some leaves, each at the index of its leaf.
 */

const FIRST_BRANCHES = 25;
/** Deeper levels are indented no further. */
const DEEPEST_INDENT = 24;

export class Tree {
  /** @param {import("./names.js").Names} names @param {boolean} isTopDown */
  constructor(names, isTopDown) {
    this.names = names;
    this.isTopDown = isTopDown;
    /** @type {import("./tally.js").Tally} */
    this.tally = /** @type {never} */ (undefined);
    /** By the paths of the open branches, how many of their own are shown. @type {Map<string, number>} */
    this.open = new Map([["", FIRST_BRANCHES]]);
    /** By path, for the present tally. @type {Map<string, Branch[]>} */
    this.known = new Map();
    /** @type {[Branch, HTMLElement][]} */
    this.rows = [];
    this.current = "";
    this.table = element("table", { role: "treegrid", "aria-label": isTopDown ? "Top-down tree" : "Bottom-up tree" });
    const help = `${isTopDown ? "Under each function are those that it calls." : "Under each function are its callers, with their parts of its self cost."} Arrows move, open and close; Enter chooses.`;
    this.element = element("div", { class: "tree" }, [element("div", { class: "scroll" }, this.table), element("p", { class: "method" }, help)]);
    this.table.addEventListener("keydown", (event) => this.press(event));
  }

  /** @param {Branch | undefined} above */
  branches(above) {
    const [path, level] = above ? [above.path, above.level + 1] : ["", 0];
    const known = this.known.get(path);
    if (known) return known;
    const { stacks, own, total, before } = this.tally;
    /** @type {Map<number, Branch>} */
    const found = new Map();
    const add = (/** @type {number} */ leaf, /** @type {number} */ node) => {
      const now = this.isTopDown ? total[node] : own[leaf];
      const then = this.isTopDown ? before?.total[node] : before?.own[leaf];
      if (node === 0 || !(now || then)) return;
      const id = stacks.functions[node];
      const branch = found.get(id) ?? { id, total: 0, self: 0, before: 0, path: `${path}/${id}`, level, leaves: [], nodes: [] };
      if (branch.nodes.length === 0) found.set(id, branch);
      branch.total += now;
      branch.self = own[node];
      branch.before = (branch.before ?? 0) + (then ?? 0);
      branch.leaves.push(leaf);
      branch.nodes.push(node);
    };
    if (this.isTopDown) stacks.children(above?.nodes[0] ?? 0).forEach((node) => add(node, node));
    else if (above) above.nodes.forEach((node, index) => add(above.leaves[index], stacks.parents[node]));
    else own.forEach((weight, node) => (weight || before?.own[node]) && add(node, node));
    const all = /** @type {Branch[]} */ (ranked([...found.values()], "total"));
    this.known.set(path, all);
    return all;
  }

  /** @param {Branch} branch */
  hasBranches({ nodes }) {
    const { stacks } = this.tally;
    return nodes.some((node) => (this.isTopDown ? stacks.children(node).some((child) => this.tally.width(child) > 0) : stacks.parents[node] > 0));
  }

  /** @param {import("./tally.js").Tally} tally */
  show(tally) {
    const isNew = this.tally?.stacks !== tally.stacks;
    if (tally !== this.tally) [this.tally, this.known] = [tally, new Map()];
    // It opens along the path that has most of the cost.
    for (let [first] = this.branches(undefined); isNew && this.isTopDown && first?.total > tally.whole / 2 && first.level < DEEPEST_INDENT; [first] = this.branches(first)) {
      this.open.set(first.path, FIRST_BRANCHES);
    }
    const columns = withNames(this.names, "function", figureColumns(tally, this.isTopDown ? ["total", "self"] : ["total"]));
    const [matches, picked, hadFocus] = [this.names.matches(), this.names.chosen(), this.table.contains(document.activeElement)];
    const body = element("tbody");
    this.rows = [];
    /** @type {(Branch | HTMLElement)[]} */
    const pending = this.listed(undefined);
    for (let next = pending.pop(); next; next = pending.pop()) {
      if (next instanceof HTMLElement) {
        body.append(next);
        continue;
      }
      const [branch, isOpen, opens] = [next, this.open.has(next.path), this.hasBranches(next)];
      const toggle = element("span", { class: "toggle", "aria-hidden": "true" }, opens && (isOpen ? "▾" : "▸"));
      const name = element("td", { class: "text", style: `--level:${Math.min(branch.level, DEEPEST_INDENT)}`, title: this.names.name(branch.id) }, [toggle, this.names.name(branch.id)]);
      const attributes = { tabindex: -1, class: matches.has(branch.id) && "match", "aria-level": branch.level + 1, "aria-expanded": opens && String(isOpen), "aria-selected": String(branch.id === picked) };
      const row = element("tr", attributes, [name, ...columns.slice(1).map((column) => cellOf(column, branch))]);
      row.addEventListener("click", ({ target, detail }) => (target === toggle || detail > 1 ? this.toggle(branch) : this.pick(branch)));
      body.append(row);
      this.rows.push([branch, row]);
      if (isOpen) pending.push(...this.listed(branch));
    }
    this.table.replaceChildren(element("thead", {}, element("tr", {}, columns.map(({ heading, kind }) => element("th", { class: kind, scope: "col" }, heading)))), body);
    this.point(Math.max(0, this.index()), hadFocus);
  }

  /** The branches to show under one, last first. @param {Branch | undefined} above */
  listed(above) {
    const [all, path] = [this.branches(above), above?.path ?? ""];
    const count = this.open.get(path) ?? 0;
    const more = button(`Show more of ${all.length.toLocaleString("en")}`, () => {
      this.open.set(path, count * 4);
      this.current = all[count].path;
      this.show(this.tally);
    });
    const rest = all.length > count ? [element("tr", {}, element("td", { style: `--level:${Math.min(all[0].level, DEEPEST_INDENT)}` }, more))] : [];
    return [...all.slice(0, count), ...rest].reverse();
  }

  index() {
    return this.rows.findIndex(([{ path }]) => path === this.current);
  }

  /** @param {number} index @param {boolean} takesFocus */
  point(index, takesFocus) {
    if (!this.rows[index]) return;
    this.rows[this.index()]?.[1].setAttribute("tabindex", "-1");
    const [{ path }, row] = this.rows[index];
    [this.current, row.tabIndex] = [path, 0];
    if (takesFocus) row.focus();
  }

  /** @param {Branch} branch */
  toggle({ path }) {
    if (!this.open.delete(path)) this.open.set(path, FIRST_BRANCHES);
    this.current = path;
    this.show(this.tally);
  }

  /** @param {Branch} branch */
  pick({ id, path }) {
    this.current = path;
    choose(this.names.choice(id));
  }

  /** Opens the way to a function's costliest place. @param {number} id */
  reveal(id) {
    const [{ stacks }, widest] = [this.tally, this.tally.widest(id)];
    const way = this.isTopDown ? [...stacks.callers(widest).slice(1), widest].map((node) => stacks.functions[node]) : [id];
    /** @type {Branch | undefined} */
    let above;
    for (const next of way) {
      const [all, path] = [this.branches(above), above?.path ?? ""];
      const rank = all.findIndex((branch) => branch.id === next);
      this.open.set(path, Math.max(this.open.get(path) ?? FIRST_BRANCHES, rank + 1));
      above = all[rank];
    }
    this.current = above?.path ?? this.current;
    this.show(this.tally);
    this.rows[this.index()]?.[1].scrollIntoView({ block: "nearest" });
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const index = this.index();
    if (event.target !== this.rows[index]?.[1] || event.altKey || event.ctrlKey || event.metaKey) return;
    const [[branch], isOpen] = [this.rows[index], this.open.has(this.current)];
    const caller = () => this.rows.findLastIndex(([{ level }], at) => at < index && level < branch.level);
    const act = new Map([
      ["ArrowUp", () => this.point(index - 1, true)],
      ["ArrowDown", () => this.point(index + 1, true)],
      ["ArrowRight", () => (isOpen ? this.point(index + 1, true) : this.toggle(branch))],
      ["ArrowLeft", () => (isOpen ? this.toggle(branch) : this.point(caller(), true))],
      ["Enter", () => this.pick(branch)],
    ]).get(event.key);
    if (act) event.preventDefault();
    act?.();
  }
}
