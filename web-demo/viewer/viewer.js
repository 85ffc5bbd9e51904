// The viewer of one trace: it keeps the state, and tells each part what changed.

import { Charts } from "./charts.js";
import { Comparison } from "./comparison.js";
import { Details } from "./details.js";
import { el, radios } from "./dom.js";
import { Findings } from "./findings.js";
import { Grouping, search } from "./groups.js";
import { HolderList } from "./holders.js";
import { NONE } from "./table.js";

/**
 * @typedef {object} State
 * @property {string} name
 * @property {import("./memory.js").Memory} memory
 * @property {import("./comparison.js").Named} [other] The trace to compare with.
 * @property {Grouping} grouping
 * @property {Uint8Array} [matches] For each value, whether the search finds it.
 * @property {number} moment
 * @property {number} chosen A value, or `NONE`.
 */

const KEYS = [
  ["← →", "move the moment; with Shift, pan"],
  ["+ −", "zoom"],
  ["[ ] ↑ ↓", "zoom and pan addresses"],
  ["0", "show all"],
  ["P", "peak"],
  ["/", "search"],
  ["Esc", "close"],
];

export class Viewer {
  /** @type {State | undefined} */
  #state;
  /** @type {import("./groups.js").GroupBy} */
  #groupBy = "role";
  /** @param {Partial<State>} changes */
  #change = (changes) => this.#state && this.#set({ ...this.#state, ...changes });
  #findings = new Findings(this.#change);
  #charts = new Charts(this.#change);
  #holders = new HolderList(this.#change);
  #details;
  #comparison;
  #query = el("input", {
    type: "search",
    placeholder: "Search",
    ariaLabel: "Search names, lines, scopes and shapes",
    title: "Names, lines, scopes, shapes and roles (/)",
    oninput: () =>
      this.#state && this.#change({ matches: search(this.#state.memory.table, this.#query.value) }),
  });

  /** @param {{ sourceText?: import("./details.js").SourceText, listDifferences?: boolean }} [options] */
  constructor({ sourceText, listDifferences = true } = {}) {
    this.#details = new Details(this.#change, sourceText);
    this.#comparison = new Comparison(listDifferences);
    const groupBy = radios(
      "Group by",
      { role: "Role", scope: "Scope", line: "Line" },
      this.#groupBy,
      (by) => {
        this.#groupBy = by;
        if (this.#state) this.#change({ grouping: new Grouping(this.#state.memory, by) });
      },
    );
    const keys = KEYS.map(([key, effect]) => el("span", {}, el("kbd", {}, key), ` ${effect}`));
    this.element = el(
      "div",
      { className: "viewer", hidden: true },
      this.#comparison.element,
      this.#findings.element,
      this.#charts.element,
      el(
        "div",
        "side",
        el("div", "filters", groupBy, this.#query),
        this.#holders.element,
        this.#details.element,
      ),
      el("p", "keys", "With a chart in focus: ", ...keys),
    );
    addEventListener("keydown", (event) => this.element.checkVisibility() && this.#press(event));
  }

  /**
   * @param {import("./comparison.js").Named} trace
   * @param {import("./comparison.js").Named} [other]
   */
  show({ name, memory }, other) {
    this.element.hidden = false;
    if (memory === this.#state?.memory) return this.#change({ name, other });
    const [grouping, matches] = [
      new Grouping(memory, this.#groupBy),
      search(memory.table, this.#query.value),
    ];
    this.#set({ name, memory, other, grouping, matches, moment: memory.peak, chosen: NONE });
  }

  /** @param {State} state */
  #set(state) {
    const before = this.#state;
    this.#state = state;
    /** @param {(keyof State)[]} keys */
    const changed = (...keys) => keys.some((key) => state[key] !== before?.[key]);
    this.#charts.show(state, changed);
    if (changed("memory")) this.#findings.show(state);
    if (changed("grouping", "other")) this.#comparison.show(state);
    if (changed("grouping", "matches", "moment")) this.#holders.show(state);
    if (changed("memory", "chosen")) {
      this.#holders.mark(state.chosen);
      this.#details.show(state);
      this.#details.element.scrollIntoView({ block: "nearest" });
    }
  }

  /** @param {KeyboardEvent} event */
  #press(event) {
    if (event.target === this.#query) return;
    if (event.key === "Escape") this.#change({ chosen: NONE });
    if (event.key === "/") {
      event.preventDefault();
      this.#query.focus();
    }
  }
}
