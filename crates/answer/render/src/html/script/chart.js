// Histograms, scatter plots and heat maps. Those against time share the recording's axis.
import { element, shape } from "./elements.js";
import { amount, ticks } from "./units.js";

const [WIDTH, HEIGHT] = [520, 290];
const [LEFT, RIGHT, TOP, BOTTOM] = [84, 488, 10, 244];
const FAINTEST = 0.2;

/** @param {import("./data.js").Chart} chart @param {[number, number]} spanNs */
export function drawChart({ title, method, axes, points, boxes, counts }, spanNs) {
  const [[acrossUnit, acrossName], [upUnit, upName]] = axes.map(([unit, name]) => [unit === "time" ? "nanoseconds" : unit, name]);
  const [xs, ys] = [0, 1].map((axis) => [...points.map((point) => point[axis]), ...boxes.flatMap((box) => [box[axis], box[axis + 2]])]);
  const [low, high] = axes[0][0] === "time" ? spanNs : [Math.min(...xs), Math.max(...xs)];
  const [highest, most] = [Math.max(1, ...ys), Math.max(1, ...boxes.map((box) => box[4]))];
  const x = (/** @type {number} */ value) => LEFT + (RIGHT - LEFT) * Math.max(0, Math.min(1, (value - low) / Math.max(1, high - low)));
  const y = (/** @type {number} */ value) => BOTTOM - ((BOTTOM - TOP) * value) / highest;
  const [across, up] = [acrossUnit, upUnit].map((unit) => (/** @type {number} */ value) => amount(value, unit));
  const pointed = element("p", { class: "method pointed" });
  const marks = [
    ...ticks([low, high], acrossUnit, 5).flatMap(([value, text]) => [shape("path", { d: `M${x(value)} ${TOP}V${BOTTOM}` }), shape("text", { x: x(value), y: BOTTOM + 18 }, text)]),
    ...ticks([0, highest], upUnit, 6).flatMap(([value, text]) => [shape("path", { d: `M${LEFT} ${y(value)}H${RIGHT}` }), shape("text", { class: "up", x: LEFT - 6, y: y(value) + 4 }, text)]),
    shape("text", { class: "name", x: (LEFT + RIGHT) / 2, y: HEIGHT - 6 }, acrossName),
    shape("text", { class: "name", transform: `translate(12 ${(TOP + BOTTOM) / 2}) rotate(-90)` }, upName),
    ...points.map(([left, top]) => shape("circle", { cx: x(left), cy: y(top), r: 2.5, "data-words": `${acrossName} ${across(left)}: ${upName} ${up(top)}` })),
    ...boxes.map(([left, bottom, right, top, count]) => {
      const what = counts ? `${upName} ${up(bottom)} to ${up(top)}: ${amount(count, "")} ${counts}` : `${up(top)} ${upName}`;
      const opacity = counts ? FAINTEST + ((1 - FAINTEST) * count) / most : 1;
      return shape("rect", { x: x(left), y: y(top), width: Math.max(0.5, x(right) - x(left)), height: y(bottom) - y(top), opacity, "data-words": `${across(left)} to ${across(right)}, ${what}` });
    }),
  ];
  const svg = shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title }, marks);
  svg.addEventListener("pointerover", ({ target }) => (pointed.textContent = target instanceof Element ? target.getAttribute("data-words") : ""));
  const scale = counts && element("p", { class: "method scale" }, ["0", element("span"), `${amount(most, "")} ${counts}`]);
  return [element("figcaption", {}, [element("h3", {}, title), element("p", { class: "method" }, method)]), svg, ...(scale ? [scale] : []), pointed];
}
