// Works for so many milliseconds of CPU time, in itself and with a second argument also in a child and a worker.
"use strict";

const { fork } = require("child_process");
const { Worker, isMainThread } = require("worker_threads");

/** @param {number} turns */
function checksum(turns) {
  let sum = 1;
  for (let turn = 0; turn < turns; turn++) sum = (sum * 31 + turn) | 0;
  return sum;
}

function index() {
  const words = Array.from({ length: 5000 }, (_, turn) => ({ word: `word${turn % 997}`, turn }));
  return JSON.stringify(words.filter(({ word }) => /d\d+7$/.test(word)).sort((a, b) => b.turn - a.turn)).length;
}

/** @param {number} milliseconds */
function serve(milliseconds) {
  let sum = 0;
  const start = process.cpuUsage();
  while (process.cpuUsage(start).user < milliseconds * 1000) sum += checksum(1e6) + index();
  return sum;
}

if (isMainThread) {
  serve(Number(process.argv[2]));
  console.log(process.execArgv, process.env.NODE_OPTIONS, Object.keys(require.cache).length);
  if (process.argv[3]) {
    new Worker(__filename, { execArgv: process.execArgv }).on("exit", () => fork(__filename, [process.argv[2]]));
  }
}
