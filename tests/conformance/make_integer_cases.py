#!/usr/bin/env python3
"""Writes `cases/integers.jsonl`: divisions, bit operations and `scatter_reduce`."""

from collections.abc import Callable, Iterator

import torch
from make_cases import RENAMED, Attributes, Sample, floats, indices, positive, write
from torch import Tensor


def in_32_bits(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a.int(), b.int()).long()


RENAMED.update(
    {
        # Unlike `torch.floor_divide`, this has a gradient.
        "floor_divide": lambda a, b: a.div(b, rounding_mode="floor"),
        "trunc_divide": lambda a, b: a.div(b, rounding_mode="trunc"),
        "wrapping_pow": in_32_bits(torch.pow),
        "bitwise_left_shift": in_32_bits(torch.bitwise_left_shift),
        "bitwise_right_shift": in_32_bits(torch.bitwise_right_shift),
        "scatter_reduce": lambda x, index, source, dim, **rest: x.scatter_reduce(
            dim, index, source, **rest
        ),
    }
)


def words(*shape: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, shape)


def divisions() -> Iterator[Sample]:
    for op in ["floor_divide", "trunc_divide", "remainder", "fmod"]:
        yield op, [words(6, 1), torch.tensor([1, -1, 2, -3, 7, 2**24 + 1, -(2**31)])], {}
        yield op, [floats(20) * 3, positive(20) * (indices(2, 20) * 2 - 1)], {}
    for op in ["round", "trunc"]:
        yield op, [floats(20) * 4], {}


def bits() -> Iterator[Sample]:
    for op in ["bitwise_and", "bitwise_or", "bitwise_xor"]:
        yield op, [words(6), words(6)], {}
    yield "bitwise_not", [words(6)], {}
    for op in ["bitwise_left_shift", "bitwise_right_shift"]:
        yield op, [words(6, 1), torch.tensor([0, 1, 13, 31, 32, 40, -1])], {}
    yield (
        "wrapping_pow",
        [torch.arange(-3, 4)[:, None], torch.tensor([0, 1, 2, 19, 41, -2, -3])],
        {},
    )


def scatters() -> Iterator[Sample]:
    def how(reduce: str, include_self: bool, dim: int = 0) -> Attributes:
        return {"dim": dim, "reduce": reduce, "include_self": include_self}

    def tying() -> list[Tensor | None]:
        """Few values, so that there are ties and zeros. No index names the last row."""
        return [floats(5, 4).round(), indices(4, 11, 4), floats(11, 4).round()]

    for reduce, include_self in [("sum", False), ("mean", True), ("amax", True), ("amin", False)]:
        yield "scatter_reduce", tying(), how(reduce, include_self)
    yield "scatter_reduce", tying(), how("prod", False)
    # The index covers only a part of the tensor, and under shrunken limits the result is cut.
    partial: list[Tensor | None] = [floats(3, 90), indices(90, 2, 40), floats(2, 40)]
    yield "scatter_reduce", partial, how("amax", False, -1)
    for reduce in ["mean", "amin"]:
        whole: list[Tensor | None] = [words(5) // 16, indices(4, 9), words(9) // 16]
        yield "scatter_reduce", whole, how(reduce, False)


if __name__ == "__main__":
    write("integers", [divisions, bits, scatters])
