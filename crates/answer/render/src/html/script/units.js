// Numbers as people read them.

/** @type {Record<string, [number, string][]>} */
const SCALES = {
  nanoseconds: [[1e9, "s"], [1e6, "ms"], [1e3, "us"], [1, "ns"]],
  bytes: [[2 ** 30, "GiB"], [2 ** 20, "MiB"], [2 ** 10, "KiB"], [1, "B"]],
};

/** `toLocaleString` makes one of these each time, which takes longer than all else about a cell. */
const GROUPED = new Intl.NumberFormat("en");

/** @param {number} value @param {string} unit @returns {[number, string]} */
const scaleOf = (value, unit) => {
  const scales = Object.hasOwn(SCALES, unit) ? SCALES[unit] : [];
  return scales.find(([size]) => Math.abs(value) >= size) ?? scales.at(-1) ?? [1, ""];
};

/** @param {number} share */
export const percent = (share) => (share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * (share || 0)).toFixed(1)}%`);

/** @param {number} value @param {string} unit */
export function amount(value, unit) {
  const [size, name] = scaleOf(value, unit);
  return size === 1 ? `${GROUPED.format(Math.round(value))} ${name}`.trim() : `${(value / size).toFixed(name === "s" ? 2 : 1)} ${name}`;
}

/** The same, with the name of a unit that has no symbol. @param {number} value @param {string} unit */
export const named = (value, unit) => amount(value, unit) + (Object.hasOwn(SCALES, unit) ? "" : ` ${unit}`);

/** @param {number} value @param {string} unit */
export const signed = (value, unit) => (value > 0 ? "+" : "") + amount(value, unit);

/** A time with all its digits, as `--from` takes it. @param {number} ns */
export function exactTime(ns) {
  const [size, name] = scaleOf(ns, "nanoseconds");
  return ns === 0 ? "0s" : `${ns / size}${name}`;
}

/** The inverse. @param {string} text */
export function parseTime(text) {
  const size = SCALES.nanoseconds.find(([, name]) => text.replace(/^[\d.]+/, "") === name)?.[0];
  return Math.round(parseFloat(text) * (size ?? NaN));
}

/** At most `most` + 1 round values within a range, each with a label of its own.
 * @param {[number, number]} range @param {string} unit @param {number} most @returns {[number, string][]} */
export function ticks([low, high], unit, most) {
  const least = Math.max(1, (high - low) / most, high * 1e-9);
  const decade = 10 ** Math.floor(Math.log10(least));
  const step = unit === "bytes" ? 2 ** Math.ceil(Math.log2(least)) : decade * ([1, 2, 5].find((factor) => factor * decade >= least) ?? 10);
  const [size, name] = scaleOf(unit === "bytes" ? step : high, unit);
  /** @type {[number, string][]} */
  const all = [];
  for (let value = Math.ceil(low / step) * step; value <= high; value += step) {
    all.push([value, value === 0 ? "0" : `${(value / size).toLocaleString("en", { maximumFractionDigits: 9 })} ${name}`.trim()]);
  }
  return all;
}
