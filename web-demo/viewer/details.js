// Everything about the chosen tensor: what it is, where it comes from, who needs it, and its life.

import { button, el, fill, firstOf, link, swatch } from "./dom.js";
import { ROLE_COLOURS } from "./groups.js";
import { Arrival, Departure, Kind, NONE } from "./table.js";
import { ROLE_NAMES, count, lineOf, operatorText, size, valueText } from "./words.js";

/** @typedef {import("./viewer.js").State} State */
/** @typedef {import("./memory.js").Memory} Memory */
/** @typedef {(file: string, line: number) => string | undefined} SourceText */

const LISTED_CHANGES = 6;

/**
 * What happened to a value, in order.
 * @param {Memory} memory
 * @param {number[]} stays
 */
function history({ table, inTier, isPyTorch }, stays) {
  const { buffers, events } = table;
  const arrivals = {
    [Arrival.computed]: isPyTorch ? "allocated" : "computed",
    [Arrival.recomputed]: "recomputed",
    [Arrival.moved]: "fetched from the tier",
    [Arrival.existing]: "already there",
  };
  const departures = {
    [Departure.freed]: "freed",
    [Departure.dropped]: "dropped",
    [Departure.offloaded]: "left the device",
    [Departure.kept]: "still there",
  };
  /** @type {(stay: number, moment: number, what: string) => { moment: number, what: string, piece: number }} */
  const change = (stay, moment, what) => ({ moment, what, piece: buffers.piece[stay] });
  const changes = stays.flatMap((stay) => {
    const [start, end, arrival] = [buffers.start[stay], buffers.end[stay], buffers.arrival[stay]];
    if (inTier[stay])
      return arrival === Arrival.existing ? [change(stay, start, "already in the tier")] : [];
    const freer = isPyTorch && events.buffer[end - 1] === stay ? events.site[end - 1] : NONE;
    const fate =
      departures[buffers.departure[stay]] + (freer === NONE ? "" : ` by ${lineOf(table, freer)}`);
    return [change(stay, start, arrivals[arrival]), change(stay, end, fate)];
  });
  const own = new Set(stays);
  events.kind.forEach((kind, at) => {
    const stay = events.buffer[at];
    if (kind === Kind.store && own.has(stay))
      changes.push(change(stay, at + 1, "copied to the tier"));
  });
  return changes.sort((a, b) => a.moment - b.moment);
}

/**
 * How often each thing happened, for a life that is too long to read.
 * @param {{ what: string }[]} changes
 */
function tally(changes) {
  /** @type {Map<string, number>} */
  const times = new Map();
  for (const { what } of changes) times.set(what, (times.get(what) ?? 0) + 1);
  return [...times].map(([what, number]) => `${count(number)}\u00a0×\u00a0${what}`).join(", ");
}

/**
 * Makes one entry of the pieces that meet the same fate at the same moment.
 * @param {ReturnType<typeof history>} changes
 * @param {boolean} isCut Whether the value has several pieces.
 */
function entries(changes, isCut) {
  /** @type {Map<string, typeof changes>} */
  const together = new Map();
  for (const change of changes) {
    const key = `${change.moment} ${change.what}`;
    if (!together.get(key)?.push(change)) together.set(key, [change]);
  }
  return [...together.values()].map(({ 0: { moment, what, piece }, length }) => {
    const subject = length > 1 ? `${count(length)} pieces ` : `piece ${piece + 1} `;
    return { moment, text: isCut ? subject + what : what };
  });
}

export class Details {
  element = el("section", {
    className: "card details",
    hidden: true,
    ariaLabel: "The chosen tensor",
  });
  #change;
  #sourceText;

  /**
   * @param {(changes: Partial<State>) => void} change
   * @param {SourceText} [sourceText]
   */
  constructor(change, sourceText) {
    this.#change = change;
    this.#sourceText = sourceText;
  }

