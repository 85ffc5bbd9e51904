// Bytes over time, stacked in bands, with the budget and the peak.

import { Plot, colour, ticks } from "./plot.js";
import { NONE } from "./table.js";
import { size } from "./words.js";

/**
 * @typedef {object} Stack
 * @property {import("./memory.js").Memory} memory
 * @property {import("./groups.js").Band[]} bands
 * @property {boolean} [tier] Whether the bands are those of the offload tier.
 * @property {number} [ceiling] Fixes the scale, for charts that are side by side.
 */

/** A budget this many times the peak would flatten the chart, so it is left out. */
const FARTHEST_BUDGET = 2.5;

/**
 * What a chart shows behind its bands.
 * @param {import("./memory.js").Memory} memory
 */
export function backdropOf({ staging }) {
  const reserved = { label: "reserved but empty", colour: "reserved" };
  return staging.maxIn()
    ? [reserved, { label: "transfer buffers", colour: "staging" }]
    : [reserved];
}

export class StackChart extends Plot {
  /** @type {Stack | undefined} */
  stack;
  cursor = NONE;
  #ceiling = 1;
  #top = 0;

  /** @param {number} bytes */
  #y(bytes) {
    const floor = this.height - 7;
    return floor - (bytes / this.#ceiling) * (floor - this.#top);
  }

  /** @override */
  draw() {
    if (!this.stack) return;
    const { memory, bands, tier, ceiling } = this.stack;
    const total = tier ? memory.offloaded : memory.used;
    const highest = Math.max(total.maxIn(), tier ? 0 : memory.reserved.maxIn(), 1);
    const { budget } = memory.table;
    const hasBudget = !tier && budget !== NONE && budget <= (ceiling ?? highest * FARTHEST_BUDGET);
    this.#ceiling = ceiling ?? Math.max(highest, hasBudget ? budget : 0);
    this.#top = tier ? 8 : 24;

    for (const bytes of ticks({ from: 0, to: this.#ceiling }, this.height / 36, 2)) {
      this.box("rule", this.left, Math.round(this.#y(bytes)), this.width, 1);
      this.label(bytes ? size(bytes) : "0", this.left - 8, this.#y(bytes), { align: "right" });
    }

    // Each column shows its fullest moment, so no peak is lost between pixels.
    const columns = this.columns();
    const moments = columns.map(({ from, to }) => total.peakIn(from, to));
    if (!tier) {
      const reserved = columns.map(({ from, to }) => memory.reserved.maxIn(from, to));
      this.#area(columns, reserved, "staging");
      this.#area(
        columns,
        reserved.map((bytes, n) => bytes - memory.staging.bytes[moments[n]]),
        "reserved",
      );
    }
    const heights = moments.map((moment) => total.bytes[moment]);
    for (const band of bands.toReversed()) {
      this.#area(columns, heights, band.colour);
      moments.forEach((moment, n) => (heights[n] -= band.series.bytes[moment]));
    }

    if (this.cursor !== NONE) this.rule(this.cursor + 0.5, "ink", tier ? 0 : this.#top - 6);
    if (hasBudget) this.#markBudget(memory);
    if (!tier) this.#markPeak(memory, hasBudget ? this.#y(budget) : -Infinity);
  }

  /**
   * @param {import("./plot.js").Column[]} columns
   * @param {number[]} heights
   * @param {string} ink
   */
  #area(columns, heights, ink) {
    // Rectangles on whole pixels are several times quicker to fill than one jagged path.
    const { pen } = this;
    /** @param {number} length */
    const snap = (length) => Math.round(length * devicePixelRatio) / devicePixelRatio;
    const floor = snap(this.#y(0));
    pen.fillStyle = colour(ink);
    for (let n = 0; n < columns.length;) {
      const [left, top] = [snap(columns[n].left), snap(this.#y(heights[n]))];
      while (++n < columns.length && snap(this.#y(heights[n])) === top);
      pen.fillRect(left, top, snap(columns[n - 1].right) - left, floor - top);
    }
  }

  /** @param {import("./memory.js").Memory} memory */
  #markBudget({ table, peak, isPyTorch }) {
    const y = this.#y(table.budget);
    for (let x = this.left; x < this.width; x += 10) this.box("alert", x, y - 1, 6, 2);
    const text = `${isPyTorch ? "device limit" : "budget"} ${size(table.budget)}`;
    const isPeakOnTheRight = this.fraction(this.x(peak)) > 0.5;
    const [x, align] = isPeakOnTheRight ? [this.left + 4, "left"] : [this.width - 4, "right"];
    this.label(text, x, y - 11, {
      align: /** @type {CanvasTextAlign} */ (align),
      ink: "alert",
      halo: true,
    });
  }

  /**
   * @param {import("./memory.js").Memory} memory
   * @param {number} budgetY The label keeps off that line.
   */
  #markPeak({ used, peak }, budgetY) {
    const { pen } = this;
    const [x, y] = [this.x(peak + 0.5), this.#y(used.bytes[peak])];
    if (x < this.left || x > this.width) return;
    const text = `peak: ${size(used.bytes[peak])} in use`;
    const half = pen.measureText(text).width / 2 + 4;
    const centre = Math.max(this.left + half, Math.min(this.width - half, x));
    const above = Math.abs(y - 16 - budgetY) < 10 ? Math.min(y - 16, budgetY - 11) : y - 16;
    this.label(text, centre, above, { align: "center", ink: "ink", halo: true });
    pen.fill(new Path2D(`M${x} ${y}l-5 -8h10z`));
  }
}
