// A row for each thread, in which the reader picks threads and a range of time.
import { button, element, inPlace, shape } from "./elements.js";
import { choose, chosen } from "./state.js";
import { exactTime, named, parseTime, percent, ticks } from "./units.js";

const FIRST_THREADS = 12;
const MORE_THREADS = 100;

/** The outline of bars that stand on a floor at 1, or hang from a ceiling at 0. @param {ArrayLike<number>} values @param {number} most */
function bars(values, most, base = 1) {
  let path = `M0 ${base}`;
  for (let step = 0; step < values.length; step++) path += `V${Math.abs(base - Math.min(1, values[step] / most)).toFixed(2)}H${step + 1}`;
  return `${path}V${base}z`;
}

export class Timeline {
  /** @param {import("./data.js").Explorer} explorer @param {import("./tally.js").Stacks} ran */
  constructor({ grid, threads }, ran) {
    this.grid = grid;
    this.threads = threads;
    this.ran = ran;
    this.use = this.byThread(ran, undefined);
    this.sums = this.use.map((steps) => steps.reduce((sum, weight) => sum + weight, 0));
    this.most = this.fullest(this.use, ran.measure.unit);
    this.shown = FIRST_THREADS;
    /** @type {Map<number, {box: HTMLInputElement, share: Element}>} */
    this.drawn = new Map();
    /** @type {[HTMLInputElement, number[]][]} */
    this.groups = [];
    /** @type {[import("./tally.js").Stacks, number] | undefined} */
    this.marked = undefined;
    this.rows = element("div", { class: "tracks" });
    this.axis = element("div", { class: "axis", "aria-hidden": "true" });
    this.range = element("div", { class: "range" });
    this.pointed = element("output", { class: "method pointed" });
    this.sliders = ["from", "until"].map((name) => element("input", { type: "range", min: 0, max: grid.steps, "aria-label": name }));
    this.more = button("Show more threads", () => this.draw(this.shown + MORE_THREADS));
    this.fewer = button("Show fewer", () => inPlace(this.pointed, () => this.draw(FIRST_THREADS)));
    const surface = element("div", { class: "surface" }, [this.axis, this.range]);
    const waits = threads.some(({ blocked }) => blocked.length > 0) ? [["blocked", "blocked"], ["preempted", "waiting for a CPU"]] : [];
    const keys = [["ran", ran.measure.title], ["marked", "in the chosen function"], ...waits].map(([name, words]) => element("span", { class: `key ${name}` }, words));
    this.element = element("div", { class: "timeline" }, [
      element("div", { class: "plot" }, [this.rows, ran.measure.isTimed && surface]),
      ran.measure.isTimed && element("div", { class: "controls" }, [...this.sliders.map((slider) => element("label", {}, [slider.ariaLabel, slider])), ...keys]),
      element("div", { class: "controls" }, [this.more, this.fewer, this.pointed]),
    ]);
    this.sliders.forEach((slider, end) => {
      const ends = () => {
        const [from, until] = this.sliders.map((slider) => slider.valueAsNumber);
        return end === 0 ? [Math.min(from, until - 1), until] : [from, Math.max(until, from + 1)];
      };
      slider.addEventListener("input", () => this.shade(ends()));
      slider.addEventListener("change", () => this.chooseRange(ends()));
    });
    this.listen(surface);
    new ResizeObserver(() => this.label()).observe(this.axis);
    this.draw(FIRST_THREADS);
  }

  /** The weights of each thread's steps, in all nodes or in those that are marked.
   * @param {import("./tally.js").Stacks} stacks @param {Uint8Array | undefined} marks */
  byThread(stacks, marks) {
    const { threads, steps, weights } = stacks.measure.cells;
    const all = this.threads.map(() => new Float64Array(this.grid.steps));
    for (let cell = 0; cell < weights.length; cell++) {
      if (!marks || marks[stacks.cellNodes[cell]]) all[threads[cell]][steps[cell]] += weights[cell];
    }
    return all;
  }

