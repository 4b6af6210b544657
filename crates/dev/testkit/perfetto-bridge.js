// Connects standard input and output to the RPC port of Perfetto's WebAssembly trace processor,
// which expects to run as a browser's worker.
// usage: node perfetto-bridge.js ENGINE_FOLDER < requests > replies
"use strict";
const { readFileSync } = require("node:fs");
const { join } = require("node:path");
const { runInNewContext } = require("node:vm");

const folder = process.argv[2];

/** The engine fetches its WebAssembly through this. */
class FileRequest {
  file = "";
  /** @type {Buffer | undefined} */
  response;

  /**
   * @param {string} _method
   * @param {string} file
   */
  open(_method, file) {
    this.file = file;
  }

  send() {
    this.response = readFileSync(join(folder, this.file));
  }
}

/** @typedef {{ onmessage?: (message: { data: unknown }) => void }} Receiver */

/** @type {Receiver & Record<string, unknown>} */
const worker = {
  XMLHttpRequest: FileRequest,
  WorkerGlobalScope: Object,
  location: { href: "file:///" },
  console: new console.Console(process.stderr),
};
const shared = { TextDecoder, TextEncoder, URL, Uint8Array, crypto, performance, setTimeout, clearTimeout };
Object.assign(worker, shared, { self: worker });
runInNewContext(readFileSync(join(folder, "engine_bundle.js"), "utf8"), worker);

/** @type {Receiver & { postMessage: (reply: Uint8Array) => void }} */
const port = { postMessage: (reply) => void process.stdout.write(Buffer.from(reply)) };
setImmediate(() => {
  worker.onmessage?.({ data: port });
  port.onmessage?.({ data: readFileSync(0) });
});
