// A table that sorts and filters all of its rows, and draws only the first.
import { button, element, inPlace } from "./elements.js";

/**
 * @template Row
 * @typedef {object} Column
 * @property {string} heading
 * @property {import("./data.js").Kind} kind
 * @property {(row: Row) => string} text
 * @property {(row: Row) => number | undefined} [value] What a number sorts by. A missing one comes last.
 * @property {(row: Row) => number | undefined} [bar] From 0 to 1.
 * @property {(row: Row) => Node | undefined} [link] It stands in place of the text.
 */

const MORE_ROWS = 200;

/** @template Row @param {Column<Row>} column @param {Row} row */
export function cellOf(column, row) {
  const [text, bar] = [column.text(row), column.bar?.(row)];
  const style = bar ? `--bar:${(100 * Math.min(1, bar)).toFixed(1)}%` : undefined;
  const title = column.kind === "text" && text.length > 24 ? text : undefined;
  return element("td", { class: column.kind, style, title, "data-value": column.value?.(row) }, column.link?.(row) ?? text);
}

/** @template Row */
export class SortedTable {
  /** @param {string} title @param {number} firstRows @param {boolean} hasFilter */
  constructor(title, firstRows, hasFilter) {
    /** @type {Column<Row>[]} */
    this.columns = [];
    /** @type {Row[]} */
    this.rows = [];
    this.sorted = { heading: "", falls: true };
    this.firstRows = this.shown = firstRows;
    this.hasFilter = hasFilter;
    this.filter = element("input", { type: "search", placeholder: "Filter rows", "aria-label": `Filter ${title}` });
    this.head = element("tr");
    this.body = element("tbody");
    this.frame = element("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": title }, element("table", {}, [element("thead", {}, this.head), this.body]));
    this.count = element("output", { class: "method" });
    this.more = button("Show more", () => this.show(this.shown + MORE_ROWS));
    this.fewer = button("Show fewer", () => {
      inPlace(this.count, () => this.show(firstRows));
      this.more.focus();
    });
    this.element = element("div", { class: "sorted" }, [this.filter, this.frame, element("div", { class: "controls" }, [this.count, this.more, this.fewer])]);
    this.filter.addEventListener("input", () => {
      // A table that shrank would move the box away from under the reader.
      const { offsetWidth, offsetHeight, style } = this.element;
      style.cssText ||= `width:${offsetWidth}px;max-width:100%;min-height:${Math.min(offsetHeight, innerHeight)}px`;
      this.show(this.shown);
    });
    this.filter.addEventListener("blur", () => this.filter.value || this.element.removeAttribute("style"));
  }

  /** The reader's order stays. @param {Column<Row>[]} columns @param {Row[]} rows */
  fill(columns, rows) {
    [this.columns, this.rows] = [columns, rows];
    const heading = (/** @type {Column<Row>} */ { heading, kind }) => {
      const sort = () => {
        this.sorted = { heading, falls: this.sorted.heading === heading ? !this.sorted.falls : kind === "number" };
        this.sort();
      };
      return element("th", { class: kind, scope: "col" }, button(heading, sort));
    };
    this.head.replaceChildren(...columns.map(heading));
    this.filter.hidden = !this.hasFilter || rows.length <= this.firstRows;
    this.sort();
  }

  sort() {
    const { heading, falls } = this.sorted;
    const [column, sign] = [heading ? this.columns.find((column) => column.heading === heading) : undefined, falls ? -1 : 1];
    this.columns.forEach((other, index) => (this.head.children[index].ariaSort = other !== column ? null : falls ? "descending" : "ascending"));
    if (column) {
      const keyed = this.rows.map((row) => ({ row, key: column.kind === "number" ? column.value?.(row) : column.text(row).toLowerCase().replace(/^-$/, "") || undefined }));
      keyed.sort(({ key: a }, { key: b }) => (a === undefined || b === undefined ? Number(a === undefined) - Number(b === undefined) : sign * (Number(a > b) - Number(a < b))));
      this.rows = keyed.map(({ row }) => row);
    }
    this.show(this.shown);
  }

  /** @param {number} count */
  show(count) {
    const wanted = this.filter.value.trim().toLowerCase();
    const rows = wanted ? this.rows.filter((row) => this.columns.some((column) => column.text(row).toLowerCase().includes(wanted))) : this.rows;
    this.shown = count;
    this.body.replaceChildren(...rows.slice(0, count).map((row) => element("tr", {}, this.columns.map((column) => cellOf(column, row)))));
    this.more.hidden = rows.length <= count;
    this.fewer.hidden = Math.min(count, rows.length) <= this.firstRows;
    const [shown, all] = [Math.min(count, rows.length), rows.length].map((number) => number.toLocaleString("en"));
    this.count.textContent = all === "0" ? "No rows" : rows.length > this.firstRows ? `${shown} of ${all} rows` : "";
  }
}

/** The columns of a table that the page holds, whose rows are indices.
 * @param {import("./data.js").Table} table @param {import("./names.js").Names} names @returns {Column<number>[]} */
export function storedColumns({ columns, rows, functions }, names) {
  return columns.map(([heading, kind], index) => {
    const figures = (/** @type {number} */ row) => {
      const cell = rows[row][index];
      return Array.isArray(cell) ? cell : /** @type {const} */ ([cell ?? "-", undefined, undefined]);
    };
    const link = (/** @type {number} */ row) => {
      const id = functions[row];
      return index === 0 && typeof id === "number" ? names.link(id, figures(row)[0]) : undefined;
    };
    return { heading, kind, text: (row) => figures(row)[0], value: (row) => figures(row)[1], bar: (row) => figures(row)[2], link };
  });
}
