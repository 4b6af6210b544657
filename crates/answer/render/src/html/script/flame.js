// The flame graph. Each box that is wide enough to see is a button, so that keys and screen readers reach it.
import { button, element, inPlace } from "./elements.js";
import { choose, chosen } from "./state.js";
import { amount, named, percent } from "./units.js";

const ROW_HEIGHT = 20;
const NARROWEST = 2;
const MOST_BOXES = 3000;
/** It has no scroll bar of its own, which would trap the wheel. It grows by so many levels on request. */
const LEVELS = 24;
/** How many callers of the box that is zoomed into are drawn. */
const CALLERS = 3;

export class Flame {
  /** @param {import("./names.js").Names} names @param {import("./data.js").Explorer["noise"]} noise */
  constructor(names, noise) {
    this.names = names;
    this.noise = noise;
    /** @type {import("./tally.js").Tally} */
    this.tally = /** @type {never} */ (undefined);
    /** By node, level by level. @type {Map<number, HTMLButtonElement>} */
    this.boxes = new Map();
    this.current = 0;
    this.levels = LEVELS;
    this.area = element("div", { class: "boxes", role: "group", "aria-label": "Flame graph" });
    this.pointed = element("p", { class: "pointed" });
    this.out = button("Zoom out", () => choose({ zoom: "" }));
    this.deeper = button("Show deeper calls", () => this.grow(this.levels * 2));
    this.fewer = button("Show fewer", () => inPlace(this.out, () => this.grow(LEVELS)));
    const help = element("span", { class: "method" }, "A click or Space chooses a function, and a double click or Enter zooms. Arrows move, and Escape zooms out.");
    this.element = element("div", { class: "flame" }, [this.pointed, this.area, element("div", { class: "controls" }, [this.out, this.deeper, this.fewer, help])]);
    const nodeOf = (/** @type {Event} */ { target }) => (target instanceof HTMLButtonElement ? Number(target.value) : this.current);
    this.area.addEventListener("click", (event) => event.target !== this.area && this.pick(nodeOf(event), event.detail > 1));
    this.area.addEventListener("mouseover", (event) => (this.pointed.textContent = this.describe(nodeOf(event))));
    this.area.addEventListener("keydown", (event) => this.press(event));
    let width = 0;
    new ResizeObserver(() => {
      if (width && this.area.clientWidth && width !== this.area.clientWidth) requestAnimationFrame(() => this.show(this.tally));
      width = this.area.clientWidth || width;
    }).observe(this.area);
  }

  /** @param {number} node */
  describe(node) {
    const { total, before, measure, stacks } = this.tally;
    const [id, now] = [stacks.functions[node], named(total[node], measure.unit)];
    const figures = before ? `from ${amount(before.total[node], measure.unit)} to ${now}` : `${percent(total[node] / total[0])}, ${now}`;
    return `${figures}: ${node === 0 ? "all" : this.names.name(id) + (this.names.module(id) && ` (${this.names.module(id)})`)}`;
  }

  /** A box has its module's hue, or in a comparison that of its change. @param {number} node */
  colour(node) {
    const { total, before, stacks } = this.tally;
    if (node === 0) return "";
    if (!before || !this.noise) {
      const hash = (/** @type {string} */ text) => [...text].reduce((sum, letter) => (sum * 31 + letter.charCodeAt(0)) % 997, 0);
      const id = stacks.functions[node];
      return `--hue:${(hash(this.names.module(id)) % 5) * 11 + (hash(this.names.name(id)) % 9)}`;
    }
    const [now, then] = [total[node], before.total[node]];
    const noise = 3 * Math.sqrt(this.noise.sampleWeight * (now + then)) + this.noise.drift * Math.min(now, then);
    const strength = Math.abs(now - then) > noise ? 0.3 + (0.7 * Math.abs(now - then)) / Math.max(now, then) : 0;
    return `--hue:${now > then ? 4 : 212};--strength:${strength.toFixed(2)}`;
  }

  zoomed() {
    const node = Number(chosen("zoom"));
    return this.tally.width(node) > 0 ? node : 0;
  }

