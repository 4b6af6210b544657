// Node loads this first when coreglass has added options to its command line. It hides those from the
// program, which might print them or hand them to a worker that refuses them, and it passes them on to the
// Node processes that the program starts.
"use strict";

const { ChildProcess } = require("child_process");
const { chmodSync, existsSync, realpathSync } = require("fs");

const options = process.execArgv.splice(0, process.execArgv.indexOf(__filename) + 1);
const clashing = /(^|[ =])--(perf|prof|log|jitless|(experimental-)?p(ermission|olicy)|(build-)?snapshot)/;
delete require.cache[__filename];
try {
  chmodSync(`/tmp/perf-${process.pid}.map`, 0o600);
} catch {
  // The program runs as well without that.
}

/**
 * Whether `node` is this program in a child's environment. Others may have its name.
 * @param {string[]} envPairs
 */
function findsSelf(envPairs) {
  const path = envPairs.find((pair) => pair.startsWith("PATH="))?.slice("PATH=".length) ?? "";
  const folder = path.split(":").find((folder) => !folder.startsWith("/") || existsSync(`${folder}/node`));
  try {
    return folder?.startsWith("/") && realpathSync(`${folder}/node`) === process.execPath;
  } catch {
    return false;
  }
}

/** @typedef {{file: string, args?: string[], envPairs?: string[], uid?: number, detached?: boolean}} Request */

/**
 * The request with our options, if it starts Node and they are safe to add.
 * @param {Request} request
 */
function withOptions(request) {
  const { file, args = [], envPairs = [], uid, detached } = request ?? {};
  const words = [...args, ...envPairs.filter((pair) => pair.startsWith("NODE_OPTIONS="))];
  // A detached child outlives the recording, and would leave its map behind.
  if (uid !== undefined || detached || words.some((word) => clashing.test(word))) return request;
  const [first = file, ...rest] = args;
  if (file === process.execPath || (file === "node" && findsSelf(envPairs))) {
    return { ...request, args: [first, ...options, ...rest] };
  } else if (/(^|\/)(ba|da)?sh$/.test(file) && rest[0] === "-c" && rest[1]?.startsWith("node ") && findsSelf(envPairs)) {
    return { ...request, args: [first, "-c", rest[1].replace("node", ["node", ...options].join(" ")), ...rest.slice(2)] };
  }
  return request;
}

/** @typedef {{spawn(request: Request): unknown}} Spawner */
const prototype = /** @type {Spawner} */ (/** @type {unknown} */ (ChildProcess.prototype));
const spawn = prototype.spawn;
/** @param {Request} request */
prototype.spawn = function (request) {
  const added = withOptions(request);
  const outcome = spawn.call(this, added);
  if (added !== request) Object.assign(this, { spawnargs: request.args });
  return outcome;
};

// The `Sync` forms all end in this binding, below where they word their errors. Under `--pending-deprecation`
// the function has another name, and would print a warning.
const { binding } = /** @type {{binding?: (name: string) => Spawner}} */ (/** @type {unknown} */ (process));
if (binding?.name === "binding") {
  const waiting = binding("spawn_sync");
  const spawnAndWait = waiting.spawn;
  waiting.spawn = (request) => spawnAndWait(withOptions(request));
}
