// Everything about the chosen tensor: what it is, where it comes from, who needs it, and its life.

import { button, el, fill, firstOf, link, swatch } from "./dom.js";
import { ROLE_COLOURS } from "./groups.js";
import { Arrival, Departure, NONE } from "./table.js";
import { ROLE_NAMES, count, counted, lineOf, operatorText, size, valueText } from "./words.js";

/** @typedef {import("./viewer.js").State} State */
/** @typedef {import("./memory.js").Memory} Memory */
/** @typedef {(file: string, line: number) => string | undefined} SourceText */

/**
 * What happened to a value, in order. Pieces that meet one fate in a row make one entry.
 * @param {Memory} memory
 * @param {number[]} stays
 */
function history({ table, inTier, isPyTorch }, stays) {
  const { start, end, bytes, arrival, departure } = table.buffers;
  /** @param {number} stay */
  const freer = (stay) => {
    const site =
      isPyTorch && departure[stay] === Departure.freed ? table.events.site[end[stay] - 1] : NONE;
    return table.sites[site] ? ` by ${lineOf(table, site)}` : "";
  };
  const arrivals = {
    [Arrival.computed]: isPyTorch ? "allocated" : "computed",
    [Arrival.recomputed]: "recomputed",
    [Arrival.moved]: "fetched from the tier",
    [Arrival.existing]: "already there",
  };
  const departures = {
    [Departure.freed]: "freed",
    [Departure.dropped]: "dropped, to be recomputed",
    [Departure.offloaded]: "left the device for the tier",
    [Departure.kept]: "still there",
  };
  const changes = stays.flatMap((stay) => {
    const came = {
      moment: start[stay],
      what: arrivals[arrival[stay]],
      bytes: bytes[stay],
      pieces: 1,
    };
    if (!inTier[stay])
      return [
        came,
        { ...came, moment: end[stay], what: departures[departure[stay]] + freer(stay) },
      ];
    return [
      {
        ...came,
        what: arrival[stay] === Arrival.existing ? "already in the tier" : "copied to the tier",
      },
    ];
  });
  /** @type {typeof changes} */
  const merged = [];
  for (const change of changes.sort((a, b) => a.moment - b.moment)) {
    const last = merged.at(-1);
    if (last?.what !== change.what) merged.push(change);
    else Object.assign(last, { bytes: last.bytes + change.bytes, pieces: last.pieces + 1 });
  }
  return merged;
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
    const pieces = new Map(
      stays.filter((at) => !memory.inTier[at]).map((at) => [buffers.piece[at], buffers.bytes[at]]),
    );
    const bytes = [...pieces.values()].reduce((sum, piece) => sum + piece, 0);
    const made = stays.find((at) => !memory.inTier[at] && buffers.arrival[at] === Arrival.computed);
    const kernel = made === undefined ? undefined : kernels[events.kernel[buffers.start[made] - 1]];
    const fused = new Set(kernel?.operators.map((operator) => table.operators[operator].name));
    const [role, site] = [values.role[chosen], values.site[chosen]];

    /** @type {(moment: number, ...text: string[]) => HTMLElement} */
    const at = (moment, ...text) => {
      const go = () => this.#change({ moment: Math.min(moment, table.moments - 1) });
      return el(
        "li",
        {},
        el("span", {}, ...text),
        link(go, moment < table.moments ? `event ${count(moment)}` : "the end"),
      );
    };
    const needs = firstOf(uses.toReversed(), 4, ({ operator, last }) =>
      at(last, operatorText(table, operator), ", until"),
    );
    const life = firstOf(history(memory, stays), 10, ({ moment, what, bytes, pieces: moved }) =>
      at(moment, what, pieces.size > 1 ? ` (${counted(moved, "piece")}, ${size(bytes)})` : ""),
    );
    /** @type {[string, import("./dom.js").Child][]} */
    const facts = [
      ["Size", `${size(bytes)}${pieces.size > 1 ? `, in ${count(pieces.size)} pieces` : ""}`],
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
    return (
      callers.length > 0 &&
      el("ul", {}, ...firstOf(callers, 4, (at) => el("li", {}, this.#line(table, at))))
    );
  }
}
