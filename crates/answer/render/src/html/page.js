// The theme switch, and the sorting, filtering and folding of tables.
"use strict";
{
  const FIRST_ROWS = 12;

  document.getElementById("theme")?.addEventListener("click", () => {
    const style = document.documentElement.style;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  });

  /** @param {HTMLTableElement} table */
  const enliven = (table) => {
    const body = table.tBodies[0];
    const headings = [...table.querySelectorAll("th")];
    const filter = Object.assign(document.createElement("input"), { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows" });
    const more = Object.assign(document.createElement("button"), { type: "button" });
    let showsAll = false;

    const show = () => {
      const wanted = filter.value.trim().toLowerCase();
      let count = 0;
      for (const row of body.rows) {
        row.hidden = !(row.textContent ?? "").toLowerCase().includes(wanted) || (++count > FIRST_ROWS && !showsAll);
      }
      more.hidden = count <= FIRST_ROWS;
      more.textContent = showsAll ? "Show fewer" : `Show all ${count}`;
    };

    /** @param {HTMLTableCellElement} heading @param {number} column */
    const sort = (heading, column) => {
      const isNumber = heading.classList.contains("n");
      const falls = heading.ariaSort ? heading.ariaSort === "ascending" : isNumber;
      /** @param {HTMLTableRowElement} row */
      const value = (row) => Number(row.cells[column].dataset.value ?? -Number.MAX_VALUE);
      /** @param {HTMLTableRowElement} row */
      const text = (row) => row.cells[column].textContent ?? "";
      const sign = falls ? -1 : 1;
      body.append(...[...body.rows].sort((a, b) => sign * (isNumber ? value(a) - value(b) : text(a).localeCompare(text(b)))));
      for (const other of headings) other.ariaSort = null;
      heading.ariaSort = falls ? "descending" : "ascending";
      show();
    };

    headings.forEach((heading, column) => heading.addEventListener("click", () => sort(heading, column)));
    filter.addEventListener("input", show);
    more.addEventListener("click", () => {
      showsAll = !showsAll;
      show();
    });
    body.addEventListener("mouseover", ({ target }) => {
      if (target instanceof HTMLElement && target.scrollWidth > target.clientWidth) target.title = target.textContent ?? "";
    });
    if (body.rows.length > FIRST_ROWS) {
      const controls = Object.assign(document.createElement("div"), { className: "controls" });
      controls.append(filter, more);
      table.parentElement?.after(controls);
      show();
    }
  };

  for (const table of document.querySelectorAll("table")) {
    if (table.closest(".figures")) enliven(table);
  }

  // A long listing opens at its costliest line.
  for (const details of document.querySelectorAll("details")) {
    details.addEventListener("toggle", () => {
      for (const pane of details.querySelectorAll(".scroll")) {
        const hottest = pane.querySelector('[style="--bar:100%"]');
        if (hottest instanceof HTMLElement) pane.scrollTop = hottest.offsetTop - pane.clientHeight / 2;
      }
    });
  }
}
