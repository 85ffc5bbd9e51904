#!/usr/bin/env python3
"""Writes `cases/selection.jsonl`: sorting, writes at indices, running products and repeats."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from make_cases import RENAMED, Sample, floats, indices, write
from torch import Tensor


def either(function: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
    """A case has one output: the values of a pair, unless it asks for the indices."""

    def chosen(x: Tensor, *, indices: bool = False, **options: Any) -> Tensor:
        return function(x, **options)[indices]

    return chosen


def topk(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, Tensor]:
    """PyTorch takes any of equal elements, so its stable sort says which are the first."""
    order = x.argsort(dim=dim, descending=largest, stable=True)
    order = order.narrow(dim, 0, k) if x.dim() else order
    values = x.gather(dim, order)
    assert values.equal(x.topk(k, dim, largest).values)
    return values, order


def subscript(indices: tuple[Tensor | None, ...]) -> tuple[Tensor | slice, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


def index_put(x: Tensor, values: Tensor, *indices: Tensor | None, accumulate: bool) -> Tensor:
    written: Tensor = torch.ops.aten.index_put(x, list(indices), values, accumulate)
    return written


def scatter(x: Tensor, index: Tensor, *source: Tensor, dim: int, value: float = 0.0) -> Tensor:
    return x.scatter(dim, index, source[0]) if source else x.scatter(dim, index, value)


def bincount(x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    """PyTorch's has no gradient for the weights, so a sum that equals it stands in."""
    if weights is None:
        return x.bincount(minlength=minlength)
    sums = weights.new_zeros(minlength).index_add(0, x, weights)
    assert sums.equal(x.bincount(weights.detach(), minlength).to(sums.dtype))
    return sums


def grouped_mm(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """A product for each group, because PyTorch's operator takes no f64 and only aligned rows."""
    *groups, rest = x.tensor_split(offsets)
    products = [rows @ matrix for rows, matrix in zip(groups, weights, strict=True)]
    return torch.cat([*products, x.new_zeros(len(rest), weights.size(2))])


RENAMED.update(
    sort=either(lambda x, **options: x.sort(stable=True, **options)),
    argsort=lambda x, **options: x.argsort(stable=True, **options),
    topk=either(topk),
    cummax=either(torch.cummax),
    cummin=either(torch.cummin),
    index=lambda x, *indices: x[subscript(indices)],
    index_put=index_put,
    index_add=lambda x, index, source, dim, **alpha: x.index_add(dim, index, source, **alpha),
    index_copy=lambda x, index, source, dim: x.index_copy(dim, index, source),
    scatter=scatter,
    bincount=bincount,
    padded_embedding=lambda weight, index, padding_idx: F.embedding(index, weight, padding_idx),
    grouped_mm=grouped_mm,
    repeat=lambda x, repeats: x.repeat(repeats),
)


def orders() -> Iterator[Sample]:
    yield "sort", [floats(3, 7).round()], {"dim": -1, "descending": False}
    yield "sort", [floats(6, 2).round()], {"dim": 0, "descending": True, "indices": True}
    yield "sort", [floats()], {"dim": 0, "descending": False}
    yield "argsort", [indices(20, 70) - 10], {"dim": 0, "descending": True}
    yield "topk", [floats(4, 8)], {"k": 2, "dim": -1, "largest": True}
    yield "topk", [floats(2, 20).round()], {"k": 3, "dim": 1, "largest": False}
    yield "topk", [floats(67)], {"k": 9, "dim": 0, "largest": True, "indices": True}
    yield "topk", [floats(2, 3)], {"k": 0, "dim": 1, "largest": True}


def writes() -> Iterator[Sample]:
    """Replacing has no duplicates here, because PyTorch gives a gradient to those that lose."""
    x, distinct = floats(5, 3), torch.tensor([[4, 0], [1, 2], [0, 3]])
    yield "index_add", [x, indices(5, 7), floats(7, 3)], {"dim": 0, "alpha": -0.5}
    yield "index_add", [indices(9, 2, 3), indices(3, 4), indices(9, 2, 4)], {"dim": -1}
    yield "index_copy", [x, torch.tensor([2, 0]), floats(5, 2)], {"dim": 1}
    yield "scatter", [x, distinct, floats(3, 2)], {"dim": 0}
    yield "scatter", [x, indices(3, 5, 2)], {"dim": 1, "value": 2.5}
    yield "bincount", [indices(6, 11), None], {"minlength": 7}
    yield "bincount", [indices(4, 9), floats(9)], {"minlength": 4}
    yield "padded_embedding", [x, torch.tensor([[4, 1], [1, 4]])], {"padding_idx": -1}


def subscripts() -> Iterator[Sample]:
    x, rows, columns = floats(3, 2, 4), torch.tensor([[0], [-1]]), torch.tensor([1, -4, 3])
    yield "index", [x, rows, None, columns], {}
    yield "index", [x, None, rows, columns], {}
    yield "index_put", [x, floats(3, 1), rows, None, columns], {"accumulate": False}
    yield "index_put", [x, floats(4), indices(3, 5), indices(2, 5) - 2], {"accumulate": True}
    yield "index_put", [x, floats(), floats(3, 2) > 0], {"accumulate": False}


def groups() -> Iterator[Sample]:
    yield "grouped_mm", [floats(5, 2), floats(3, 2, 3), torch.tensor([2, 2, 5])], {}
    yield "grouped_mm", [floats(26, 2), floats(3, 2, 2), torch.tensor([0, 13, 24])], {}


def scans() -> Iterator[Sample]:
    with_zeros = torch.tensor([[2, -1, 0, 3, 0.5], [0, 2, 0, 1, 3], [1, 2, -3, 4, 0.25]]).double()
    yield "cumprod", [with_zeros], {"dim": 1}
    yield "cumprod", [indices(5, 3, 2) - 2], {"dim": 0}
    yield "prod", [with_zeros], {"dim": -1, "keepdim": False}
    yield "logcumsumexp", [floats(7, 2)], {"dim": 0}
    yield "logcumsumexp", [floats(6) * 100], {"dim": 0}
    yield "cummax", [floats(2, 6).round()], {"dim": 1}
    yield "cummin", [floats(7).round()], {"dim": 0, "indices": True}


def repeats() -> Iterator[Sample]:
    x = floats(2, 3)
    yield "roll", [x], {"shifts": [1, -7], "dims": [0, -1]}
    yield "repeat", [x], {"repeats": [2, 1, 2]}
    yield "tile", [x], {"dims": [2]}
    yield "repeat_interleave", [x], {"repeats": 3, "dim": 0}


if __name__ == "__main__":
    write("selection", [orders, writes, subscripts, groups, scans, repeats])
