// The worker of a report. It has no WebAssembly, so the command has to convert snapshots.

import { parseTraces, readTraces } from "./files.js";
import { answer } from "./jobs.js";

async function refuseSnapshot() {
  return Promise.reject(
    new Error(
      "a report cannot read a pickle; run `tightrope view` on it, or drop it on the live demo",
    ),
  );
}

answer({
  parse: async (json) => ({ tables: parseTraces(json) }),
  read: async (file) => ({ tables: await readTraces(file, refuseSnapshot) }),
});
