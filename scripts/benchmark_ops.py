#!/usr/bin/env python3
"""The fused loss and block attention in plain MLX, which is the code that a GPU runs, against the obvious way.

Each case is forward and backward. Memory is MLX's own peak, less the inputs.
"""

import argparse
import functools
import statistics
import time

import mlx_mlm

# isort: split
import mlx.core as mx
import numpy as np
from bench.switches import dense_attention, unfused_loss

from mlx_mlm.ops.block_attention import block_attention
from mlx_mlm.ops.dispatch import backend, reference_path
from mlx_mlm.ops.layout import Layout


def measure(function, arrays):
    mx.synchronize()
    mx.reset_peak_memory()
    resting, began = mx.get_active_memory(), time.perf_counter()
    # A CPU stream would otherwise allocate dozens of ops ahead of its work.
    limit = mx.set_memory_limit(resting) if backend() == "native" else None
    mx.eval(function(*arrays))
    if limit:
        mx.set_memory_limit(limit)
    return time.perf_counter() - began, (mx.get_peak_memory() - resting) / 2**20


def compare(title, ours, plain, arrays, rounds=3):
    mx.eval(arrays)
    sides = [mx.compile(mx.value_and_grad(function, tuple(range(len(arrays))))) for function in (ours, plain)]
    results = [[measure(side, arrays) for side in sides] for _ in range(1 + rounds)][1:]
    ratio = statistics.median(b[0] / a[0] for a, b in results)
    (seconds, memory), (_, other) = results[-1]
    print(f"{title}: {ratio:.2f} x as fast ({seconds:.2f} s); {memory:,.0f} against {other:,.0f} MB", flush=True)


def summed(attend, layout, radius, qkv):
    return attend([qkv], layout, 1, None, radius, 10_000.0, None).sum()


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows, size, width = 4096, 30522, 128
    targets = mlx_mlm.Targets(mx.random.randint(0, size, (rows,)), mx.ones(rows))
    arrays = [mx.random.normal(shape) * 0.1 for shape in [(rows, width), (size, width), (size,)]]
    fused = lambda *arrays: mlx_mlm.masked_loss(*arrays, targets, chunk_rows=1024).loss  # noqa: E731
    with reference_path("masked_loss" if backend() == "native" else "none"):
        compare(f"Loss, {rows:,} targets", fused, lambda *arrays: unfused_loss(*arrays, targets).loss, arrays)
    for kind, piece, radius in [
        ("window of 128", 8192, 64),
        ("one document", 8192, None),
        ("documents of 200", 200, None),
    ]:
        for length in (2048, 8192):
            layout = Layout.of(np.arange(length)[None] // piece)
            sides = [functools.partial(summed, attend, layout, radius) for attend in (block_attention, dense_attention)]
            compare(f"One head of attention, {length:,} tokens, {kind}", *sides, [mx.random.normal((length, 192))])


if __name__ == "__main__":
    main()