  /** @param {import("./tally.js").Tally} tally */
  show(tally) {
    this.tally = tally;
    const [{ stacks }, zoomed, hadFocus] = [tally, this.zoomed(), this.area.contains(document.activeElement)];
    const [matches, picked, whole] = [this.names.matches(), this.names.chosen(), tally.width(zoomed)];
    const callers = stacks.callers(zoomed).slice(-CALLERS);
    const queue = [...callers, zoomed].map((node, level) => ({ node, level, left: 0, width: 1 }));
    const pixels = this.area.clientWidth;
    let isCut = false;
    // Level by level, so that it is the deepest that are left out if there are too many.
    for (let at = callers.length; at < queue.length; at++) {
      let { left } = queue[at];
      for (const node of stacks.children(queue[at].node)) {
        const [level, width] = [queue[at].level + 1, tally.width(node) / whole];
        if (width * pixels >= NARROWEST) {
          if (level < this.levels && queue.length < (MOST_BOXES * this.levels) / LEVELS) queue.push({ node, level, left, width });
          else isCut = true;
        }
        left += width;
      }
    }
    const box = (/** @type {typeof queue[0]} */ { node, level, left, width }) => {
      const id = node === 0 ? -1 : stacks.functions[node];
      const kinds = [(level < callers.length || node === 0) && "above", matches.has(id) && "match", id === picked && "chosen"];
      const style = `left:${100 * left}%;width:${100 * width}%;top:${level * ROW_HEIGHT}px;${this.colour(node)}`;
      const text = width > 0.015 && (node === 0 ? "all" : this.names.name(id));
      return element("button", { type: "button", tabindex: -1, value: node, class: kinds.filter(Boolean).join(" "), style, "aria-label": this.describe(node) }, text);
    };
    this.boxes = new Map(queue.map((place) => [place.node, box(place)]));
    this.area.replaceChildren(...this.boxes.values());
    this.area.style.height = `${(queue[queue.length - 1].level + 1) * ROW_HEIGHT}px`;
    [this.out.disabled, this.deeper.hidden, this.fewer.hidden] = [zoomed === 0, !isCut, this.levels === LEVELS];
    this.point(this.boxes.has(this.current) ? this.current : zoomed, hadFocus);
  }

  /** @param {number} levels */
  grow(levels) {
    this.levels = levels;
    this.show(this.tally);
  }

  /** @param {number} node @param {boolean} takesFocus */
  point(node, takesFocus) {
    this.boxes.get(this.current)?.setAttribute("tabindex", "-1");
    this.current = node;
    this.boxes.get(node)?.setAttribute("tabindex", "0");
    this.pointed.textContent = this.describe(node);
    if (takesFocus) this.boxes.get(node)?.focus();
  }

  /** @param {number} node @param {boolean} zooms */
  pick(node, zooms) {
    this.point(node, true);
    const choice = node === 0 ? { function: "", module: "" } : this.names.choice(this.tally.stacks.functions[node]);
    choose(zooms ? { ...choice, zoom: node ? String(node) : "" } : choice);
  }

  /** Brings a function's widest box into view. @param {number} id */
  reveal(id) {
    const node = this.tally.widest(id);
    if (!this.boxes.has(node)) choose({ zoom: String(node) }, true);
    this.point(node, false);
    this.boxes.get(node)?.scrollIntoView({ block: "nearest" });
  }

  /** @param {KeyboardEvent} event */
  press(event) {
    const { parents, measure } = this.tally.stacks;
    const beside = (/** @type {number} */ side) => {
      const level = [...this.boxes.keys()].filter((node) => measure.depths[node] === measure.depths[this.current]);
      return level[level.indexOf(this.current) + side];
    };
    const below = () => {
      const [widest] = this.tally.stacks.children(this.current).sort((a, b) => this.tally.width(b) - this.tally.width(a));
      if (widest && !this.boxes.has(widest) && !this.deeper.hidden) this.grow(this.levels * 2);
      return widest;
    };
    const move = new Map([["ArrowUp", () => parents[this.current]], ["ArrowDown", below], ["ArrowLeft", () => beside(-1)], ["ArrowRight", () => beside(1)]]).get(event.key);
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Escape") choose({ zoom: "" });
    else if (event.key === "Enter") this.pick(this.current, true);
    else if (!move) return;
    event.preventDefault();
    const node = move?.();
    if (node !== undefined && this.boxes.has(node)) this.point(node, true);
  }
}
