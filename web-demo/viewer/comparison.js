// Two traces side by side on one scale, and how their peaks differ group by group.

import { el, fill, legendItems, swatch } from "./dom.js";
import { Grouping } from "./groups.js";
import { StackChart, backdropOf } from "./stack.js";
import { size } from "./words.js";

/** @typedef {{ name: string, memory: import("./memory.js").Memory }} Named */

const LISTED_GROUPS = 12;

export class Comparison {
  #charts = [0, 1].map(() => new StackChart("twin", "Memory on the device, by role"));
  #captions = [el("figcaption"), el("figcaption")];
  #legend = el("ul", "legend");
  #table = el("table");
  #differences = el("details", {}, el("summary", {}, "What differs at the two peaks"), this.#table);
  element = el(
    "section",
    { className: "card comparison", hidden: true },
    ...this.#charts.map(({ canvas }, side) => el("figure", {}, this.#captions[side], canvas)),
    this.#legend,
    this.#differences,
  );

  /** @param {boolean} isOpen Whether the table of differences starts open. */
  constructor(isOpen) {
    this.#differences.open = isOpen;
  }

  /** @param {import("./viewer.js").State} state */
  show({ name, memory, other, grouping: { by } }) {
    this.element.hidden = !other;
    if (!other) return;
    const sides = [other, { name, memory }];
    const ceiling = Math.max(
      ...sides.flatMap(({ memory }) => [memory.reserved.maxIn(), memory.used.maxIn(), 1]),
    );
    sides.forEach(({ name, memory }, side) => {
      const chart = this.#charts[side];
      chart.stack = { memory, bands: new Grouping(memory, "role").bands(), ceiling };
      chart.range = { from: 0, to: memory.table.moments };
      chart.repaint();
      fill(this.#captions[side], el("span", "name", name), el("b", {}, size(memory.peakBytes)));
    });
    const bands = this.#charts.flatMap(({ stack }) => stack?.bands ?? []);
    fill(this.#legend, ...legendItems([...bands, ...backdropOf(memory)]));
    this.#tabulate(sides, by);
  }

  /**
   * @param {Named[]} sides
   * @param {import("./groups.js").GroupBy} by
   */
  #tabulate(sides, by) {
    /** @type {Map<string, { label: string, colour?: string, bytes: number[] }>} */
    const rows = new Map();
    sides.forEach(({ memory }, side) => {
      const grouping = new Grouping(memory, by);
      for (const { key, label, bytes, holders } of grouping.split(memory.holders(memory.peak), 0)) {
        const colour = by === "role" ? grouping.colour(holders[0].value) : undefined;
        const row = rows.get(key) ?? { label, colour, bytes: [0, 0] };
        row.bytes[side] = bytes;
        rows.set(key, row);
      }
    });
    /** @param {number[]} bytes */
    const change = ([before, after]) => after - before;
    const sorted = [...rows.values()].sort(
      (a, b) => Math.abs(change(b.bytes)) - Math.abs(change(a.bytes)),
    );
    const total = {
      label: "all in use",
      colour: undefined,
      bytes: sides.map(({ memory }) => memory.used.maxIn()),
    };
    fill(
      this.#table,
      el(
        "tr",
        {},
        ...[by, ...sides.map(({ name }) => name), "change"].map((text) => el("th", {}, text)),
      ),
      ...[...sorted.slice(0, LISTED_GROUPS), total].map(({ label, colour, bytes }) =>
        el(
          "tr",
          {},
          el("td", {}, colour && swatch(colour), label),
          ...bytes.map((each) => el("td", {}, size(each))),
          el("td", {}, ["−", "", "+"][Math.sign(change(bytes)) + 1], size(Math.abs(change(bytes)))),
        ),
      ),
    );
  }
}
