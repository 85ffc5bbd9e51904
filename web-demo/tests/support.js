// What the browser tests share.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before } from "node:test";

import { launch, visit } from "../tools/browser.js";
import { serve } from "../tools/serve.js";

/** Gives a test file a browser, the built demo on localhost, and a folder. */
export function setUp(options) {
  const folder = mkdtempSync(join(tmpdir(), "tightrope-"));
  let browser, server;
  before(async () => ([browser, server] = await Promise.all([launch(options), serve(0)])));
  after(async () => {
    await browser?.close();
    server?.close();
    rmSync(folder, { recursive: true });
  });
  return {
    path: (name) => join(folder, name),
    write(name, contents) {
      writeFileSync(join(folder, name), contents);
      return join(folder, name);
    },
    /** Runs `steps` on a page, which must leave the console without errors. */
    async onPage(url, steps, pageOptions) {
      const { page, errors } = await visit(browser, new URL(url, server.url).href, pageOptions);
      try {
        await steps(page);
      } catch (error) {
        throw new Error(`${error.message}\nconsole: ${errors.join("\n")}`, { cause: error });
      } finally {
        await page.close();
      }
      assert.deepEqual(errors, []);
    },
  };
}

/** A file as Python's own pickler writes it. */
export function pickled(value, protocol = 4) {
  const script = `import json, pickle, sys; pickle.dump(json.load(sys.stdin), sys.stdout.buffer, ${protocol})`;
  return execFileSync("python3", ["-c", script], { input: JSON.stringify(value) });
}

export const choose = (page, name) => page.getByRole("radio", { name, exact: true }).check();

/** The visible text of a part of the page, on one line. */
export async function textOf(page, selector) {
  return (await page.locator(`${selector}:visible`).innerText()).replace(/\s+/g, " ");
}

/** Moves the live demo's slider, if a notch is given, and waits for the plan. */
export async function planned(page, notch) {
  if (notch !== undefined) await page.locator("#budget").fill(String(notch));
  await page.locator(".live[aria-busy=false]").waitFor();
  const figures = page.locator(".live:not(.refused) data");
  return Object.fromEntries(
    await figures.evaluateAll((all) => all.map(({ id, value }) => [id, Number(value)])),
  );
}
