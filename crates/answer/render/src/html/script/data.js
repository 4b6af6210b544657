// What the page holds, as data.rs writes it.

/**
 * @typedef {null | string | [text: string, value: number, bar?: number]} Cell
 * @typedef {"number" | "text" | "sentence"} Kind
 * @typedef {{title: string, method: string, columns: [heading: string, kind: Kind][], rows: Cell[][], functions: (number | null)[]}} Table
 * @typedef {Table & {series?: [number, number][], hasRest?: boolean}} Listing The first two columns of each row are sums of these series. A last row may stand for the rest.
 * @typedef {{threads: number[], steps: number[], nodes: number[], weights: number[], seconds: number[]}} Cells Each node is given as its distance from the one before.
 * @typedef {{pid: number, tid: number, process: string, name: string, blocked: number[], preempted: number[]}} Thread
 * @typedef {{first: number, steps: number, stepNs: number}} Grid
 * @typedef {[unit: string, label: string]} Axis
 *
 * @typedef {object} Measure
 * @property {string} key
 * @property {string} title
 * @property {string} unit
 * @property {string} method
 * @property {boolean} isTimed
 * @property {boolean} hasStacks
 * @property {null | "calls" | "before"} second What the second weight of each cell is.
 * @property {number[]} depths Of the nodes, each of which comes before its callees. The first is the root.
 * @property {number[]} functions Likewise.
 * @property {Cells} cells
 * @property {[id: number, self: number, total: number, calls: number][]} unthinned Empty unless cells were thinned.
 * @property {Record<number, Listing[]>} listings By function.
 * @property {Cells} listed Its nodes are the series of those.
 * @property {string} listingMethod
 *
 * @typedef {object} Explorer
 * @property {Grid} grid
 * @property {Thread[]} threads
 * @property {Measure[]} measures
 * @property {[option: string, value: string | null][]} filters Those that the page was made with.
 * @property {null | {sampleWeight: number, drift: number}} noise
 *
 * @typedef {object} Chart
 * @property {string} title
 * @property {string} method
 * @property {[Axis, Axis]} axes
 * @property {[number, number][]} points
 * @property {[left: number, bottom: number, right: number, top: number, count: number][]} boxes
 * @property {string | null} counts What the boxes of a heat map count.
 *
 * @typedef {object} Data
 * @property {Record<number, [name: string, module: string | null]>} functions
 * @property {[number, number]} spanNs
 * @property {Explorer | null} explorer
 * @property {Table[]} tables
 * @property {Chart[]} charts
 */

/** @returns {Promise<Data>} */
export function load() {
  const text = atob(document.getElementById("data")?.textContent?.trim() ?? "");
  const bytes = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
