// The worker of a report. It has no WebAssembly, so the command has to convert snapshots.

import { parseTraces, readTraces } from "./files.js";
import { answer } from "./jobs.js";

/** @returns {never} */
function refuseSnapshot() {
  throw new Error(
    "a report cannot read a pickle; run `tightrope view` on it, or drop it on the live demo",
  );
}

/** @param {string} base64 A trace's JSON, compressed with gzip. */
function unpack(base64) {
  const binary = atob(base64);
  const bytes = new Uint8Array(binary.length);
  for (let at = 0; at < bytes.length; at++) bytes[at] = binary.charCodeAt(at);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
  ).text();
}

answer({
  unpack: async (base64) => ({ tables: parseTraces(await unpack(base64)) }),
  read: async (file) => ({ tables: await readTraces(file, refuseSnapshot) }),
});