  /** The weight that fills a row, which for a time is the whole step. @param {Float64Array[]} rows @param {string} unit */
  fullest(rows, unit) {
    return unit === "nanoseconds" ? this.grid.stepNs : rows.reduce((most, steps) => Math.max(most, ...steps), 1);
  }

  /** @param {number} step */
  timeOf(step) {
    return (this.grid.first + step) * this.grid.stepNs;
  }

  /** What the fragment selects. Times that are not on the grid are moved outwards. @returns {import("./tally.js").Selection} */
  selection() {
    const { first, steps, stepNs } = this.grid;
    const [low, high] = [chosen("from"), chosen("until")].map((text) => parseTime(text) / stepNs - first);
    const from = Math.max(0, Math.min(steps - 1, Math.floor(low) || 0));
    const until = Number.isNaN(high) ? steps : Math.max(from + 1, Math.min(steps, Math.ceil(high)));
    const tids = new Set(chosen("threads").split(","));
    return { from, until, threads: new Set(this.threads.flatMap(({ tid }, index) => (tids.has(String(tid)) ? [index] : []))) };
  }

  /** @param {number[]} ends */
  chooseRange([from, until]) {
    choose({ from: from > 0 ? exactTime(this.timeOf(from)) : "", until: until < this.grid.steps ? exactTime(this.timeOf(until)) : "" });
    this.shade([from, until]);
  }

  /** @param {number[]} ends */
  shade(ends) {
    const [left, right] = ends.map((step) => (100 * step) / this.grid.steps);
    this.range.style.cssText = `left:${left}%;width:${right - left}%`;
    this.range.hidden = right - left === 100;
    this.sliders.forEach((slider, end) => Object.assign(slider, { value: ends[end], ariaValueText: exactTime(this.timeOf(ends[end])) }));
  }

  /** @param {HTMLElement} surface */
  listen(surface) {
    /** @type {{step: number, x: number} | undefined} */
    let start;
    const stepAt = (/** @type {PointerEvent} */ { clientX }) => {
      const { left, width } = surface.getBoundingClientRect();
      return Math.max(0, Math.min(this.grid.steps - 1, Math.floor(((clientX - left) / width) * this.grid.steps)));
    };
    const between = (/** @type {number} */ one, /** @type {number} */ other) => [Math.min(one, other), Math.max(one, other) + 1];
    surface.addEventListener("pointerdown", (event) => {
      start = { step: stepAt(event), x: event.clientX };
      surface.setPointerCapture(event.pointerId);
    });
    surface.addEventListener("pointermove", (event) => {
      const step = stepAt(event);
      if (start) this.shade(between(start.step, step));
      const under = [...this.drawn].find(([, { share }]) => event.clientY < (share.parentElement?.getBoundingClientRect().bottom ?? 0));
      this.pointed.textContent = under ? this.describe(under[0], step) : "";
    });
    surface.addEventListener("pointerup", (event) => {
      if (start) this.chooseRange(Math.abs(event.clientX - start.x) < 3 ? [0, this.grid.steps] : between(start.step, stepAt(event)));
      start = undefined;
    });
    surface.addEventListener("pointercancel", () => {
      start = undefined;
      this.show(this.marked);
    });
  }

  /** @param {number} thread @param {number} step */
  describe(thread, step) {
    const { name, blocked, preempted } = this.threads[thread];
    const waits = blocked.length > 0 ? `, ${blocked[step]}% blocked, ${preempted[step]}% waiting for a CPU` : "";
    return `${name}, ${exactTime(this.timeOf(step))} to ${exactTime(this.timeOf(step + 1))}: ${named(this.use[thread][step], this.ran.measure.unit)}${waits}`;
  }

