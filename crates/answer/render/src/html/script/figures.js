// The columns that the trees and the tables of functions share.
import { amount, percent, signed } from "./units.js";

/** @typedef {{id: number, total: number, self?: number, before?: number}} Figures Of a function, or of one of its places in a tree. */

/** @param {import("./tally.js").Tally} tally @param {("self" | "total")[]} keys
 * @returns {import("./table.js").Column<Figures>[]} */
export function figureColumns({ whole, before, measure: { unit, title } }, keys) {
  /** @param {string} heading @param {(row: Figures) => number} value @param {(value: number, unit: string) => string} write */
  const column = (heading, value, write) => ({ heading, kind: /** @type {const} */ ("number"), value, text: (/** @type {Figures} */ row) => write(value(row), unit) });
  const weight = (/** @type {Figures} */ row) => row[keys[0]] ?? 0;
  if (before) {
    return [column("change", (row) => weight(row) - (row.before ?? 0), signed), column("before", (row) => row.before ?? 0, amount), column("after", weight, amount)];
  }
  const shares = keys.map((key) => {
    const share = (/** @type {Figures} */ row) => (row[key] ?? 0) / whole;
    return { ...column(key, share, percent), bar: share };
  });
  return [...shares, column(keys.length > 1 ? `${keys[0]} ${title}` : title, weight, amount)];
}

/** Puts the columns of a function's name and module around others.
 * @param {import("./names.js").Names} names @param {string} heading @param {import("./table.js").Column<Figures>[]} columns
 * @returns {import("./table.js").Column<Figures>[]} */
export function withNames(names, heading, columns) {
  return [
    { heading, kind: "text", text: ({ id }) => names.name(id), link: ({ id }) => names.link(id) },
    ...columns,
    { heading: "module", kind: "text", text: ({ id }) => names.module(id) },
  ];
}

/** Largest first, or in a comparison the most changed. @param {Figures[]} rows @param {"self" | "total"} key */
export function ranked(rows, key) {
  const size = (/** @type {Figures} */ row) => Math.abs((row[key] ?? 0) - (row.before ?? 0));
  return rows.sort((a, b) => size(b) - size(a) || b.total - a.total);
}
