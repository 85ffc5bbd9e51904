#!/usr/bin/env python3
"""Prints, as one JSON line, how fast a device can copy memory and multiply matrices."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import torch


def seconds(work: Callable[[], object], device: str, repeats: int = 10) -> float:
    """The mean time of a call, after one that warms up."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    work()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    return (time.perf_counter() - start) / repeats


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--side", type=int, default=8192, help="of the square matrices")
    args = parser.parse_args()
    source = torch.randn(4 * args.side**2, device=args.device)
    copying = seconds(partial(torch.empty_like(source).copy_, source), args.device)
    results = {"copy_bytes_per_second": 2 * source.nbytes / copying}
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        matrix = source[: args.side**2].view(args.side, args.side).to(dtype)
        product = seconds(partial(torch.matmul, matrix, matrix), args.device)
        results[f"{name}_flops_per_second"] = 2 * args.side**3 / product
    print(json.dumps(results))


if __name__ == "__main__":
    main()
