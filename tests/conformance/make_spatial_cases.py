#!/usr/bin/env python3
"""Writes `cases/spatial.jsonl`: operators that resize, sample, pad and fold images."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from make_cases import RENAMED, Attributes, Sample, floats, write
from torch import Tensor


def padded_conv(x: Tensor, weight: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
    """Only PyTorch's layers have a `padding_mode`."""
    layer = getattr(torch.nn, f"Conv{weight.dim() - 2}d")
    inputs = weight.size(1) * options.get("groups", 1)
    module = layer(inputs, weight.size(0), weight.shape[2:], bias=bias is not None, **options)
    parameters = {"weight": weight} | ({} if bias is None else {"bias": bias})
    return torch.func.functional_call(module, parameters, x)


def avg_pool(x: Tensor, kernel_size: list[int], **options: Any) -> Tensor:
    return getattr(F, f"avg_pool{len(kernel_size)}d")(x, kernel_size, **options)


def max_pool_indices(x: Tensor, kernel_size: list[int], **options: Any) -> Tensor:
    return getattr(F, f"max_pool{len(kernel_size)}d_with_indices")(x, kernel_size, **options)[1]


def adaptive_max_pool_indices(x: Tensor, output_size: list[int]) -> Tensor:
    return getattr(F, f"adaptive_max_pool{len(output_size)}d_with_indices")(x, output_size)[1]


RENAMED.update(
    padded_conv=padded_conv,
    avg_pool=avg_pool,
    max_pool_indices=max_pool_indices,
    adaptive_max_pool_indices=adaptive_max_pool_indices,
    pad_mode=F.pad,
    sliding_view=Tensor.unfold,
)


def resizings() -> Iterator[Sample]:
    def resize(shape: list[int], mode: str, **options: Any) -> Sample:
        return "interpolate", [floats(*shape)], {"mode": mode} | options

    yield resize([1, 2, 3, 4], "nearest", scale_factor=[2.0, 3.0])
    yield resize([1, 2, 6, 5], "nearest-exact", size=[2, 8])
    yield resize([2, 2, 9], "nearest", scale_factor=[0.7])
    yield resize([1, 2, 3, 4], "bilinear", scale_factor=[2.0, 2.0])
    yield resize([1, 1, 4, 3], "bilinear", size=[8, 9], align_corners=True)
    # No short pattern repeats in this ratio, so it is a gather.
    yield resize([1, 2, 29], "linear", size=[35])
    yield resize([1, 2, 9], "linear", scale_factor=[1.7], recompute_scale_factor=True)
    yield resize([1, 1, 2, 8, 3], "trilinear", size=[3, 2, 1])
    yield resize([1, 1, 3, 4], "bicubic", scale_factor=[2.0, 1.6])
    yield resize([1, 1, 29, 2], "bicubic", size=[35, 1], align_corners=True)
    yield resize([1, 1, 8, 9], "bilinear", size=[4, 2], antialias=True)
    yield resize([1, 1, 11, 3], "bicubic", size=[4, 5], antialias=True)
    yield resize([1, 2, 5, 6], "area", size=[3, 2])


def grids() -> Iterator[Sample]:
    def options(mode: str, padding_mode: str, align_corners: bool) -> Attributes:
        return {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}

    # The points often lie on a sample, halfway between two, or outside.
    for mode, padding_mode, align_corners in [
        ("bilinear", "zeros", False),
        ("bilinear", "reflection", True),
        ("nearest", "border", False),
        ("bicubic", "reflection", False),
        ("bicubic", "zeros", True),
    ]:
        operands: list[Tensor | None] = [floats(2, 2, 3, 4), floats(2, 2, 4, 2)]
        yield "grid_sample", operands, options(mode, padding_mode, align_corners)
    volume, points = floats(1, 2, 2, 3, 4), floats(1, 2, 2, 3, 3) * 0.75
    yield "grid_sample", [volume, points], options("bilinear", "border", True)
    yield "affine_grid", [floats(2, 2, 3)], {"size": [2, 1, 3, 4], "align_corners": False}
    yield "affine_grid", [floats(1, 3, 4)], {"size": [1, 1, 2, 3, 2], "align_corners": True}