  /** @param {State} state */
  show({ memory, chosen }) {
    this.element.hidden = chosen === NONE;
    if (chosen === NONE) return;
    const { table } = memory;
    const { values, texts, buffers, events, kernels } = table;
    const [stays, uses] = [memory.staysOf(chosen), memory.usesOf(chosen)];
    const pieces = new Map(stays.map((at) => [buffers.piece[at], buffers.bytes[at]]));
    const bytes = [...pieces.values()].reduce((sum, piece) => sum + piece, 0);
    const made = stays.find((at) => !memory.inTier[at] && buffers.arrival[at] === Arrival.computed);
    const kernel = made === undefined ? undefined : kernels[events.kernel[buffers.start[made] - 1]];
    const fused = new Set(kernel?.operators.map((operator) => table.operators[operator].name));
    const [role, site] = [values.role[chosen], values.site[chosen]];

    /** @type {(what: string, moment: number, prefix?: string) => HTMLElement} */
    const timed = (what, moment, prefix = "") => {
      const go = () => this.#change({ moment: Math.min(moment, table.moments - 1) });
      const when = moment < table.moments ? `event ${count(moment)}` : "the end";
      return el("li", {}, el("span", {}, what), link(go, prefix, when));
    };
    const needs = firstOf(uses.toReversed(), 4, ({ operator, last }) =>
      timed(operatorText(table, operator), last, "until "),
    );
    const [changes, isCut] = [history(memory, stays), pieces.size > 1];
    const listed = entries(changes, isCut);
    const life = firstOf(listed, LISTED_CHANGES, ({ moment, text }) => timed(text, moment));
    if (listed.length > LISTED_CHANGES) life.unshift(el("li", "muted", tally(changes)));
    /** @type {[string, import("./dom.js").Child][]} */
    const facts = [
      ["Size", `${size(bytes)}${isCut ? `, in ${count(pieces.size)} pieces` : ""}`],
      ["Shape", texts[values.type[chosen]]],
      ["Role", el("span", {}, swatch(ROLE_COLOURS[role]), ROLE_NAMES[role])],
      ["Line", site !== NONE && this.#line(table, site)],
      ["Scope", table.sites[site]?.scope],
      ["Made by", [...fused].join(", ")],
      ["Why", texts[values.reason[chosen]]],
      ["Needed by", needs.length > 0 && el("ul", "timed", ...needs)],
      ["Life", el("ul", "timed", ...life)],
      ["Called from", this.#callers(table, site)],
    ];
    const close = button("✕", () => this.#change({ chosen: NONE }), "Close (Esc)");
    fill(
      this.element,
      el("h3", {}, el("span", "name", valueText(table, chosen)), el("span", "tools", close)),
      el(
        "dl",
        {},
        ...facts.flatMap(([name, fact]) => (fact ? [el("dt", {}, name), el("dd", {}, fact)] : [])),
      ),
    );
  }

  /**
   * @param {import("./table.js").Table} table
   * @param {number} site
   */
  #line(table, site) {
    const { file, line, backward, function: name } = table.sites[site];
    const text = this.#sourceText?.(file, line);
    return el(
      "div",
      {},
      backward && "backward of ",
      el("code", {}, line ? `${file}:${line}` : file),
      name && ` in ${name}`,
      text && el("pre", {}, text.trim()),
    );
  }

  /**
   * @param {import("./table.js").Table} table
   * @param {number} site
   */
  #callers(table, site) {
    const callers = [];
    for (let at = table.sites[site]?.caller ?? NONE; at !== NONE; at = table.sites[at].caller)
      callers.push(at);
    /** @param {number} at */
    const caller = (at) => {
      const { file, function: name } = table.sites[at];
      return el("li", { title: file }, el("code", {}, lineOf(table, at)), name && ` in ${name}`);
    };
    return callers.length > 0 && el("ul", {}, ...firstOf(callers, 4, caller));
  }
}
