// A canvas whose horizontal axis is a range of moments. All charts of a viewer line up through it.

import { darkSystem, el } from "./dom.js";

/** @typedef {{ from: number, to: number }} Range Fractions of a moment count. */
/** @typedef {{ left: number, right: number, from: number, to: number }} Column */

/** @type {Map<string, string>} */
const colours = new Map();
darkSystem.addEventListener("change", () => colours.clear());

/**
 * A colour of the style sheet as `rgb(…)`, in the current theme.
 * @param {string} name
 */
export function colour(name) {
  if (!colours.has(name)) {
    const probe = document.body.appendChild(el("span", { style: `color: var(--${name})` }));
    colours.set(name, getComputedStyle(probe).color);
    probe.remove();
  }
  return /** @type {string} */ (colours.get(name));
}

/**
 * Moves and scales a range within `0..limit`.
 * @param {Range} range
 * @param {{ shift?: number, scale?: number, around?: number }} change In widths of the range.
 * @param {{ limit: number, least: number }} bounds
 * @returns {Range}
 */
export function moved({ from, to }, { shift = 0, scale = 1, around = 0.5 }, { limit, least }) {
  const span = Math.min(limit, Math.max(least, (to - from) * scale));
  const start = from + (to - from) * (shift + around) - span * around;
  const clamped = Math.max(0, Math.min(limit - span, start));
  return { from: clamped, to: clamped + span };
}

export class Plot {
  /** @type {Range} */
  range = { from: 0, to: 1 };
  /** The room for labels, in CSS pixels. */
  left = 76;
  width = 0;
  height = 0;
  #isDue = false;

  /**
   * @param {string} className
   * @param {string} description
   */
  constructor(className, description) {
    this.canvas = el("canvas", { className, role: "img", ariaLabel: description });
    this.pen = /** @type {CanvasRenderingContext2D} */ (this.canvas.getContext("2d"));
    new ResizeObserver(([{ contentRect }]) => {
      ({ width: this.width, height: this.height } = contentRect);
      this.#paint();
    }).observe(this.canvas);
    darkSystem.addEventListener("change", () => this.repaint());
  }

  /** Paints again before the next frame. */
  repaint() {
    if (!this.#isDue) requestAnimationFrame(() => this.#paint());
    this.#isDue = true;
  }

  #paint() {
    const { canvas, pen, width, height } = this;
    this.#isDue = false;
    if (width <= this.left || height === 0) return;
    const [across, down] = [width, height].map((length) => Math.round(length * devicePixelRatio));
    if (canvas.width !== across || canvas.height !== down)
      [canvas.width, canvas.height] = [across, down];
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, width, height);
    pen.font = `11px ${getComputedStyle(canvas).fontFamily}`;
    pen.textBaseline = "middle";
    this.draw();
  }

  draw() {}

  /** @param {number} moment */
  x(moment) {
    const { from, to } = this.range;
    return this.left + ((moment - from) / (to - from)) * (this.width - this.left);
  }

  /**
   * How far across the plot an `x` is, from 0 to 1.
   * @param {number} x
   */
  fraction(x) {
    return Math.max(0, Math.min(1, (x - this.left) / (this.width - this.left)));
  }

  /**
   * The moments in view: one column for each, or one for each pixel if there are more.
   * @returns {Column[]}
   */
  columns() {
    const [first, end] = [Math.floor(this.range.from), Math.ceil(this.range.to - 1e-6)];
    const count = Math.min(end - first, Math.ceil(this.width - this.left));
    /** @param {number} n */
    const edge = (n) => first + Math.floor(((end - first) * n) / count);
    return Array.from({ length: count }, (_, n) => {
      const [from, to] = [edge(n), edge(n + 1)];
      return { from, to, left: Math.max(this.left, this.x(from)), right: this.x(to) };
    });
  }

  /** @param {number} x */
  columnAt(x) {
    const columns = this.columns();
    return columns.find((column) => x < column.right) ?? columns[columns.length - 1];
  }

  /**
   * @param {string} text
   * @param {number} x
   * @param {number} y
   * @param {{ align?: CanvasTextAlign, ink?: string, halo?: boolean }} [style]
   */
  label(text, x, y, { align = "left", ink = "muted", halo = false } = {}) {
    const { pen } = this;
    pen.textAlign = align;
    if (halo) {
      const { width } = pen.measureText(text);
      const left = x - (align === "left" ? 0 : align === "right" ? width : width / 2);
      this.box("card", left - 4, y - 8, width + 8, 15);
    }
    pen.fillStyle = colour(ink);
    pen.fillText(text, x, y);
  }

  /**
   * @param {string} ink
   * @param {[x: number, y: number, width: number, height: number]} box
   */
  box(ink, ...box) {
    this.pen.fillStyle = colour(ink);
    this.pen.fillRect(...box);
  }

  /**
   * A vertical line through a moment, if that is in view.
   * @param {number} moment
   * @param {string} ink
   */
  rule(moment, ink, top = 0, bottom = this.height) {
    const x = this.x(moment);
    if (x >= this.left && x <= this.width)
      this.box(ink, Math.min(x - 0.75, this.width - 1.5), top, 1.5, bottom - top);
  }
}

/**
 * Round numbers from `from` to `to`, at most `most` steps apart in all.
 * @param {Range} range
 * @param {number} most
 * @param {2 | 10} base
 */
export function ticks({ from, to }, most, base) {
  const least = Math.max(1, (to - from) / Math.max(1, most));
  const power = base ** Math.floor(Math.log(least) / Math.log(base));
  const step = power * ([1, 2, 5].find((factor) => power * factor >= least) ?? 10);
  const first = Math.ceil(from / step);
  return Array.from({ length: Math.floor(to / step) - first + 1 }, (_, n) => (first + n) * step);
}
