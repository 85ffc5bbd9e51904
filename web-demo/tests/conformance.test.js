// The conformance cases on the browser's WebGPU, whose validation is stricter than native wgpu's.
// TIGHTROPE_CASES names another folder of cases. With TIGHTROPE_BROWSER_STRIDE=N, only every N-th of
// them runs, and the first of each operator.

import assert from "node:assert/strict";
import { readFileSync, readdirSync } from "node:fs";
import { resolve } from "node:path";
import { test } from "node:test";
import { repository } from "../tools/browser.js";
import { setUp } from "./support.js";

const { onPage } = setUp();

function loadCases() {
  const folder = resolve(repository, process.env.TIGHTROPE_CASES ?? "tests/conformance/cases");
  const stride = Number(process.env.TIGHTROPE_BROWSER_STRIDE ?? 1);
  const files = readdirSync(folder).filter((name) => name.endsWith(".jsonl"));
  const lines = files
    .sort()
    .flatMap((name) => readFileSync(resolve(folder, name), "utf8").split("\n"));
  const seen = new Set();
  return lines
    .filter((line) => line.trim())
    .filter((line, position) => {
      const known = seen.size;
      for (const { op } of JSON.parse(line).program) seen.add(op);
      return seen.size > known || position % stride === 0;
    });
}

/** Runs in the page. */
async function failuresOf({ cases, shrunken }) {
  const library = await import("/pkg/tightrope.js");
  await library.default();
  const device = await library.Conformance.open(shrunken);
  // A panic leaves its promise pending for ever.
  const panic = new Promise((_, reject) => addEventListener("error", ({ error }) => reject(error)));
  const failures = [];
  for (const text of cases) {
    const failure = await Promise.race([device.check(text), panic]);
    if (failure) failures.push(`${JSON.parse(text).name}: ${failure}`);
  }
  return failures;
}

/** Unlike the demo, this page starts no work of its own. */
const BLANK = "#files";

for (const shrunken of [false, true]) {
  test(`WebGPU gives PyTorch's results${shrunken ? " under shrunken limits" : ""}`, (t) =>
    onPage(BLANK, async (page) => {
      const cases = loadCases();
      assert.ok(cases.length > 0);
      const failures = await page.evaluate(failuresOf, { cases, shrunken });
      t.diagnostic(`${cases.length - failures.length} passed, ${failures.length} failed`);
      assert.equal(failures.length, 0, failures.slice(0, 10).join("\n"));
    }));
}

test("a wrong answer fails", () =>
  onPage(BLANK, async (page) => {
    const tensor = (x) => ({ dtype: "f32", shape: [1], data: [x] });
    const wrong = {
      name: "neg",
      inputs: [tensor(2)],
      program: [{ op: "neg", in: [0] }],
      output: tensor(2),
    };
    const failures = await page.evaluate(failuresOf, {
      cases: [JSON.stringify(wrong)],
      shrunken: false,
    });
    assert.deepEqual(failures, ["neg: the output: element 0 is -2 instead of 2"]);
  }));
