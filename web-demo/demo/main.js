// The demo's page: the live planner, and a viewer for files.

import { check, el, masthead, radios } from "../viewer/dom.js";
import { Shelf } from "../viewer/shelf.js";
import { LiveDemo } from "./live.js";
import { library } from "./remote.js";

const PYTORCH = `torch.cuda.memory._record_memory_history()
# build the model, and train for a step or two
torch.cuda.memory._dump_snapshot("snapshot.pickle")`;

const TIGHTROPE = `let recording = device.record();
// train for a step or two
recording.finish().save("trace.json")?;`;

const welcome = el(
  "section",
  "card welcome",
  el("h2", {}, "Drop a PyTorch snapshot or a tightrope trace here"),
  el("p", "muted", "It is read in this tab, as data, and goes nowhere. Drop two to compare them."),
  el("div", {}, el("h3", {}, "From PyTorch"), el("pre", {}, PYTORCH)),
  el("div", {}, el("h3", {}, "From tightrope"), el("pre", {}, TIGHTROPE)),
);

/**
 * A worker for each file, because WebAssembly never gives memory back.
 * @param {File} file
 */
function read(file) {
  const reader = library();
  return reader.ask("read", file).finally(() => reader.stop());
}

/** @param {"live" | "files"} tab */
function showTab(tab) {
  [live.element.hidden, shelf.element.hidden] = [tab !== "live", tab !== "files"];
  check(tabs, tab);
  if (tab === "live") live.start();
  history.replaceState(null, "", tab === "files" ? "#files" : location.pathname);
}

const live = new LiveDemo();
const shelf = new Shelf(read, { welcome, onOpen: () => showTab("files") });
const tabs = radios("View", { live: "Live demo", files: "Your own trace" }, "live", showTab);
document.body.append(masthead("train in the memory you have", tabs), live.element, shelf.element);
showTab(location.hash === "#files" ? "files" : "live");
