#!/usr/bin/env python3
"""Writes `cases/operators.jsonl`: small inputs for every operator, with PyTorch's f64 results."""

import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Attributes = dict[str, Any]
Sample = tuple[str, list[Tensor | None], Attributes]

UNARY = ["abs", "neg", "exp", "tanh", "sigmoid", "sin", "cos", "erf", "relu"]
UNARY_POSITIVE = ["log", "log1p", "sqrt", "rsqrt"]
BINARY = ["add", "sub", "mul", "maximum", "minimum", "eq", "ne", "lt", "le", "gt", "ge"]
# The operands that PyTorch does not differentiate.
CONSTANTS = {"batch_norm": [1, 2], "cross_entropy": [2]}


def normalise(norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, *rest, last_dims, eps: norm(x, x.shape[-last_dims:], *rest, eps=eps)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    documents: Tensor | None = None,
    *,
    causal: bool,
    window: int | None = None,
    scale: float | None = None,
) -> Tensor:
    """PyTorch has no windows or documents, so all that hides a key goes into one mask."""
    distance = torch.arange(k.size(-2)) - torch.arange(q.size(-2))[:, None]
    visible = distance <= 0 if causal else torch.ones_like(distance, dtype=torch.bool)
    if window is not None:
        visible = visible & (distance.abs() < window)
    if documents is not None:
        visible = visible & (documents[..., None, :, None] == documents[..., None, None, :])
    if mask is not None:
        visible = mask.where(visible, -math.inf) if mask.is_floating_point() else mask & visible
    is_grouped = q.dim() == k.dim() == 4
    return F.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=is_grouped)


# Every other operator is the function of its name in `torch.nn.functional` or `torch`.
RENAMED: dict[str, Callable[..., Tensor]] = {
    "gelu": lambda x, tanh: F.gelu(x, approximate="tanh" if tanh else "none"),
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "sum": lambda x, dims, keepdim: x.sum(dims, keepdim),
    "mean": lambda x, dims, keepdim: x.mean(dims, keepdim),
    "max": lambda x, dims, keepdim: x.amax(dims, keepdim),
    "min": lambda x, dims, keepdim: x.amin(dims, keepdim),
    "logsumexp": lambda x, dims, keepdim: x.logsumexp(dims, keepdim),
    "var": lambda x, dims, **rest: x.var(dims, **rest),
    "expand": lambda x, shape: x.expand(shape),
    "cat": lambda *parts, dim: torch.cat(parts, dim),
    "einsum": lambda *operands, equation: torch.einsum(equation, *operands),
    "gather": lambda x, index, dim: x.gather(dim, index),
    "index_select": lambda x, index, dim: x.index_select(dim, index),
    "scatter_add": lambda x, index, source, dim: x.scatter_add(dim, index, source),
    "embedding": lambda weight, index: F.embedding(index, weight),
    "layer_norm": normalise(F.layer_norm),
    "rms_norm": normalise(F.rms_norm),
    "group_norm": lambda x, weight, bias, groups, eps: F.group_norm(x, groups, weight, bias, eps),
    "attention": attention,
}


def floats(*shape: int) -> Tensor:
    """Multiples of 1/8, which are exact in f32 and often tie."""
    return torch.randint(-16, 17, shape).double() / 8


def positive(*shape: int) -> Tensor:
    return floats(*shape).abs() + 0.125


def indices(bound: int, *shape: int) -> Tensor:
    return torch.randint(bound, shape)


def pointwise() -> Iterator[Sample]:
    for op in [*UNARY, "silu"]:
        yield op, [floats(3, 7) * 2], {}
    for op in UNARY_POSITIVE:
        yield op, [positive(3, 7)], {}
    for op in BINARY:
        yield op, [floats(3, 1, 9).round(), floats(4, 9).round()], {}
    for tanh in (False, True):
        yield "gelu", [floats(20) * 2], {"tanh": tanh}
    yield "leaky_relu", [floats(20)], {"slope": 0.2}
    yield "div", [floats(), positive(2, 5)], {}
    yield "pow", [positive(4, 5), floats(5)], {}
    yield "pow", [floats(12).round(), floats(12).abs().round()], {}
    yield "where", [floats(3, 1) > 0, floats(3, 5), floats(5)], {}


