// Bytes at each moment, and their maxima over any range.

const BLOCK = 64;

export class Series {
  /**
   * For each block of moments, the first that has its maximum.
   * @type {Int32Array | undefined}
   */
  #peaks;

  /** @param {Float64Array | Uint8Array} bytes */
  constructor(bytes) {
    this.bytes = bytes;
  }

  /** The first moment from `from` up to `to` that has the most bytes. */
  peakIn(from = 0, to = this.bytes.length) {
    const { bytes } = this;
    const peaks = (this.#peaks ??= this.#blockPeaks());
    let best = from;
    for (let at = from; at < to;) {
      const isWholeBlock = at % BLOCK === 0 && at + BLOCK <= to;
      const candidate = isWholeBlock ? peaks[at / BLOCK] : at;
      if (bytes[candidate] > bytes[best]) best = candidate;
      at += isWholeBlock ? BLOCK : 1;
    }
    return best;
  }

  maxIn(from = 0, to = this.bytes.length) {
    return this.bytes[this.peakIn(from, to)];
  }

  #blockPeaks() {
    const { bytes } = this;
    const peaks = new Int32Array(Math.ceil(bytes.length / BLOCK));
    for (let at = 0, block = -1; at < bytes.length; at++) {
      if (at % BLOCK === 0) peaks[++block] = at;
      else if (bytes[at] > bytes[peaks[block]]) peaks[block] = at;
    }
    return peaks;
  }
}

/**
 * Adds up rows that each have a size and a lifetime, into one series for each group.
 * @param {{ bytes: Float64Array, start: Int32Array, end: Int32Array }} rows
 * @param {number} moments
 * @param {(row: number) => number} groupOf A negative number leaves the row out.
 * @returns {(Series | undefined)[]} A group without rows has none.
 */
export function profiles({ bytes, start, end }, moments, groupOf) {
  /** @type {Float64Array[]} */
  const changes = [];
  for (let row = 0; row < bytes.length; row++) {
    const group = groupOf(row);
    if (group < 0) continue;
    const sums = (changes[group] ??= new Float64Array(moments + 1));
    sums[start[row]] += bytes[row];
    sums[end[row]] -= bytes[row];
  }
  return changes.map((sums) => {
    for (let at = 1; at < moments; at++) sums[at] += sums[at - 1];
    return new Series(sums.subarray(0, moments));
  });
}

/**
 * @param {Parameters<typeof profiles>[0]} rows
 * @param {number} moments
 * @param {(row: number) => boolean} counts
 */
export function profile(rows, moments, counts) {
  const [series] = profiles(rows, moments, (row) => (counts(row) ? 0 : -1));
  return series ?? new Series(new Float64Array(moments));
}
