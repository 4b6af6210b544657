// The chosen function: its callers, callees, source and assembly.
import { element } from "./elements.js";
import { figureColumns, ranked, withNames } from "./figures.js";
import { chosen } from "./state.js";
import { SortedTable, cellOf, storedColumns } from "./table.js";
import { amount, named, percent } from "./units.js";

/** With the figures of the selection.
 * @param {import("./data.js").Listing} table @param {import("./tally.js").Tally} tally @returns {import("./data.js").Listing} */
function narrowed(table, { series: sums, whole }) {
  const { series, columns } = table;
  if (!sums || !series) return table;
  const most = series.reduce((most, [first]) => Math.max(most, sums[first] ?? 0), 0);
  /** @param {number} weight @param {string} heading @returns {import("./data.js").Cell} */
  const figure = (weight, heading) => (heading === "runs" ? [amount(weight, ""), weight] : [percent(weight / whole), weight / whole, weight / most]);
  const cell = (/** @type {number} */ weight, /** @type {number} */ index) => (weight ? figure(weight, columns[index][0]) : null);
  return { ...table, rows: table.rows.map((cells, row) => cells.map((old, index) => (columns[index][1] === "number" ? cell(sums[series[row][index]], index) : old))) };
}

/** @param {import("./data.js").Listing} table @param {import("./names.js").Names} names */
function listing(table, names) {
  const columns = storedColumns(table, names).map((column, index) => ({ ...column, text: (/** @type {number} */ row) => (table.rows[row][index] === null ? "" : column.text(row)) }));
  const rows = table.rows.map((cells, row) => {
    const isGap = cells.every((cell) => cell === null);
    return element("tr", {}, isGap ? element("td", { class: "gap", colspan: columns.length }, "⋯") : columns.map((column) => cellOf(column, row)));
  });
  const head = element("tr", {}, columns.map(({ heading, kind }) => element("th", { class: kind, scope: "col" }, heading)));
  const frame = element("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": table.title }, element("table", {}, [element("thead", {}, head), element("tbody", {}, rows)]));
  if (table.hasRest) rows.at(-1)?.classList.add("rest");
  const costs = table.rows.slice(0, table.hasRest ? -1 : undefined).map((_, row) => columns[0].value?.(row) ?? 0);
  const costliest = rows[costs.indexOf(Math.max(...costs))];
  costliest?.classList.add("costliest");
  return element("div", { class: "listing" }, [element("h4", {}, table.title), element("p", { class: "method" }, table.method), rows.length > 0 && frame]);
}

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
    this.code.replaceChildren(...(listings[id] ?? []).map((table) => listing(narrowed(table, tally), this.names)));
    for (const row of this.code.querySelectorAll(".costliest")) {
      const frame = /** @type {HTMLElement} */ (row.closest(".scroll"));
      frame.scrollTop = row.getBoundingClientRect().top - frame.getBoundingClientRect().top - frame.clientHeight / 2;
    }
  }
}
