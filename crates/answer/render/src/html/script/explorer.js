// Links the timeline, the views of stacks and the chosen function, through the state.
import { Details } from "./details.js";
import { button, element } from "./elements.js";
import { Flame } from "./flame.js";
import { Functions } from "./functions.js";
import { choose, chosen, follow } from "./state.js";
import { Stacks, Tally } from "./tally.js";
import { Timeline } from "./timeline.js";
import { Tree } from "./tree.js";
import { exactTime, named, parseTime, percent } from "./units.js";

/** @type {import("./state.js").Field[]} */
const NARROWING = ["from", "until", "threads", "measure"];

/** The options of `report` that select the same, or nothing if that is the whole page.
 * @param {Timeline} timeline @param {import("./data.js").Explorer["filters"]} pages Its own. @param {boolean} isTimed */
function filtersOf(timeline, pages, isTimed) {
  const { from, until, threads } = timeline.selection();
  const own = new Map();
  if (isTimed && from > 0) own.set("--from", exactTime(timeline.timeOf(from)));
  if (isTimed && until < timeline.grid.steps) own.set("--until", exactTime(timeline.timeOf(until)));
  if (threads.size > 0) own.set("--thread", [...threads].map((thread) => timeline.threads[thread].tid).join(","));
  const kept = pages.filter(([option]) => !own.has(option)).map(([option, value]) => [option, ["--from", "--until"].includes(option) ? exactTime(parseTime(value ?? "")) : value]);
  const quoted = (/** @type {string} */ word) => (/^[\w.,:-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
  return own.size > 0 ? [...own, ...kept].flat().filter(Boolean).map(quoted).join(" ") : "";
}

/** @param {Element} place @param {import("./data.js").Explorer} explorer @param {import("./names.js").Names} names */
export function explore(place, explorer, names) {
  const { measures, threads, noise } = explorer;
  /** @type {Stacks[]} */
  const known = [];
  const stacksOf = (/** @type {number} */ index) => (known[index] ??= new Stacks(measures[index], names.count));
  const timeline = threads.length > 0 ? new Timeline(explorer, stacksOf(0)) : undefined;
  const views = /** @type {const} */ ([
    ["flame", "Flame graph", new Flame(names, noise)],
    ["top-down", "Top-down", new Tree(names, true)],
    ["bottom-up", "Bottom-up", new Tree(names, false)],
    ["functions", "Functions", new Functions(names)],
  ]).slice(measures[0].hasStacks ? 0 : -1);
  const view = () => (views.find(([key]) => key === chosen("view")) ?? views[0])[2];
  const tabs = views.map(([key, title]) => button(title, () => choose({ view: key })));
  const picker = element("select", { "aria-label": "What to measure", hidden: measures.length < 2 }, measures.map(({ key, title }) => element("option", { value: key }, title)));
  const search = element("input", { type: "search", placeholder: "Search functions and modules", "aria-label": "Search functions and modules" });
  const [selected, matched, method] = ["selected", "matched method", "method"].map((name) => element("output", { class: name }));
  const all = button("Select all", () => choose({ from: "", until: "", threads: "" }));
  const details = new Details(names);
  place.append(
    ...(timeline ? [timeline.element] : []),
    element("div", { class: "controls" }, [picker, selected, all]),
    method,
    element("div", { class: "controls" }, [element("div", { class: "tabs", role: "group", "aria-label": "Views" }, tabs), search, matched]),
    ...views.map(([, , view]) => view.element),
    details.element,
  );

  /** @type {Tally} */
  let tally;
  follow(NARROWING, () => {
    const index = [measures.findIndex(({ key }) => key === chosen("measure")), measures.findIndex(({ cells }) => cells.weights.length > 0)].find((index) => index >= 0) ?? 0;
    const measure = measures[index];
    const [filters, allFilters] = [measure.isTimed, true].map((isTimed) => (timeline ? filtersOf(timeline, explorer.filters, isTimed) : ""));
    tally = new Tally(stacksOf(index), timeline?.selection() ?? { from: 0, until: Infinity, threads: new Set() }, !filters);
    [picker.value, all.hidden, all.ariaDisabled, method.textContent] = [measure.key, !timeline, String(!allFilters), measure.method];
    selected.hidden = Boolean(tally.before);
    selected.replaceChildren(`${named(tally.whole, measure.unit)} ${filters ? "selected: " : "in all"}`, element("code", {}, filters));
    document.body.classList.toggle("is-narrowed", Boolean(allFilters));
    for (const code of document.querySelectorAll(".unnarrowed code")) code.textContent = allFilters;
  });
  follow([...NARROWING, "view", "function", "module", "search", "zoom"], () => {
    views.forEach(([, , other], index) => {
      other.element.hidden = other !== view();
      tabs[index].ariaPressed = String(other === view());
    });
    view().show(tally);
  });
  follow([...NARROWING, "function", "module"], () => {
    const id = names.chosen();
    timeline?.show(id === undefined ? undefined : [tally.stacks, id]);
    details.show(tally);
  });
  const matches = () => [...names.matches()].filter((id) => tally.totalOf[id] || tally.before?.totalOf[id]).sort((a, b) => tally.totalOf[b] - tally.totalOf[a]);
  follow([...NARROWING, "search"], () => {
    const ids = matches();
    const weight = ids.length > 0 ? tally.stacks.under(new Set(ids)).reduce((sum, isUnder, node) => sum + isUnder * tally.own[node], 0) : 0;
    const found = `${ids.length === 1 ? "1 function matches" : `${ids.length.toLocaleString("en")} functions match`}${tally.before ? "" : `, with ${percent(weight / tally.total[0])}`}; Enter goes to each`;
    search.value = chosen("search");
    matched.textContent = search.value.trim() && (ids.length > 0 ? found : "Nothing in the selection matches");
  });

  picker.addEventListener("change", () => choose({ measure: picker.value, zoom: "" }));
  search.addEventListener("input", () => choose({ search: search.value }, true));
  search.addEventListener("keydown", ({ key, shiftKey }) => {
    const ids = key === "Enter" ? matches() : [];
    const id = ids.at((ids.indexOf(names.chosen() ?? -1) + (shiftKey ? -1 : 1)) % ids.length);
    if (id === undefined) return;
    choose(names.choice(id));
    view().reveal(id);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || (event.target instanceof HTMLInputElement && event.target.type === "search")) return;
    event.preventDefault();
    search.focus();
  });
  return details;
}
