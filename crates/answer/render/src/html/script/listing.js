// A function's source or assembly. A new selection replaces only the figures, as to lay out all rows anew is slow.
import { element } from "./elements.js";
import { cellOf, storedColumns } from "./table.js";
import { amount, percent } from "./units.js";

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

export class Listing {
  /** @param {import("./data.js").Listing} table @param {import("./names.js").Names} names */
  constructor(table, names) {
    this.table = table;
    this.names = names;
    /** The figures that are drawn. @type {import("./data.js").Cell[][] | undefined} */
    this.drawn = undefined;
    this.gaps = table.rows.map((cells) => cells.every((cell) => cell === null));
    this.rows = this.gaps.map((isGap) => element("tr", {}, isGap && element("td", { class: "gap", colspan: table.columns.length }, "⋯")));
    if (table.hasRest) this.rows.at(-1)?.classList.add("rest");
    const head = element("tr", {}, table.columns.map(([heading, kind]) => element("th", { class: kind, scope: "col" }, heading)));
    this.frame = element("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": table.title }, element("table", {}, [element("thead", {}, head), element("tbody", {}, this.rows)]));
    this.element = element("div", { class: "listing" }, [element("h4", {}, table.title), element("p", { class: "method" }, table.method), this.rows.length > 0 && this.frame]);
    /** @type {HTMLElement | undefined} */
    this.costliest = undefined;
  }

  /** @param {import("./tally.js").Tally} tally */
  show(tally) {
    const [table, before] = [narrowed(this.table, tally), this.drawn];
    const columns = storedColumns(table, this.names).map((column, index) => ({ ...column, text: (/** @type {number} */ row) => (table.rows[row][index] === null ? "" : column.text(row)) }));
    this.rows.forEach((line, row) => {
      if (this.gaps[row]) return;
      if (!before) return line.append(...columns.map((column) => cellOf(column, row)));
      columns.forEach((column, index) => table.rows[row][index] !== before[row][index] && line.children[index].replaceWith(cellOf(column, row)));
    });
    this.drawn = table.rows;
    const costs = table.rows.slice(0, table.hasRest ? -1 : undefined).map((_, row) => columns[0].value?.(row) ?? 0);
    this.costliest?.classList.remove("costliest");
    this.costliest = this.rows[costs.indexOf(Math.max(...costs))];
    this.costliest?.classList.add("costliest");
  }

  /** Scrolls to its costliest row. It must be on the page. */
  centre() {
    const { frame, costliest } = this;
    if (costliest) frame.scrollTop += costliest.getBoundingClientRect().top - frame.getBoundingClientRect().top - frame.clientHeight / 2;
  }
}
