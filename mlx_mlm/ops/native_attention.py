"""Calling the attention kernels. cpu/attention.h names their inputs and numbers."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.block_attention import PLAIN, ScoreOptions
from mlx_mlm.ops.blocks import columns_of
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import is_forward_only
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.gradients import as_list, custom_function
from mlx_mlm.ops.layout import CrossLayout, Layout, Selection
from mlx_mlm.ops.rotary import Theta, rotation_table, token_rotations

UNLIMITED = 2**31  # as a radius


def native_attention(
    projections: Sequence[mx.array],
    layout: Layout,
    heads: int,
    selection: Selection | None,
    radius: int | None,
    theta: Theta | None,
    dropout: Dropout | None,
    scoring: ScoreOptions = PLAIN,
    kernel: str = "attention",
    entries: mx.array | None = None,
    extra_numbers: Sequence[float] = (),
) -> mx.array:
    size, positioned, rotations = columns_of(projections)[0].width // heads, layout.limit is not None, None
    if theta is not None:
        rotations = token_rotations(layout, size, theta) if positioned else rotation_table(layout.length, size, theta)
    index, noise = None if selection is None else selection.index, None if dropout is None else dropout.noise
    positions = layout.offsets if positioned else None
    context = [layout.ends, index, rotations, noise, positions, None, layout.key_ends, layout.ranks, entries]
    numbers = [*_numbers(heads, size, radius, scoring, dropout), *extra_numbers]
    if is_forward_only() and dropout is None and scoring.table is None and size % 4 == 0:
        numbers[3] *= math.log2(math.e)
        inputs, shape = [*context, None, *native.as_float32(*projections)], (len(projections[0]), heads * size)
        return native.run("inference_attention", inputs, [shape], numbers)[0].astype(projections[0].dtype)
    return _run(kernel, projections, scoring.table, heads, context, numbers)


def native_cross_attention(
    projections: Sequence[mx.array], cross_layout: CrossLayout, heads: int, scale: float | None, dropout: Dropout | None
) -> mx.array:
    noise = None if dropout is None else dropout.noise
    context = [cross_layout.ends, None, None, noise, None, cross_layout.keys, None, None, None]
    numbers = _numbers(heads, columns_of(projections)[0].width // heads, None, ScoreOptions(scale), dropout)
    return _run("attention", projections, None, heads, context, numbers)


def _numbers(heads: int, size: int, radius: int | None, scoring: ScoreOptions, dropout: Dropout | None) -> list[float]:
    scale = float(np.float32(1) / np.sqrt(np.float32(size))) if scoring.scale is None else scoring.scale
    drop = dropout.numbers if dropout else [0, 0, 1]
    return [heads, UNLIMITED if radius is None else radius, scoring.causal, scale, *drop]


def _run(
    kernel: str,
    projections: Sequence[mx.array],
    table: mx.array | None,
    heads: int,
    context: Sequence[mx.array | None],
    numbers: Sequence[float],
) -> mx.array:
    queries, width, count = projections[0].shape[0], columns_of(projections)[0].width, len(projections)

    def inputs(primals: Sequence[mx.array], *saved: mx.array) -> list[mx.array | None]:
        return [*context, None if table is None else primals[count], *saved, *primals[:count]]

    @custom_function
    def forward(*primals: mx.array) -> list[mx.array]:
        """The result, and the log of each softmax's denominator."""
        return native.run(kernel, inputs(primals), [(queries, width), (heads, queries)], numbers)

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        primals = as_list(primals)
        shapes = [array.shape for array in primals]
        return native.run(f"{kernel}_backward", inputs(primals, *outputs, cotangents[0]), shapes, numbers)

    return forward(*native.as_float32(*projections, table))[0].astype(projections[0].dtype)
