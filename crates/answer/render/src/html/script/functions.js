// The table of all functions in the selection.
import { figureColumns, ranked, withNames } from "./figures.js";
import { chosen } from "./state.js";
import { SortedTable } from "./table.js";
import { amount } from "./units.js";

export class Functions {
  /** @param {import("./names.js").Names} names */
  constructor(names) {
    this.names = names;
    /** @type {SortedTable<import("./figures.js").Figures>} */
    this.table = new SortedTable("Functions", 15, false);
    this.element = this.table.element;
    this.element.classList.add("functions");
  }

  /** A search leaves only its matches. @param {import("./tally.js").Tally} tally */
  show(tally) {
    const { selfOf, totalOf, callsOf, before, measure } = tally;
    const ids = chosen("search").trim() ? [...this.names.matches()] : this.names.ids;
    const rows = ids.filter((id) => totalOf[id] || before?.totalOf[id]).map((id) => ({ id, self: selfOf[id], total: totalOf[id], before: before?.selfOf[id] }));
    const columns = figureColumns(tally, measure.hasStacks ? ["self", "total"] : ["self"]);
    if (callsOf) columns.push({ heading: "calls", kind: "number", value: ({ id }) => callsOf[id] || undefined, text: ({ id }) => (callsOf[id] ? amount(callsOf[id], "") : "-") });
    this.table.fill(withNames(this.names, "function", columns), ranked(rows, "self"));
  }

  /** A search has left only matches, so they are in view. */
  reveal() {}
}
