// The list of what is in memory at the chosen moment.

import { el, fill, firstOf, link, swatch } from "./dom.js";
import { profile } from "./series.js";
import { NONE } from "./table.js";
import { count, counted, eventText, percent, size, valueText } from "./words.js";

/** @typedef {import("./viewer.js").State} State */
/** @typedef {import("./groups.js").Group} Group */
/** @typedef {import("./memory.js").Holder} Holder */

export class HolderList {
  element = el("section", "card holders");
  /**
   * The groups that the user has opened or closed, which stay so from moment to moment.
   * @type {Map<string, boolean>}
   */
  #toggled = new Map();
  #change;

  /** @param {(changes: Partial<State>) => void} change */
  constructor(change) {
    this.#change = change;
  }

  /** @param {State} state */
  show(state) {
    const { memory, moment, matches } = state;
    const holders = memory.holders(moment).filter(({ value }) => !matches || matches[value]);
    const { free, largest } = memory.gaps(moment);
    const when = moment === memory.peak ? "the peak" : `event ${count(moment)}`;
    fill(
      this.element,
      el("h3", {}, `Held at ${when}`, el("b", "tools", size(memory.used.bytes[moment]))),
      el("p", "muted", eventText(memory.table, moment)),
      matches && this.#found(state, matches, holders),
      el("ul", "tree", ...this.#groups(state, holders, "", 0)),
      free > 0 &&
        el(
          "p",
          "muted gaps",
          memory.isPyTorch && "Fragmentation: ",
          `${size(free)} more is reserved but holds nothing, ${percent(free, memory.reserved.bytes[moment])} of`,
          ` ${size(memory.reserved.bytes[moment])}. Its longest stretch is ${size(largest)}.`,
        ),
    );
  }

  /** @param {number} chosen */
  mark(chosen) {
    for (const row of this.element.querySelectorAll("button")) {
      if (row.dataset.value) row.ariaPressed = String(row.dataset.value === String(chosen));
    }
  }

  /**
   * @param {State} state
   * @param {Uint8Array} matches
   * @param {Holder[]} holders
   */
  #found({ memory: { table, inTier } }, matches, holders) {
    if (!matches.includes(1)) return el("p", "found", "Nothing in the trace matches.");
    const bytes = holders.reduce((sum, holder) => sum + holder.bytes, 0);
    const goToMost = () => {
      const { buffers, moments } = table;
      const matching = profile(
        buffers,
        moments,
        (at) => !inTier[at] && matches[buffers.value[at]] === 1,
      );
      this.#change({ moment: matching.peakIn() });
    };
    const summary = `Matches here: ${counted(holders.length, "tensor")}, ${size(bytes)}. `;
    return el("p", "found", summary, link(goToMost, "Go to where they hold most"));
  }

  /**
   * @param {State} state
   * @param {Holder[]} holders
   * @param {string} parent
   * @param {number} depth
   * @returns {HTMLElement[]}
   */
  #groups(state, holders, parent, depth) {
    const groups = state.grouping.split(holders, depth);
    return firstOf(
      groups,
      depth ? 3 : 12,
      (group) => this.#group(state, group, parent, depth),
      remainder,
    );
  }

  /**
   * @param {State} state
   * @param {Group} group
   * @param {string} parent
   * @param {number} depth
   */
  #group(state, group, parent, depth) {
    const { holders, label, site } = group;
    const isLine = site !== undefined;
    if (isLine && holders.length === 1) return this.#tensor(state, holders[0], label);
    const key = `${parent}\n${group.key}`;
    const children = el("ul");
    /** @param {boolean} isOpen */
    const setOpen = (isOpen) => {
      row.ariaExpanded = String(isOpen);
      if (!isOpen) fill(children);
      else if (isLine)
        fill(children, ...firstOf(holders, 6, (holder) => this.#tensor(state, holder), remainder));
      else fill(children, ...this.#groups(state, holders, key, depth + 1));
    };
    const where = isLine && site !== NONE ? state.memory.table.sites[site] : undefined;
    const note = [where?.line && where.function, counted(holders.length, "tensor")]
      .filter(Boolean)
      .join(" · ");
    const row = holderRow(state, group, holders[0].value, label, note, depth === 0);

    row.onclick = () => {
      this.#toggled.set(key, row.ariaExpanded !== "true");
      setOpen(row.ariaExpanded !== "true");
    };
    const isLarge = group.bytes >= state.memory.used.bytes[state.moment] / 20;
    setOpen(this.#toggled.get(key) ?? (depth === 0 && !isLine && isLarge));
    return el("li", {}, row, children);
  }

  /**
   * @param {State} state
   * @param {Holder} holder
   * @param {string} [line] Given if the tensor stands for its whole line.
   */
  #tensor(state, holder, line) {
    const { table } = state.memory;
    const { value } = holder;
    const [text, type] = [valueText(table, value), table.texts[table.values.type[value]]];
    const row = holderRow(
      state,
      holder,
      value,
      line ?? text,
      line ? text : type === text ? "" : type,
      false,
    );
    row.dataset.value = String(value);
    row.ariaPressed = String(value === state.chosen);
    row.onclick = () => this.#change({ chosen: value });
    return el("li", {}, row);
  }
}

/** @param {{ bytes: number }[]} rest */
function remainder(rest) {
  return `${count(rest.length)} more, ${size(rest.reduce((sum, { bytes }) => sum + bytes, 0))}`;
}

/**
 * @param {State} state
 * @param {Omit<Holder, "value">} sizes
 * @param {number} value Gives the colour.
 * @param {string} label
 * @param {string} note
 * @param {boolean} isTop
 */
function holderRow(
  { memory, moment, grouping },
  { bytes, dropped, offloaded },
  value,
  label,
  note,
  isTop,
) {
  const [total, colour] = [memory.used.bytes[moment], grouping.colour(value)];
  const away = [dropped && `${size(dropped)} dropped`, offloaded && `${size(offloaded)} offloaded`];
  const elsewhere = away.filter(Boolean).join(", ");
  const style = `--share: ${(100 * bytes) / (total || 1)}%; --colour: var(--${colour})`;
  return el(
    "button",
    { type: "button", className: "row", style, title: `${label} ${note}` },
    el(
      "span",
      "what",
      isTop && swatch(colour),
      el("span", "name", label),
      el("small", {}, " ", note),
      elsewhere !== "" && el("small", "away", `+ ${elsewhere}`),
    ),
    el("b", {}, size(bytes)),
    el("small", "share", percent(bytes, total)),
  );
}
