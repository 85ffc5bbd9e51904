// The traces that are open: adding files, and choosing which to show and which to compare.

import { button, el, fill } from "./dom.js";
import { Memory } from "./memory.js";
import { Viewer } from "./viewer.js";
import { traceText } from "./words.js";

/** @typedef {Promise<{ tables: import("./table.js").Table[] }>} Reading */

export class Shelf {
  /** @type {import("./comparison.js").Named[]} */
  #traces = [];
  #viewer = new Viewer();
  #shown = el("select", { onchange: () => this.#show() });
  #other = el("select", { onchange: () => this.#show() }, new Option("nothing", ""));
  #shownLabel = el("label", { hidden: true }, "Show", this.#shown);
  #otherLabel = el("label", { hidden: true }, "Compare with", this.#other);
  #status = el("div", { role: "status" });
  #read;
  #welcome;

  /**
   * @param {(file: File) => Reading} read
   * @param {{ welcome?: HTMLElement, onOpen?: () => void }} [options] `welcome` shows until a trace does.
   */
  constructor(read, { welcome, onOpen } = {}) {
    this.#read = read;
    this.#welcome = welcome;
    /** @param {FileList | null | undefined} files */
    const open = (files) => {
      if (!files?.length) return;
      onOpen?.();
      this.load([...files].map((file) => ({ name: file.name, tables: () => this.#read(file) })));
    };
    const picker = el("input", { type: "file", multiple: true, hidden: true });
    picker.onchange = () => {
      open(picker.files);
      picker.value = "";
    };
    addEventListener("dragover", (event) => event.preventDefault());
    addEventListener("drop", (event) => {
      event.preventDefault();
      open(event.dataTransfer?.files);
    });
    const add = button("Open a file…", () => picker.click());
    const bar = el("div", "shelf", this.#shownLabel, this.#otherLabel, add, picker);
    this.element = el("main", {}, bar, this.#status, welcome, this.#viewer.element);
  }

  /**
   * Adds traces and shows the first, or compares them if they are two. A failure loses nothing.
   * @param {{ name: string, tables(): Reading }[]} files
   */
  async load(files) {
    const failures = [];
    const first = this.#traces.length;
    for (const { name, tables } of files) {
      fill(this.#status, el("p", "notice", `Opening ${name || "the trace"}…`));
      try {
        for (const table of (await tables()).tables) this.#add(name, table);
      } catch (error) {
        const text = `Cannot open ${name || "the trace"}: ${/** @type {Error} */ (error).message}`;
        failures.push(el("p", { className: "notice failed", role: "alert" }, text));
      }
    }
    fill(this.#status, ...failures);
    const added = this.#traces.length - first;
    if (added === 0) return;
    this.#shown.value = String(added === 2 ? first + 1 : first);
    this.#other.value = added === 2 ? String(first) : "";
    this.#show();
  }

  /**
   * @param {string} file
   * @param {import("./table.js").Table} table
   */
  #add(file, table) {
    const position = this.#traces.length;
    const name = `${file || position + 1} · ${traceText(table)}`;
    this.#traces.push({ name, memory: new Memory(table) });
    for (const list of [this.#shown, this.#other]) list.add(new Option(name, String(position)));
  }

  #show() {
    const [shown, other] = [this.#shown, this.#other].map(
      ({ value }) => this.#traces[parseInt(value)],
    );
    this.#welcome?.remove();
    this.#shownLabel.hidden = false;
    this.#otherLabel.hidden = this.#traces.length < 2;
    this.#viewer.show(shown, other === shown ? undefined : other);
  }
}
