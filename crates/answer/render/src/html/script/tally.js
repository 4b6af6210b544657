// Adds up a measure's cells for a range of time and some threads.

/** @typedef {{from: number, until: number, threads: Set<number>}} Selection Steps of the grid, and no threads for all. */

/** @param {import("./data.js").Cells} cells */
function nodesOf({ nodes }) {
  let node = 0;
  return Int32Array.from(nodes, (distance) => (node += distance));
}

/** Adds the selected ones of these `weights` to the `sums` of their `nodes`.
 * @param {Float64Array} sums @param {import("./data.js").Cells} cells @param {Int32Array} nodes @param {number[]} weights @param {Selection} selection */
function addUp(sums, { steps, threads: owners }, nodes, weights, { from, until, threads }) {
  const hasAllThreads = threads.size === 0;
  for (let cell = 0; cell < weights.length; cell++) {
    if (steps[cell] >= from && steps[cell] < until && (hasAllThreads || threads.has(owners[cell]))) sums[nodes[cell]] += weights[cell];
  }
  return sums;
}

/** A measure's tree of stacks. A node's subtree is the run of nodes from it to its end. */
export class Stacks {
  /** @param {import("./data.js").Measure} measure @param {number} functionCount */
  constructor(measure, functionCount) {
    const { depths, functions, cells } = measure;
    this.measure = measure;
    this.functionCount = functionCount;
    this.functions = functions;
    this.parents = new Int32Array(depths.length);
    this.ends = new Int32Array(depths.length).fill(depths.length);
    /** Whether no caller of a node is the same function. A recursion counts once, there. */
    this.isOutermost = new Uint8Array(depths.length);
    const [open, path] = [new Int32Array(functionCount), [0]];
    for (let node = 1; node < depths.length; node++) {
      for (const left of path.splice(depths[node])) {
        this.ends[left] = node;
        open[functions[left]]--;
      }
      this.parents[node] = path[path.length - 1];
      this.isOutermost[node] = Number(open[functions[node]]++ === 0);
      path.push(node);
    }
    this.cellNodes = nodesOf(cells);
    this.listedNodes = nodesOf(measure.listed);
    this.seriesCount = this.listedNodes.reduce((most, node) => Math.max(most, node), 0) + 1;
  }

  /** @param {number} node */
  children(node) {
    const all = [];
    for (let child = node + 1; child < this.ends[node]; child = this.ends[child]) all.push(child);
    return all;
  }

  /** A node's callers, outermost first, from the root on. @param {number} node */
  callers(node) {
    const all = [];
    while (node > 0) all.push((node = this.parents[node]));
    return all.reverse();
  }

  /** For each node, whether it or a caller is one of these functions. @param {Set<number>} ids */
  under(ids) {
    const marks = new Uint8Array(this.parents.length);
    for (let node = 1; node < marks.length; node++) {
      if (!ids.has(this.functions[node])) continue;
      marks.fill(1, node, this.ends[node]);
      node = this.ends[node] - 1;
    }
    return marks;
  }
}

/** One weight of the selected cells, by node and by function. */
class Sums {
  /** @param {Stacks} stacks @param {number[]} weights @param {Selection} selection */
  constructor(stacks, weights, selection) {
    const { measure, parents, functions, cellNodes, isOutermost } = stacks;
    this.own = addUp(new Float64Array(parents.length), measure.cells, cellNodes, weights, selection);
    this.total = this.own.slice();
    this.selfOf = new Float64Array(stacks.functionCount);
    this.totalOf = new Float64Array(stacks.functionCount);
    for (let node = parents.length - 1; node > 0; node--) {
      this.total[parents[node]] += this.total[node];
      this.selfOf[functions[node]] += this.own[node];
      if (isOutermost[node]) this.totalOf[functions[node]] += this.total[node];
    }
    this.whole = this.total[0];
  }
}

export class Tally extends Sums {
  /** @param {Stacks} stacks @param {Selection} chosen @param {boolean} isAll Nothing is left out by it. */
  constructor(stacks, chosen, isAll) {
    const { cells, second, unthinned, isTimed, listed } = stacks.measure;
    const selection = isTimed ? chosen : { ...chosen, from: 0, until: Infinity };
    super(stacks, cells.weights, selection);
    /** The weight of each series of the listings, unless their own figures hold. */
    this.series = isAll ? undefined : addUp(new Float64Array(stacks.seriesCount), listed, stacks.listedNodes, listed.weights, selection);
    this.stacks = stacks;
    this.measure = stacks.measure;
    const other = cells.seconds.length > 0 ? new Sums(stacks, cells.seconds, selection) : undefined;
    this.before = second === "before" ? other : undefined;
    this.callsOf = second === "calls" ? other?.selfOf : undefined;
    if (isAll && unthinned.length > 0) {
      const calls = new Float64Array(stacks.functionCount);
      for (const [id, ...figures] of unthinned) [this.selfOf[id], this.totalOf[id], calls[id]] = figures;
      this.whole = this.selfOf.reduce((sum, weight) => sum + weight);
      this.callsOf = second === "calls" ? calls : undefined;
    }
  }

  /** A node's width, which in a comparison is that of both runs, so that what has gone shows too. @param {number} node */
  width(node) {
    return this.total[node] + (this.before?.total[node] ?? 0);
  }

  /** The widest node of a function, or 0. @param {number | undefined} id */
  widest(id) {
    let best = 0;
    this.stacks.functions.forEach((own, node) => {
      if (node > 0 && own === id && this.width(node) > (best && this.width(best))) best = node;
    });
    return best;
  }

  /** The nodes through which a function was called, and those that it called, each by the function at the other end.
   * In a recursion, the outermost call has the caller and the innermost the callee.
   * @param {number} id */
  neighbours(id) {
    const { parents, functions, isOutermost } = this.stacks;
    /** @type {Map<number, [number, number]>[]} */
    const [callers, callees] = [new Map(), new Map()];
    /** @param {typeof callers} sums @param {number} other @param {number} now @param {number} before */
    const add = (sums, other, now, before = 0) => {
      if (now + before === 0) return;
      const sum = sums.get(other) ?? [0, 0];
      sum[0] += now;
      sum[1] += before;
      sums.set(other, sum);
    };
    const calleeOf = new Int32Array(parents.length).fill(-1);
    for (let node = 1; node < parents.length; node++) {
      const parent = parents[node];
      if (functions[node] === id) {
        if (isOutermost[node] && parent > 0) add(callers, functions[parent], this.total[node], this.before?.total[node]);
        continue;
      }
      calleeOf[node] = parent > 0 && functions[parent] === id ? functions[node] : calleeOf[parent];
      if (calleeOf[node] >= 0) add(callees, calleeOf[node], this.own[node], this.before?.own[node]);
    }
    return { callers, callees };
  }
}
