// Node loads this first when coreglass has added options to its command line. It hides those from the
// program, which might print them or hand them to a worker that refuses them, and it passes them on to the
// Node processes that the program starts.
"use strict";

const { ChildProcess } = require("child_process");
const { chmodSync } = require("fs");

const options = process.execArgv.splice(0, process.execArgv.indexOf(__filename) + 1);
const clashing = /(^|[ =])--(perf|prof|log|jitless|(experimental-)?permission|(build-)?snapshot)/;
delete require.cache[__filename];
try {
  chmodSync(`/tmp/perf-${process.pid}.map`, 0o600);
} catch {
  // The program runs as well without that.
}

/** @typedef {{file: string, args?: string[], envPairs?: string[], uid?: number}} Request */
const prototype = /** @type {{spawn(request: Request): unknown}} */ (/** @type {unknown} */ (ChildProcess.prototype));
const spawn = prototype.spawn;
prototype.spawn = function (request) {
  const { file, args = [], envPairs = [], uid } = request ?? {};
  const words = [...args, ...envPairs.filter((pair) => pair.startsWith("NODE_OPTIONS="))];
  if (uid !== undefined || words.some((word) => clashing.test(word))) return spawn.call(this, request);
  const [first = file, ...rest] = args;
  let added = args;
  if (file === process.execPath || file === "node") {
    added = [first, ...options, ...rest];
  } else if (/(^|\/)(ba|da)?sh$/.test(file) && rest[0] === "-c" && rest[1]?.startsWith("node ")) {
    added = [first, "-c", rest[1].replace("node", ["node", ...options].join(" ")), ...rest.slice(2)];
  }
  const outcome = spawn.call(this, added === args ? request : { ...request, args: added });
  if (added !== args) Object.assign(this, { spawnargs: args });
  return outcome;
};
