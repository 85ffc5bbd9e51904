import { Remote } from "../viewer/jobs.js";

/**
 * What the library is asked to plan or run. `Settings` in the Rust crate reads it.
 * @typedef {object} Settings
 * @property {keyof typeof import("./problems.js").PROBLEMS} problem
 * @property {"full" | "small"} size
 * @property {number | null} budget
 * @property {boolean} offload
 * @property {boolean} optimize
 * @property {boolean} webgpu
 */

/** A worker with its own copy of the library. */
export function library() {
  return new Remote(() => new Worker(new URL("worker.js", import.meta.url), { type: "module" }));
}
