#!/usr/bin/env python3
"""Writes `cases/sequences.jsonl`: recurrences and the CTC loss, with PyTorch's f64 results."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from make_cases import CONSTANTS, RENAMED, Attributes, Sample, floats, write
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

# The operands are the input, the lengths, `h`, `c`, and from here on the parameters.
FIRST_PARAMETER = 4


def build(kind: str, inputs: int, options: Attributes) -> nn.RNNBase:
    if kind == "gru":
        options = {name: value for name, value in options.items() if name != "proj_size"}
    layer: nn.RNNBase = getattr(nn, kind.upper())(inputs, batch_first=True, **options)
    return layer.double()


def layers(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    h: Tensor | None,
    c: Tensor | None,
    *parameters: Tensor,
    names: list[str],
    **options: Any,
) -> Tensor:
    """The outputs and the last state in a row, because a case has one output."""
    packed = x if lengths is None else pack_padded_sequence(x, lengths, True, False)
    y, last = functional_call(
        build(kind, x.size(-1), options),
        dict(zip(names, parameters, strict=True)),
        (packed, h if c is None else (h, c)),
    )
    if lengths is not None:
        y, _ = pad_packed_sequence(y, batch_first=True, total_length=x.size(1))
    return torch.cat([part.flatten() for part in (y, *(last if kind == "lstm" else [last]))])


def one_layer(
    kind: str,
    x: Tensor,
    lengths: Tensor | None,
    h: Tensor,
    c: Tensor | None,
    *rest: Tensor,
    **options: Any,
) -> Tensor:
    return layers(kind, x, lengths, h[None], None if c is None else c[None], *rest, **options)


def log_softmax_ctc_loss(logits: Tensor, *operands: Tensor, **options: Any) -> Tensor:
    """PyTorch's gradient is right only for the logits, not for the log-probabilities."""
    targets, input_lengths, target_lengths = operands
    return F.ctc_loss(logits.log_softmax(-1), targets, input_lengths, target_lengths, **options)


def recurrence(op: str, operands: list[Tensor | None], **given: Any) -> Sample:
    options = {"hidden_size": 3, "num_layers": 1, "bias": True, "bidirectional": False}
    options |= {"proj_size": 0} | given
    shapes = dict(build(op.removesuffix("_layers"), 2, options).named_parameters())
    parameters = [floats(*parameter.shape) / 2 for parameter in shapes.values()]
    return op, [*operands, *parameters], options | {"names": list(shapes)}


def recurrences() -> Iterator[Sample]:
    lengths = torch.tensor([1, 2])
    yield recurrence("lstm", [floats(1, 5, 2), None, floats(1, 3), floats(1, 3)])
    yield recurrence("lstm", [floats(2, 2, 2), lengths, floats(2, 2), floats(2, 3)], proj_size=2)
    yield recurrence("gru", [floats(2, 3, 2), None, floats(2, 3), None])
    both = {"bidirectional": True, "hidden_size": 2}
    yield recurrence("lstm_layers", [floats(2, 2), None, None, None], num_layers=2, **both)
    state = floats(2, 2, 2)
    yield recurrence("gru_layers", [floats(2, 2, 2), lengths, state, None], bias=False, **both)


def alignments() -> Iterator[Sample]:
    def ctc(logits: Tensor, *integers: Any, **options: Any) -> Sample:
        defaults = {"blank": 0, "reduction": "mean", "zero_infinity": False}
        return "log_softmax_ctc_loss", [logits, *map(torch.tensor, integers)], defaults | options

    yield ctc(floats(4, 3, 4), [[1, 1, 2], [3, 2, 0], [0, 0, 0]], [4, 3, 2], [3, 2, 0])
    # The second target needs three frames, and the third as well.
    impossible = ([[0, 1, 0], [2, 2, 0], [0, 1, 2]], [4, 2, 2], [3, 2, 3])
    yield ctc(floats(4, 3, 4), *impossible, blank=3, reduction="none", zero_infinity=True)
    yield ctc(floats(4, 3, 4), [2, 3, 3, 1, 2], [3, 4, 4], [1, 2, 2], reduction="sum")
    yield ctc(floats(2, 3), [2], 2, 1, reduction="none")


RENAMED["log_softmax_ctc_loss"] = log_softmax_ctc_loss
for cell in ["lstm", "gru"]:
    RENAMED[cell] = partial(one_layer, cell)
    RENAMED[f"{cell}_layers"] = partial(layers, cell)
    # A layer copies its parameters, so no gradient reaches the case's.
    CONSTANTS[f"{cell}_layers"] = list(range(FIRST_PARAMETER, 32))

if __name__ == "__main__":
    write("sequences", [recurrences, alignments])
