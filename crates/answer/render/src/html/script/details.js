// The chosen function: its callers, callees, source and assembly.
import { element } from "./elements.js";
import { figureColumns, ranked, withNames } from "./figures.js";
import { Listing } from "./listing.js";
import { chosen } from "./state.js";
import { SortedTable } from "./table.js";
import { amount, named, percent } from "./units.js";

export class Details {
  /** @param {import("./names.js").Names} names */
  constructor(names) {
    this.names = names;
    this.heading = element("h3", { tabindex: -1 });
    this.figures = element("p");
    /** @type {SortedTable<import("./figures.js").Figures>[]} */
    this.tables = [new SortedTable("Callers", 6, false), new SortedTable("Callees", 6, false)];
    this.neighbours = element("div", { class: "panes neighbours" }, this.tables.map((table) => table.element));
    this.method = element("p", { class: "method" });
    this.code = element("div", { class: "panes" });
    /** @type {[id?: number, tally?: import("./tally.js").Tally]} */
    this.listed = [];
    /** @type {Listing[]} */
    this.listings = [];
    this.element = element("div", { class: "details" }, [this.heading, this.figures, this.neighbours, this.method, this.code]);
  }

  /** With no function chosen, it shows the costliest. @param {import("./tally.js").Tally} tally */
  show(tally) {
    const { selfOf, totalOf, whole, before, measure } = tally;
    const size = (/** @type {number} */ id) => Math.abs(selfOf[id] - (before?.selfOf[id] ?? 0));
    const costliest = this.names.ids.reduce((best, id) => (size(id) > size(best) ? id : best), this.names.ids[0]);
    const id = this.names.chosen() ?? (size(costliest) > 0 ? costliest : undefined);
    this.element.hidden = id === undefined;
    if (id === undefined) return;
    const figure = (/** @type {string} */ name, /** @type {number} */ now, /** @type {number | undefined} */ then) =>
      then === undefined ? `${name} ${percent(now / whole)}, ${named(now, measure.unit)}` : `${name} from ${amount(then, measure.unit)} to ${named(now, measure.unit)}`;
    this.heading.replaceChildren(element("code", {}, this.names.name(id)), " ", element("small", {}, this.names.module(id)));
    if (chosen("function") && this.names.chosen() === undefined) this.heading.prepend(`This page has no function ${chosen("function")}. Its costliest is `);
    this.figures.textContent = figure("self", selfOf[id], before?.selfOf[id]) + (measure.hasStacks ? `; ${figure("total", totalOf[id], before?.totalOf[id])}` : "");
    this.neighbours.hidden = !measure.hasStacks;
    Object.entries(tally.neighbours(id)).forEach(([heading, sums], index) => {
      const rows = [...sums].map(([id, [total, then]]) => ({ id, total, before: before && then }));
      this.tables[index].fill(withNames(this.names, heading, figureColumns(tally, ["total"])).slice(0, -1), ranked(rows, "total"));
    });
    if (this.listed[0] !== id || this.listed[1] !== tally) this.list(id, tally);
  }

  /** @param {number} id @param {import("./tally.js").Tally} tally */
  list(id, tally) {
    const { title, listings, listingMethod } = tally.measure;
    this.listed = [id, tally];
    const isLeftOut = listingMethod && this.names.module(id) && tally.totalOf[id] > 0;
    this.method.textContent = listings[id] ? listingMethod : isLeftOut ? `The page has the code only of the functions with most ${title}. One that is made with --function has this one's.` : "";
    if (this.listings[0]?.table !== listings[id]?.[0]) {
      this.listings = (listings[id] ?? []).map((table) => new Listing(table, this.names));
      this.code.replaceChildren(...this.listings.map((listing) => listing.element));
    }
    for (const listing of this.listings) listing.show(tally);
    for (const listing of this.listings) listing.centre();
  }
}
