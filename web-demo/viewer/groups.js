// Sorting values into groups, by role, scope or line, and finding those that match a search.

import { byWeight } from "./memory.js";
import { profiles } from "./series.js";
import { NONE, Role } from "./table.js";
import { ROLE_NAMES, lineOf } from "./words.js";

/** @typedef {import("./memory.js").Memory} Memory */
/** @typedef {import("./memory.js").Holder} Holder */
/** @typedef {"role" | "scope" | "line"} GroupBy */
/** @typedef {{ label: string, colour: string, series: import("./series.js").Series }} Band */
/**
 * One step from the list's root towards a value. Lines of one name in two folders differ in `key`.
 * @typedef {{ key: string, label: string, site?: number }} Branch
 * @typedef {Branch & Omit<Holder, "value"> & { holders: Holder[] }} Group
 */

export const ROLE_COLOURS = Object.keys(Role);

/** The roles' colours serve for scopes and lines too, in an order that keeps neighbours apart. */
const GROUP_COLOURS = [
  "weight",
  "activation",
  "input",
  "gradient",
  "optimizer",
  "seventh",
  "scratch",
];

export class Grouping {
  /**
   * For each value, its position among `legend`.
   * @type {Uint8Array}
   */
  bandOf;
  /** @type {{ key: string, label: string, colour: string }[]} */
  legend;
  #commonScopes = 0;

  /**
   * @param {Memory} memory
   * @param {GroupBy} by
   */
  constructor(memory, by) {
    this.memory = memory;
    this.by = by;
    const { values, sites } = memory.table;
    if (by === "role") {
      this.bandOf = values.role;
      this.legend = ROLE_NAMES.map((label, at) => ({
        key: label,
        label,
        colour: ROLE_COLOURS[at],
      }));
      return;
    }
    const scopes = Array.from(new Set(values.site), (site) => sites[site]?.scope);
    this.#commonScopes = sharedDepth(scopes.filter(Boolean));
    const roots = [NONE, ...sites.keys()].map((site) => this.#sitePath(site)[0]);
    const largest = this.#largest(roots);
    this.legend = [
      ...largest.map(({ key, label }, at) => ({ key, label, colour: GROUP_COLOURS[at] })),
      { key: "", label: by === "line" ? "other lines" : "other scopes", colour: "unknown" },
    ];
    const bands = roots.map(({ key }) => largest.findIndex((root) => root.key === key));
    this.bandOf = values.role.map((_, value) => {
      const band = bands[values.site[value] + 1];
      return band < 0 ? largest.length : band;
    });
  }

  /**
   * The groups that get a colour: the largest at the peak and over the whole trace, equally weighted.
   * @param {Branch[]} roots By site, after that of no site.
   */
  #largest(roots) {
    const { table, inTier, peak } = this.memory;
    const { value, bytes, start, end } = table.buffers;
    const weights = new Float64Array(roots.length);
    for (let at = 0; at < value.length; at++) {
      const presence =
        (end[at] - start[at]) / table.moments + Number(start[at] <= peak && peak < end[at]);
      if (!inTier[at]) weights[table.values.site[value[at]] + 1] += bytes[at] * presence;
    }
    /** @type {Map<string, Branch & { weight: number }>} */
    const groups = new Map();
    roots.forEach((root, at) =>
      groups.set(root.key, { ...root, weight: (groups.get(root.key)?.weight ?? 0) + weights[at] }),
    );
    const sorted = [...groups.values()].sort((a, b) => b.weight - a.weight);
    return sorted.filter(({ weight }) => weight > 0).slice(0, GROUP_COLOURS.length);
  }

  /**
   * @param {number} site
   * @returns {Branch[]}
   */
  #sitePath(site) {
    const { table } = this.memory;
    const [label, { file = "", scope = "" } = {}] = [lineOf(table, site), table.sites[site]];
    const line = { key: `${file}\n${label}`, label, site };
    if (this.by !== "scope") return [line];
    const all = scope ? splitScope(scope) : ["outside any scope"];
    const scopes = all.slice(Math.min(this.#commonScopes, all.length - 1));
    return [...scopes.map((name) => ({ key: name, label: name })), line];
  }

  /** @param {number} value */
  path(value) {
    const { values } = this.memory.table;
    const path = this.#sitePath(values.site[value]);
    return this.by === "role" ? [this.legend[values.role[value]], ...path] : path;
  }

  /**
   * Divides holders by the branch that each takes at one depth, largest first.
   * @param {Holder[]} holders
   * @param {number} depth
   */
  split(holders, depth) {
    /** @type {Map<string, Group>} */
    const groups = new Map();
    for (const holder of holders) {
      const branch = this.path(holder.value)[depth];
      const group = groups.get(branch.key) ?? {
        ...branch,
        holders: [],
        bytes: 0,
        dropped: 0,
        offloaded: 0,
      };
      group.holders.push(holder);
      group.bytes += holder.bytes;
      group.dropped += holder.dropped;
      group.offloaded += holder.offloaded;
      groups.set(branch.key, group);
    }
    return [...groups.values()].sort(byWeight);
  }

  /** @param {number} value */
  colour(value) {
    return this.legend[this.bandOf[value]].colour;
  }

  /**
   * The bands of a chart from the bottom up: the chosen value, the groups, and what a search leaves out.
   * @param {{ tier?: boolean, matches?: Uint8Array, chosen?: number }} [options]
   * @returns {Band[]}
   */
  bands({ tier = false, matches, chosen = NONE } = {}) {
    const { table, inTier } = this.memory;
    const legend = [
      { label: "chosen", colour: "chosen" },
      ...this.legend,
      { label: "no match", colour: "unmatched" },
    ];
    const series = profiles(table.buffers, table.moments, (buffer) => {
      const value = table.buffers.value[buffer];
      if (inTier[buffer] !== Number(tier)) return NONE;
      if (value === chosen) return 0;
      return matches && !matches[value] ? legend.length - 1 : this.bandOf[value] + 1;
    });
    return series.flatMap((series, at) => (series ? [{ ...legend[at], series }] : []));
  }
}

/**
 * A slash after `<` closes a tag in a name, and joins no scopes.
 * @param {string} scope
 */
function splitScope(scope) {
  return scope.split(/(?<!<)\//);
}

/**
 * How many outer scopes all of these share.
 * @param {string[]} scopes
 */
function sharedDepth(scopes) {
  const paths = [...new Set(scopes)].map(splitScope);
  /** @param {number} depth */
  const isShared = (depth) =>
    paths.every((path) => path.length > depth && path[depth] === paths[0][depth]);
  let depth = 0;
  while (paths.length > 1 && isShared(depth)) depth++;
  return depth;
}

/**
 * For each value, 1 if every word is in its name, shape, role, line, function or scope.
 * @param {import("./table.js").Table} table
 * @param {string} query
 */
export function search({ values, sites, texts }, query) {
  const words = query.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return undefined;
  const matches = new Uint8Array(values.role.length).fill(1);
  const places = sites.map((site) => `${site.file}:${site.line} ${site.function} ${site.scope}`);
  for (const word of words) {
    const [inSite, inText, inRole] = [places, texts, ROLE_NAMES].map((list) =>
      list.map((text) => text.toLowerCase().includes(word)),
    );
    for (let at = 0; at < matches.length; at++) {
      const named = inText[values.name[at]] || inText[values.type[at]];
      if (!named && !inSite[values.site[at]] && !inRole[values.role[at]]) matches[at] = 0;
    }
  }
  return matches;
}
