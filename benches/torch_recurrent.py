#!/usr/bin/env python3
"""Times in eager PyTorch, on the CPU, what `benches/recurrent.rs` times."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

# The batch, the steps and the width.
SIZES = [[32, 128, 256], [32, 128, 512], [8, 512, 128]]
ROUNDS = 9


def by_hand(layers: nn.ModuleList, x: Tensor) -> Tensor:
    from_input, from_state = layers
    h = c = torch.zeros(x.size(0), x.size(2))
    outputs = []
    for step in from_input(x).unbind(1):
        entry, forget, cell, output = (step + from_state(h)).chunk(4, 1)
        c = forget.sigmoid() * c + entry.sigmoid() * cell.tanh()
        h = output.sigmoid() * c.tanh()
        outputs.append(h)
    return torch.stack(outputs, 1)


def measure(name: str, x: Tensor, model: nn.Module, forward: Callable[[], Tensor]) -> None:
    seconds = []
    for _ in range(1 + ROUNDS):
        started = time.perf_counter()
        torch.autograd.grad(forward().square().mean(), [*model.parameters(), x])
        seconds.append(time.perf_counter() - started)
    first, median = 1e3 * seconds[0], 1e3 * statistics.median(seconds[1:])
    print(f"{name:<8} {list(x.shape)!s:<15} {median:>7.1f} ms, the first {first:>7.1f} ms")


def compare(size: list[int]) -> None:
    width = size[2]
    x = torch.randn(size, requires_grad=True)
    lstm = nn.LSTM(width, width, batch_first=True)
    measure("nn.LSTM", x, lstm, lambda: lstm(x)[0])
    layers = nn.ModuleList(nn.Linear(width, 4 * width) for _ in range(2))
    measure("by hand", x, layers, lambda: by_hand(layers, x))


if __name__ == "__main__":
    for size in SIZES:
        compare(size)
