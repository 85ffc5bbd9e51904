// Headless Chromium and the command, for the tests and the benchmark.

import { existsSync } from "node:fs";
import { delimiter, join, resolve } from "node:path";
import { fileURLToPath } from "node:url";
import { chromium } from "playwright-core";

export const repository = fileURLToPath(new URL("../..", import.meta.url));

/** The `tightrope` command, as `cargo build` and `cargo test` leave it. */
export const command = resolve(
  repository,
  process.env.CARGO_TARGET_DIR ?? "target",
  "debug/tightrope",
);

/** WebGPU in software, so that results are the same with and without a GPU. */
const WEBGPU = ["--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"];

/** The program named by CHROMIUM, or else the first on the PATH. */
function executable() {
  const names = ["chromium", "chromium-browser", "google-chrome"];
  const folders = (process.env.PATH ?? "").split(delimiter);
  const candidates = names.flatMap((name) => folders.map((folder) => join(folder, name)));
  const found = process.env.CHROMIUM ?? candidates.find((path) => existsSync(path));
  if (!found) throw new Error("Chromium is not on the PATH: install it, or set CHROMIUM");
  return found;
}

export function launch({ webgpu = true } = {}) {
  const flags = webgpu ? WEBGPU : ["--disable-gpu", "--disable-features=WebGPUService"];
  return chromium.launch({ executablePath: executable(), args: ["--disable-quic", ...flags] });
}

/**
 * Opens a page, and collects what its console and its workers complain of.
 * @param {import("playwright-core").Browser} browser
 * @param {string} url
 * @param {import("playwright-core").BrowserContextOptions} [options]
 */
export async function visit(browser, url, options = {}) {
  const page = await browser.newPage({ viewport: { width: 1440, height: 900 }, ...options });
  page.setDefaultTimeout(300_000);
  /** @type {string[]} */
  const errors = [];
  page.on("console", (line) => line.type() === "error" && errors.push(line.text()));
  page.on("pageerror", (error) => errors.push(String(error)));
  await page.goto(url);
  return { page, errors };
}