def reductions() -> Iterator[Sample]:
    for op in ["sum", "mean", "max", "min", "logsumexp"]:
        yield op, [floats(5, 4, 15)], {"dims": [0, -1], "keepdim": False}
        yield op, [floats()], {"dims": [0], "keepdim": True}
    yield "sum", [floats(2, 0)], {"dims": [1], "keepdim": False}
    yield "var", [floats(7, 41)], {"dims": [0], "keepdim": True, "correction": 1}
    yield "argmax", [floats(41, 7)], {"dim": 0, "keepdim": False}
    for op in ["softmax", "log_softmax", "cumsum"]:
        yield op, [floats(2, 5, 3)], {"dim": 1}
        yield op, [floats(275)], {"dim": -1}
        yield op, [floats()], {"dim": 0}


def rearrangements() -> Iterator[Sample]:
    yield "permute", [floats(5, 6, 9)], {"dims": [2, 0, -2]}
    yield "flip", [floats(5, 6, 9)], {"dims": [0, 2]}
    yield "expand", [floats(3, 1)], {"shape": [2, -1, 4]}
    yield "reshape", [floats(4, 6)], {"shape": [3, -1]}
    yield "narrow", [floats(4, 6)], {"dim": 1, "start": -4, "length": 3}
    yield "tril", [floats(2, 4, 5)], {"diagonal": -1}
    yield "triu", [floats(2, 4, 5)], {"diagonal": 1}
    yield "cat", [floats(n, 25) for n in (3, 0, 11, 1, 2)], {"dim": 0}
    yield "cat", [floats(0), floats(2, 3), floats(2, 1)], {"dim": 1}
    yield "gather", [floats(30, 10), indices(30, 6, 9)], {"dim": 0}
    yield "gather", [floats(), indices(1)], {"dim": 0}
    yield "gather", [floats(5), indices(5, 2, 0)], {"dim": 0}
    yield "index_select", [floats(2, 140), indices(140, 9)], {"dim": 1}
    yield "scatter_add", [floats(30, 10), indices(30, 40, 8), floats(40, 8)], {"dim": 0}
    yield "embedding", [floats(50, 6), indices(50, 3, 8)], {}


def products() -> Iterator[Sample]:
    pairs = [([5], [5]), ([4, 5], [5]), ([5], [2, 5, 3]), ([2, 1, 3, 4], [3, 4, 2])]
    for left, right in [*pairs, ([67, 5], [5, 3]), ([2, 37], [37, 9]), ([3, 0], [0, 2])]:
        yield "matmul", [floats(*left), floats(*right)], {}
    equations = {
        "bij,bkj->kib": [[2, 3, 4], [2, 5, 4]],
        "ii": [[4, 4]],
        "iji->ji": [[3, 2, 3]],
        "...a,...a->...": [[2, 1, 3], [4, 3]],
        "Ba,ac,cb": [[2, 3], [3, 4], [4, 5]],
        "i...,j->ji": [[2, 3], [4]],
    }
    for equation, shapes in equations.items():
        yield "einsum", [floats(*shape) for shape in shapes], {"equation": equation}


def windows() -> Iterator[Sample]:
    def conv(stride: list[int], padding: list[int], dilation: list[int], groups: int) -> Attributes:
        return {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}

    yield "conv1d", [floats(2, 4, 37), floats(6, 2, 5), floats(6)], conv([3], [2], [1], 2)
    yield "conv1d", [floats(3, 11), floats(2, 3, 3), None], conv([2], [4], [2], 1)
    image = floats(2, 3, 6, 7)
    yield "conv2d", [image, floats(4, 3, 3, 2), floats(4)], conv([1, 2], [1, 0], [1, 1], 1)
    yield "conv2d", [image, floats(3, 1, 2, 2), None], conv([1, 1], [0, 1], [2, 3], 3)
    yield "conv2d", [image, floats(2, 3, 1, 1), None], conv([2, 3], [0, 0], [1, 1], 1)
    volume, cube = floats(1, 2, 3, 4, 4), floats(2, 2, 2, 3, 2)
    yield "conv3d", [volume, cube, floats(2)], conv([1, 2, 2], [0, 1, 1], [1, 1, 1], 1)
    pool = {"kernel_size": [3, 2], "stride": [2, 2], "padding": [1, 1]}
    yield "avg_pool2d", [image], pool
    yield "max_pool2d", [image], pool | {"dilation": [1, 1], "ceil_mode": True}
    yield "max_pool2d", [image[0]], pool | {"dilation": [2, 1], "ceil_mode": False}