def convolutions() -> Iterator[Sample]:
    options: Attributes = {"stride": [3], "padding": [1], "output_padding": [2], "groups": 2}
    yield "conv_transpose1d", [floats(2, 4, 5), floats(4, 3, 4), floats(6)], options
    yield (
        "conv_transpose1d",
        [floats(2, 6), floats(2, 2, 3), None],
        {"stride": [2], "dilation": [3]},
    )
    image = floats(1, 2, 3, 4)
    yield "conv_transpose2d", [image, floats(2, 2, 2, 2), floats(2)], {"stride": [2, 2]}
    options = {"padding": [1, 0], "dilation": [1, 2], "output_padding": [0, 1]}
    yield "conv_transpose2d", [image, floats(2, 2, 3, 2), None], options
    options = {"stride": [2, 1, 2], "padding": [1, 0, 0]}
    yield "conv_transpose3d", [floats(1, 2, 2, 2, 2), floats(2, 1, 3, 2, 1), None], options
    options = {"padding": "same", "padding_mode": "zeros"}
    yield "padded_conv", [image, floats(2, 2, 2, 3), floats(2)], options
    options = {"padding": "same", "padding_mode": "circular", "dilation": [3]}
    yield "padded_conv", [floats(2, 7), floats(3, 2, 2), None], options
    options = {"padding": [1, 2], "padding_mode": "reflect", "stride": [1, 2]}
    yield "padded_conv", [image, floats(1, 2, 3, 3), None], options


def pools() -> Iterator[Sample]:
    image = floats(2, 5, 7)
    yield "adaptive_avg_pool1d", [floats(1, 29)], {"output_size": [35]}
    yield "adaptive_avg_pool2d", [image], {"output_size": [3, 4]}
    yield "adaptive_avg_pool3d", [floats(1, 2, 4, 6)], {"output_size": [1, 2, 2]}
    yield "adaptive_max_pool1d", [floats(2, 35)], {"output_size": [29]}
    yield "adaptive_max_pool2d", [image.round()], {"output_size": [2, 3]}
    yield "adaptive_max_pool_indices", [floats(1, 3, 4, 5).round()], {"output_size": [2, 2, 3]}
    pool = {"kernel_size": [3, 2], "stride": [2, 2], "padding": [1, 1], "ceil_mode": True}
    yield "max_pool_indices", [image.round()], pool
    yield "avg_pool", [image], pool | {"count_include_pad": False}
    yield "avg_pool", [image], pool | {"divisor_override": 5}


def rearrangements() -> Iterator[Sample]:
    yield "pad_mode", [floats(1, 3, 4)], {"pad": [3, 1, 0, 2], "mode": "reflect"}
    yield "pad_mode", [floats(1, 2, 1, 3)], {"pad": [1, 2, 2, 0, 1, 1], "mode": "replicate"}
    yield "pad_mode", [floats(2, 4)], {"pad": [4, 1], "mode": "circular"}
    yield "pixel_shuffle", [floats(8, 2, 3)], {"upscale_factor": 2}
    yield "pixel_unshuffle", [floats(2, 1, 3, 6)], {"downscale_factor": 3}
    yield "sliding_view", [floats(2, 8, 2)], {"dimension": 1, "size": 3, "step": 2}
    patches = {"kernel_size": [2, 2], "stride": [2, 1], "padding": [1, 0], "dilation": [1, 2]}
    yield "unfold", [floats(1, 2, 3, 5)], patches
    yield "fold", [floats(8, 6)], patches | {"output_size": [3, 5]}


if __name__ == "__main__":
    write("spatial", [resizings, grids, convolutions, pools, rearrangements])
