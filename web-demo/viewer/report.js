// Starts a report, whose traces and worker are in the page itself.

import { masthead } from "./dom.js";
import { Remote } from "./jobs.js";
import { Shelf } from "./shelf.js";

/** @param {string} id */
function takeText(id) {
  const element = /** @type {HTMLElement} */ (document.getElementById(id));
  element.remove();
  return element.textContent;
}

const workerUrl = URL.createObjectURL(new Blob([takeText("worker")], { type: "text/javascript" }));
const reader = new Remote(() => new Worker(workerUrl));
const shelf = new Shelf((file) => reader.ask("read", file));
document.querySelector("body > .notice")?.replaceWith(masthead("memory report"), shelf.element);
shelf.load([{ name: "", tables: () => reader.ask("parse", takeText("traces")) }]);