def layers() -> Iterator[Sample]:
    x, eps = floats(3, 4, 5), {"eps": 1e-5}
    yield "layer_norm", [x, floats(4, 5), floats(4, 5)], {"last_dims": 2} | eps
    yield "rms_norm", [x, floats(5)], {"last_dims": 1} | eps
    yield "group_norm", [x, floats(4), floats(4)], {"groups": 2} | eps
    yield "batch_norm", [x, None, None, floats(4), floats(4)], {"training": True} | eps
    yield "batch_norm", [x, floats(4), positive(4), None, None], {"training": False} | eps
    for reduction in ["mean", "sum", "none"]:
        options = {"ignore_index": 2, "reduction": reduction}
        yield "cross_entropy", [x, indices(4, 3, 5), positive(4)], options
    options = {"ignore_index": -100, "reduction": "mean"}
    yield "cross_entropy", [floats(5), indices(5), None], options
    yield "cross_entropy", [x, positive(3, 4, 5) / 4, positive(4)], options
    q, k, v = floats(2, 4, 7, 3), floats(2, 2, 9, 3), floats(2, 2, 9, 2)
    yield "attention", [q, k, v, None], {"causal": True}
    yield "attention", [q, k, v, floats(7, 9) > -1], {"causal": False}
    yield "attention", [q[0, :2], k, v, floats(2, 1, 7, 9)], {"causal": False}


def hidden_keys() -> Iterator[Sample]:
    def inputs(batch: int, heads: int, group: int, queries: int, keys: int) -> list[Tensor]:
        q = floats(batch, heads * group, queries, 3)
        return [q, floats(batch, heads, keys, 3), floats(batch, heads, keys, 2)]

    yield "attention", [*inputs(1, 1, 2, 17, 17), None], {"causal": True, "window": 4}
    # The last queries are beyond the reach of every key.
    yield "attention", [*inputs(1, 1, 1, 19, 9), None], {"causal": False, "window": 3}
    packed = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 2, 2], [5, 5, 5, 5, 5, 5, 3, 3, 3]])
    yield "attention", [*inputs(2, 1, 2, 9, 9), None, packed], {"causal": True}
    scattered, options = indices(3, 11) - 1, {"causal": False, "window": 6, "scale": 0.75}
    yield "attention", [*inputs(1, 2, 1, 11, 11), floats(11), scattered], options
    blinding = (floats(5, 7) > -1) & torch.tensor([True, False, True, True, False])[:, None]
    yield "attention", [*inputs(1, 1, 3, 5, 7), blinding], {"causal": False}
    yield "attention", [*inputs(1, 1, 3, 1, 65), floats(65) > -1], {"causal": False}
    yield "attention", [*inputs(1, 1, 1, 33, 18), None], {"causal": True}


def encode(tensor: Tensor | None) -> Attributes | None:
    if tensor is None:
        return None
    dtype = {torch.float64: "f32", torch.int64: "i32", torch.bool: "bool"}[tensor.dtype]
    data = tensor.flatten().tolist()
    if dtype == "f32":
        assert all(map(math.isfinite, data))
        data = [float(f"{x:.6g}") for x in data]
    return {"dtype": dtype, "shape": list(tensor.shape), "data": data}


def has_useful_gradient(x: Tensor) -> bool:
    """A negative base has no slope in its exponent."""
    return x.grad is not None and bool(x.grad.isfinite().all())


def make_case(number: int, sample: Sample) -> Attributes:
    op, given, attributes = sample
    operands = [None if x is None else x.clone() for x in given]
    for position, x in enumerate(operands):
        if x is not None and x.is_floating_point() and position not in CONSTANTS.get(op, []):
            x.requires_grad_()
    function = RENAMED.get(op) or getattr(F if hasattr(F, op) else torch, op)
    output = function(*operands, **attributes)
    cotangent = floats(*output.shape) if output.requires_grad else None
    if cotangent is not None:
        output.backward(cotangent)

    inputs = [x for x in operands if x is not None]
    numbers = iter(range(len(inputs)))
    step = {"op": op, "in": [None if x is None else next(numbers) for x in operands]}
    grads = [encode(x.grad) if has_useful_gradient(x) else None for x in inputs]
    return {
        "name": f"{op}-{number}",
        "inputs": [encode(x) for x in inputs],
        "program": [step | attributes],
        "output": encode(output),
        "cotangent": encode(cotangent),
        "grads": grads,
    }


def write(name: str, groups: list[Callable[[], Iterator[Sample]]]) -> None:
    torch.manual_seed(0)
    samples = [sample for group in groups for sample in group()]
    cases = (make_case(number, sample) for number, sample in enumerate(samples))
    lines = (json.dumps(case, separators=(",", ":")) + "\n" for case in cases)
    (Path(__file__).parent / "cases" / f"{name}.jsonl").write_text("".join(lines))


if __name__ == "__main__":
    write(
        "operators", [pointwise, reductions, rearrangements, products, windows, layers, hidden_keys]
    )
