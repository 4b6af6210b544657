// Fills the places that the markup leaves, and follows the page's links.
import { drawChart } from "./chart.js";
import { load } from "./data.js";
import { explore } from "./explorer.js";
import { Names } from "./names.js";
import { choose, chosen } from "./state.js";
import { SortedTable, storedColumns } from "./table.js";

/** @param {string} title */
const sectionOf = (title) => [...document.querySelectorAll("section")].find((section) => section.dataset.title === title);

/** Moves the keyboard's place too. @param {HTMLElement | null | undefined} heading @param {ScrollLogicalPosition} block */
function visit(heading, block) {
  heading?.parentElement?.scrollIntoView({ block });
  heading?.focus({ preventScroll: true });
}

async function main() {
  const data = await load();
  const names = new Names(data.functions);
  const places = (/** @type {string} */ kind) => [...document.querySelectorAll(`[data-${kind}]`)].map((place) => ({ place, index: Number(place.getAttribute(`data-${kind}`)) }));
  for (const { place, index } of places("table")) {
    /** @type {SortedTable<number>} */
    const table = new SortedTable(data.tables[index].title, 12, true);
    table.fill(storedColumns(data.tables[index], names), [...data.tables[index].rows.keys()]);
    place.append(table.element);
  }
  for (const { place, index } of places("chart")) place.append(...drawChart(data.charts[index], data.spanNs));
  const place = document.getElementById("explorer");
  const details = place && data.explorer && explore(place, data.explorer, names);

  document.addEventListener("click", (event) => {
    const link = event.target instanceof Element ? event.target.closest("a") : null;
    if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    if (link.dataset.at) {
      choose({ at: link.dataset.at });
      return visit(sectionOf(link.dataset.at)?.querySelector("h2"), "start");
    }
    // What is outside the explorer is of the whole run.
    const isInside = place?.contains(link);
    const id = Number(link.dataset.function);
    const having = data.explorer?.measures.filter(({ functions }) => functions.includes(id, 1)).map(({ key }) => key) ?? [];
    const isOfHeap = ["Heap", "Locks"].includes(link.closest("section")?.dataset.title ?? "") && having.includes("allocated");
    choose({ ...names.choice(id), ...(isInside ? {} : { from: "", until: "", threads: "", at: "", zoom: "", measure: isOfHeap ? "allocated" : having[0] }) });
    visit(details?.heading, isInside ? "nearest" : "start");
  });
  document.getElementById("theme")?.addEventListener("click", () => {
    const { style } = document.documentElement;
    const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    style.colorScheme = isDark ? "light" : "dark";
  });
  sectionOf(chosen("at"))?.scrollIntoView();
  document.body.ariaBusy = null;
}

void main();
