// The answer to "why is the peak this high?", and what would lower it.

import { el, fill, link } from "./dom.js";
import { Grouping, ROLE_COLOURS } from "./groups.js";
import { Kind, NONE, Role } from "./table.js";
import { count, counted, eventText, percent, phaseText, size, valueText } from "./words.js";

/** @typedef {import("./viewer.js").State} State */
/** @typedef {import("./memory.js").Memory} Memory */
/** @typedef {{ colour: string, bytes: number, title: string, evidence: import("./dom.js").Child[], advice: string }} Finding */

/** @type {Record<number, string>} */
const PYTORCH_ADVICE = {
  [Role.unknown]: "To see whose it is, call _record_memory_history() before you build the model.",
  [Role.weight]: "Load the model in bfloat16, or shard it with FSDP.",
  [Role.optimizer]:
    "Adam keeps two copies of the weights. Adafactor and 8-bit optimizers keep less.",
  [Role.input]: "Use a smaller batch, and accumulate gradients.",
  [Role.activation]: "Wrap that code in torch.utils.checkpoint, or use a smaller batch.",
  [Role.gradient]:
    "Use zero_grad(set_to_none=True), or update from register_post_accumulate_grad_hook.",
  [Role.scratch]:
    "An optimizer with fused=True, or with in-place arithmetic, needs no temporaries.",
};

const STREAMED = "With an offload tier, a lower budget streams them through the device in pieces.";
/** @type {Record<number, string>} */
const TIGHTROPE_ADVICE = {
  [Role.weight]: STREAMED,
  [Role.optimizer]:
    "With an offload tier, a lower budget keeps it off the device until its update.",
  [Role.input]: STREAMED,
  [Role.activation]: "A lower budget makes the planner split, recompute or offload them.",
  [Role.gradient]:
    "A lower budget makes them in smaller pieces, and offloads those that must wait.",
  [Role.scratch]: "A lower budget cuts the work into smaller pieces.",
};

/** A finding about less of the peak than this is not worth a reader's time. */
const LEAST_SHARE = 0.05;

export class Findings {
  element = el("section", "card findings");
  #change;

  /** @param {(changes: Partial<State>) => void} change */
  constructor(change) {
    this.#change = change;
  }

  /** @param {State} state */
  show({ memory }) {
    const { table, peak, used } = memory;
    const findings = [...this.#roles(memory), ...fragmentation(memory)]
      .filter(({ bytes }) => bytes > 0 && bytes >= used.bytes[peak] * LEAST_SHARE)
      .sort((a, b) => b.bytes - a.bytes);
    const phase = phaseText(table, peak);
    const when = `${phase && `in ${phase}, `}${eventText(table, peak)}`;
    fill(
      this.element,
      el("h2", {}, `Peak: ${size(memory.peakBytes)}`, el("span", {}, " ", qualifier(memory))),
      el("p", "muted", `Memory is fullest ${when}. `, caveats(memory)),
      this.#refusal(memory),
      el(
        "ol",
        {},
        ...findings
          .slice(0, 3)
          .map(({ colour, title, evidence, advice }) =>
            el(
              "li",
              { style: `--colour: var(--${colour})` },
              el("h3", {}, title),
              el("p", {}, ...evidence),
              el("p", "muted", advice),
            ),
          ),
      ),
    );
  }

  /**
   * @param {Memory} memory
   * @returns {Finding[]}
   */
  #roles(memory) {
    const { table, peak, used, isPyTorch } = memory;
    const grouping = new Grouping(memory, "role");
    const holders = memory.holders(peak).filter(({ bytes }) => bytes > 0);
    return grouping.split(holders, 0).map(({ label, bytes, holders }) => {
      const role = table.values.role[holders[0].value];
      const [line] = grouping.split(holders, 1);
      const choose = () => this.#change({ moment: peak, chosen: line.holders[0].value });
      const share = line.bytes === bytes ? "All" : size(line.bytes);
      const tensors = counted(line.holders.length, "tensor");
      const hasLine = line.site !== NONE;
      const example = isPyTorch
        ? ""
        : `${line.holders.length > 1 ? " such as" : ":"} ${valueText(table, line.holders[0].value)}`;
      return {
        colour: ROLE_COLOURS[role],
        bytes,
        title: `${percent(bytes, used.bytes[peak])} ${label}, ${size(bytes)}`,
        evidence: hasLine
          ? [`${share} from `, link(choose, line.label), `, in ${tensors}${example}.`]
          : [`${share} in `, link(choose, tensors), " with no line recorded."],
        advice:
          (hasLine && role === Role.unknown
            ? "It comes from outside any module or optimizer. Delete it as soon as you can."
            : (isPyTorch ? PYTORCH_ADVICE : TIGHTROPE_ADVICE)[role]) ?? "",
      };
    });
  }

  /** @param {Memory} memory */
  #refusal(memory) {
    const moment = memory.lastRefusal();
    if (!moment) return undefined;
    const { kind, bytes } = memory.table.events;
    const { free, largest } = memory.gaps(moment);
    const times = kind.filter((each) => each === Kind.out_of_memory).length;
    const cause =
      bytes[moment - 1] <= free
        ? `${size(free)} was reserved and free, but in stretches of at most ${size(largest)}.`
        : `Only ${size(free)} was reserved and free, beside ${size(memory.used.bytes[moment])} in use.`;
    return el(
      "p",
      "notice failed",
      times > 1 ? `Memory ran out ${count(times)} times, last at ` : "Memory ran out at ",
      link(() => this.#change({ moment }), `event ${count(moment)}`),
      `, on a request for ${size(bytes[moment - 1])}. ${cause}`,
    );
  }
}

/**
 * @param {Memory} memory
 * @returns {Finding[]}
 */
function fragmentation(memory) {
  if (!memory.isPyTorch) return [];
  const { free, largest } = memory.gaps(memory.peak);
  const advice =
    largest < free / 2
      ? "That is fragmentation. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
      : "That is cache, which later tensors reuse. empty_cache() returns unused segments.";
  const evidence = [`Its longest stretch is ${size(largest)}.`];
  return [
    {
      colour: "staging",
      bytes: free,
      title: `${size(free)} more is reserved, but free`,
      evidence,
      advice,
    },
  ];
}

/** @param {Memory} memory */
function qualifier({ table: { budget, steps }, isPyTorch, reserved, used }) {
  if (isPyTorch) return `in use, with ${size(reserved.maxIn())} reserved`;
  const kind = steps.measured.some((bytes) => bytes !== NONE) ? "measured" : "planned";
  const limit = budget === NONE ? "" : `, of a budget of ${size(budget)}`;
  return `${kind}${limit}. Tensors fill ${size(used.maxIn())} of it.`;
}

/** @param {Memory} memory */
function caveats({ table: { moments, omittedEvents }, isPyTorch }) {
  if (omittedEvents) return `The recording left out ${counted(omittedEvents, "event")}.`;
  if (!isPyTorch) return "";
  return moments === 1
    ? "The snapshot has no events, so this is all that it shows."
    : "Roles are inferred from stack traces.";
}
