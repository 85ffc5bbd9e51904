#!/usr/bin/env python3
"""Times the `gpt2` workload at many budgets and in PyTorch's modes, and draws the docs' picture.

Build with `cargo build --release` first, and run nothing else meanwhile. It needs PyTorch,
transformers and matplotlib.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

ROOT = Path(__file__).parent.parent
BUDGETS = {"none": [1200, 1400, 2200], "disk": [128, 256, 512, 1024]}
MODES = ["eager", "checkpoint", "tuned"]
MIB = 2**20


def last_record(*command: object) -> dict[str, Any]:
    output = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True)
    record: dict[str, Any] = json.loads(output.stdout.splitlines()[-1])
    return record


def ours(offload: str, budget: int) -> tuple[float, float]:
    options = ["--device", "cpu", "--offload", offload, "--budget", f"{budget}MiB", "--json"]
    record = last_record(ROOT / "target/release/tightrope", "bench", "gpt2", *options)
    return record["peak_bytes"] / MIB, record["median_step_seconds"]


def pytorch(mode: str) -> tuple[float, float]:
    record = last_record(sys.executable, ROOT / "benches/torch_baseline.py", "gpt2", mode)
    return record["peak_live_tensor_bytes"] / MIB, record["median_step_seconds"]


def main() -> None:
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for (offload, budgets), colour in zip(BUDGETS.items(), ["#0072b2", "#009e73"], strict=True):
        points = [ours(offload, budget) for budget in budgets]
        print(offload, points, flush=True)
        label = f"tightrope, --offload {offload}"
        axes.plot(*zip(*points, strict=True), "o-", color=colour, label=label)
    for mode in MODES:
        point = pytorch(mode)
        print(mode, point, flush=True)
        axes.plot(*point, "s", color="#d55e00", label="PyTorch" if mode == MODES[0] else None)
        axes.annotate(mode, point, xytext=(0, 7), textcoords="offset points", ha="center")

    ticks = [128, 256, 512, 1024, 2048, 4096]
    axes.set_xscale("log")
    axes.set_xticks(ticks, [f"{tick:,}" for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
    axes.set(xlabel="peak memory (MiB)", ylabel="seconds a step")
    axes.set_title("distilgpt2, 4 × 512 tokens, AdamW, on the CPU")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(ROOT / "docs/budget-curve.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
