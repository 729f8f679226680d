"""Self-attention within the documents of packed rows."""

import functools
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.block_attention import block_attention
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.gradients import custom_function, listed
from mlx_mlm.ops.layout import Layout, Selection


def attention(
    projections: Sequence[mx.array],
    layout: Layout,
    *,
    heads: int,
    selection: Selection | None = None,
    radius: int | None = None,
    theta: float | None = None,
    dropout: Dropout | None = None,
) -> mx.array:
    """Mix the values of each token's document, giving (queries, width).

    ``projections`` are one to three arrays whose columns, side by side, are queries, keys and values; a fused
    projection need not be split. Each has a row for each token, except that with a ``selection`` the queries
    stand alone and have a row for each slot, as has the noise of ``dropout``. A query sees keys at most ``radius``
    away. ``theta`` is the base of rotary positions.
    """
    return _op(projections, layout, heads, selection, radius, theta, dropout)


@functools.lru_cache(maxsize=16)
def _rotations(length: int, size: int, theta: float) -> mx.array:
    """(length, size): cosines, then sines. The angles are rounded to float32 as in the reference models."""
    frequencies = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    angles = np.arange(length, dtype=np.float32)[:, None] * frequencies
    return mx.array(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))


def _native(
    projections: Sequence[mx.array],
    layout: Layout,
    heads: int,
    selection: Selection | None,
    radius: int | None,
    theta: float | None,
    dropout: Dropout | None,
) -> mx.array:
    queries, width = projections[0].shape[0], sum(array.shape[1] for array in projections) // 3
    context = [
        layout.ends,
        None if selection is None else selection.index,
        None if theta is None else _rotations(layout.length, width // heads, theta),
        None if dropout is None else dropout.noise,
    ]
    numbers = [heads, layout.length if radius is None else radius, *(dropout.numbers if dropout else [0, 0, 1])]

    @custom_function
    def forward(*projections: mx.array) -> list[mx.array]:
        """The result, and the log of each softmax's denominator."""
        return native.run("attention", [*context, *projections], [(queries, width), (heads, queries)], numbers)

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        primals = listed(primals)
        inputs = [*context, *outputs, cotangents[0], *primals]
        return native.run("attention_backward", inputs, [array.shape for array in primals], numbers)

    return forward(*native.widened(*projections))[0].astype(projections[0].dtype)


def _exercise(function: Any) -> list[mx.array]:
    documents = np.array([[0] * 7 + [1] * 4 + [-1], [0] * 12])
    layout, selection = Layout.of(documents), Selection.of(np.arange(24).reshape(2, 12) % 3 == 1)
    drop = Dropout(1, 0.2, mx.arange(8, dtype=mx.uint32))
    return with_gradients(
        lambda *arrays: function(arrays, layout, 2, selection, 3, 100.0, drop), sample(8, 16), sample(24, 32)
    )


_op = Op("attention", block_attention, _exercise, native=_native)