  label() {
    const [start, end] = [this.timeOf(0), this.timeOf(this.grid.steps)];
    const marks = ticks([start, end - (end - start) / Math.max(4, this.axis.clientWidth / 50)], "nanoseconds", Math.max(2, this.axis.clientWidth / 80));
    this.axis.replaceChildren(...marks.map(([ns, text]) => element("span", { style: `left:${(100 * (ns - start)) / (end - start)}%` }, text)));
  }

  /** @param {number[]} members @param {string} words @param {string} id */
  picker(members, words, id) {
    const box = element("input", { type: "checkbox" });
    box.addEventListener("change", () => {
      const { threads } = this.selection();
      for (const member of members) threads[box.checked ? "add" : "delete"](member);
      choose({ threads: [...threads].map((index) => this.threads[index].tid).join(",") });
    });
    this.groups.push([box, members]);
    const share = percent(members.reduce((sum, member) => sum + this.sums[member], 0) / this.sums.reduce((sum, weight) => sum + weight));
    return { box, label: element("label", { title: `${words} ${id}` }, [box, element("span", {}, words), element("small", { class: "id" }, id), element("small", {}, share)]) };
  }

  /** Draws the busiest threads, and those that are picked, by process. @param {number} count */
  draw(count) {
    const picked = this.selection().threads;
    const busiest = [...this.threads.keys()].sort((a, b) => this.sums[b] - this.sums[a]).filter((thread, rank) => rank < count || picked.has(thread));
    const processes = Map.groupBy(busiest.sort((a, b) => a - b), (thread) => this.threads[thread].pid);
    const families = Map.groupBy(this.threads.keys(), (thread) => this.threads[thread].pid);
    [this.shown, this.drawn, this.groups] = [count, new Map(), []];
    const rows = [];
    for (const [pid, members] of processes) {
      const family = families.get(pid) ?? [];
      if (families.size > 1 && family.length > 1) rows.push(element("div", { class: "track process" }, this.picker(family, this.threads[members[0]].process, `pid ${pid}`).label));
      for (const thread of members) {
        const { name, tid, blocked, preempted } = this.threads[thread];
        const { box, label } = this.picker([thread], name, String(tid));
        const share = shape("path", { class: "marked" });
        const paths = [["blocked", bars(blocked.map((part, step) => part + preempted[step]), 100, 0)], ["preempted", bars(preempted, 100, 0)], ["ran", bars(this.use[thread], this.most)]];
        const strip = shape("svg", { viewBox: `0 0 ${this.grid.steps} 1`, preserveAspectRatio: "none" }, [...paths.map(([name, d]) => shape("path", { class: name, d })), share]);
        rows.push(element("div", { class: "track" }, [label, strip]));
        this.drawn.set(thread, { box, share });
      }
    }
    this.rows.replaceChildren(...rows);
    this.more.hidden = busiest.length === this.threads.length;
    this.more.textContent = `Show more of ${this.threads.length.toLocaleString("en")} threads`;
    this.fewer.hidden = count === FIRST_THREADS;
    this.show(this.marked);
  }

  /** Shows the selection, and when a function had its weight. @param {Timeline["marked"]} choice */
  show(choice) {
    const { from, until, threads } = this.selection();
    this.marked = choice;
    if ([...threads].some((thread) => !this.drawn.has(thread))) return void this.draw(this.shown);
    const marked = choice?.[0].measure.isTimed && this.byThread(choice[0], choice[0].under(new Set([choice[1]])));
    const most = marked && choice[0].measure.unit !== this.ran.measure.unit ? this.fullest(marked, choice[0].measure.unit) : this.most;
    for (const [thread, { box, share }] of this.drawn) {
      share.setAttribute("d", marked ? bars(marked[thread], most) : "");
      box.closest(".track")?.classList.toggle("left-out", threads.size > 0 && !threads.has(thread));
    }
    for (const [box, members] of this.groups) box.checked = members.every((member) => threads.has(member));
    this.shade([from, until]);
  }
}
