// Builds the demo as static files in dist/. With --test it builds quickly, with overflow checks, and
// adds the conformance suite.

import { execFileSync } from "node:child_process";
import { cpSync, rmSync } from "node:fs";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

const TARGET = "wasm32-unknown-unknown";
const root = fileURLToPath(new URL("..", import.meta.url));
const crate = join(root, "wasm");
const forTests = process.argv.includes("--test");

/** @param {string[]} parameters */
function cargo(...parameters) {
  const env = {
    ...process.env,
    CARGO_TARGET_DIR: join(crate, "target"),
    // The page shows source lines, which should not name the folder of whoever built it.
    CARGO_ENCODED_RUSTFLAGS: `--remap-path-prefix=${join(root, "..")}=tightrope`,
  };
  execFileSync("cargo", parameters, { cwd: crate, env, stdio: "inherit" });
}

try {
  const profile = forTests ? ["--features", "conformance"] : ["--release"];
  cargo("build", "--locked", "--target", TARGET, ...profile);
  const module = join("target", TARGET, forTests ? "debug" : "release", "tightrope_demo.wasm");
  cargo("run", "--locked", "--package", "bindgen", module, join(root, "pkg"));
} catch {
  console.error(`The build failed. It needs cargo, and this target: rustup target add ${TARGET}`);
  process.exit(1);
}

rmSync(join(root, "dist"), { recursive: true, force: true });
for (const part of ["index.html", "demo", "viewer", "pkg"]) {
  cpSync(join(root, part), join(root, "dist", part), { recursive: true });
}
