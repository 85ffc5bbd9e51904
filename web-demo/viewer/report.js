// Starts a report, whose traces and worker are in the page itself.

import { masthead } from "./dom.js";
import { Remote } from "./jobs.js";
import { Shelf } from "./shelf.js";

const workerSource = document.getElementById("worker")?.textContent ?? "";
const workerUrl = URL.createObjectURL(new Blob([workerSource], { type: "text/javascript" }));
const reader = new Remote(() => new Worker(workerUrl));
const shelf = new Shelf((file) => reader.ask("read", file));
document.querySelector("body > .notice")?.replaceWith(masthead("memory report"), shelf.element);
shelf.load(
  Array.from(document.querySelectorAll("script.trace"), ({ textContent }) => ({
    name: "",
    tables: () => reader.ask("unpack", textContent),
  })),
);
