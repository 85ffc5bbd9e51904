// Numbers, lines and events as people read them.

import { Kind, NONE, Phase } from "./table.js";

/** @typedef {import("./table.js").Table} Table */

const [WHOLE, ONE_DECIMAL, THREE_DIGITS] = [
  { maximumFractionDigits: 0 },
  { maximumFractionDigits: 1 },
  { maximumSignificantDigits: 3 },
].map((options) => new Intl.NumberFormat("en", options));

/** @param {number} number */
export const count = (number) => WHOLE.format(number);

/**
 * @param {number} number
 * @param {string} noun
 */
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

/**
 * As the library prints them: budgets are compared in MiB, so that unit serves up to 16 GiB.
 * @param {number} bytes
 */
export function size(bytes) {
  const power = [2 ** 10, 2 ** 20, 2 ** 34].filter((limit) => Math.abs(bytes) >= limit).length;
  const number = bytes / 1024 ** power;
  const digits = Math.abs(number) < 10 ? THREE_DIGITS : ONE_DECIMAL;
  return `${digits.format(number)}\u00a0${["B", "KiB", "MiB", "GiB"][power]}`;
}

/**
 * @param {number} part
 * @param {number} whole
 */
export function percent(part, whole) {
  const share = whole > 0 ? (100 * part) / whole : 0;
  return share > 0 && share < 0.5 ? "<1%" : `${count(share)}%`;
}

/** @param {number} flops */
export const work = (flops) => `${THREE_DIGITS.format(flops / 1e9)}\u00a0GFLOP`;

export const ROLE_NAMES = [
  "unattributed",
  "weights",
  "optimizer state",
  "inputs",
  "activations",
  "gradients",
  "scratch",
];

/**
 * A site as `file:line`, without its folder unless the name says nothing alone.
 * @param {Table} table
 * @param {number} site
 */
export function lineOf(table, site) {
  if (site === NONE) return "no line recorded";
  const { file, line, function: name } = table.sites[site];
  const parts = file.split(/[/\\]/);
  const base = parts.slice(/(\bmod\.rs|__init__\.py)$/.test(file) ? -2 : -1).join("/");
  return line ? `${base}:${line}` : name || base;
}

/**
 * Such as "backward of matmul at model.rs:12".
 * @param {Table} table
 * @param {number} operator
 */
export function operatorText(table, operator) {
  const { name, site } = table.operators[operator];
  const [prefix, line] = [table.sites[site].backward ? "backward of " : "", lineOf(table, site)];
  return line === name ? name : `${prefix}${name} at ${line}`;
}

/**
 * A value's parameter name, or else its type and shape.
 * @param {Table} table
 * @param {number} value
 */
export function valueText({ texts, values }, value) {
  return texts[values.name[value]] || texts[values.type[value]] || `block ${count(value)}`;
}

/** @type {Record<number, string>} */
const VERBS = {
  [Kind.launch]: "running",
  [Kind.recompute]: "recomputing",
  [Kind.fetch]: "fetching",
  [Kind.store]: "offloading",
  [Kind.allocate]: "allocating",
  [Kind.free]: "freeing",
  [Kind.reserve]: "reserving",
  [Kind.release]: "releasing",
  [Kind.out_of_memory]: "out of memory, asking for",
};

/**
 * What happens at a moment, such as "running matmul at model.rs:12".
 * @param {Table} table
 * @param {number} moment
 */
export function eventText(table, moment) {
  const { events, buffers, values, kernels } = table;
  if (moment === 0)
    return table.moments > 1 ? "before the first event" : "as the snapshot was taken";
  const at = moment - 1;
  const [kind, buffer] = [events.kind[at], events.buffer[at]];
  if (kind === Kind.other) return "nothing changes";
  const operator = kernels[events.kernel[at]]?.operators.at(-1);
  const bytes = events.bytes[at] === NONE ? buffers.bytes[buffer] : events.bytes[at];
  const isKernel = kind === Kind.launch || kind === Kind.recompute;
  const words = [VERBS[kind], isKernel || bytes === undefined ? "" : size(bytes)];
  const site = buffer === NONE ? events.site[at] : values.site[buffers.value[buffer]];
  if (operator !== undefined) words.push(isKernel ? "" : "for", operatorText(table, operator));
  else if (site !== NONE) words.push(buffer === NONE ? "at" : "from", lineOf(table, site));
  const nanoseconds = events.nanoseconds[at];
  if (nanoseconds !== NONE) words.push(`(${THREE_DIGITS.format(nanoseconds / 1e6)} ms)`);
  return words.filter(Boolean).join(" ");
}

/**
 * @param {Table} table
 * @param {number} moment
 */
export function phaseText({ events }, moment) {
  const phase = events.phase[moment - 1] ?? Phase.none;
  return ["", "the forward pass", "the backward pass", "the update"][phase];
}

/** @param {Table} table */
export function traceText({ source, device, budget }) {
  if (source === "pytorch") return `PyTorch snapshot of ${device}`;
  const limit = budget === NONE ? "" : `, budget ${size(budget)}`;
  return `${source === "run" ? "Run" : "Plan"} on ${device}${limit}`;
}
