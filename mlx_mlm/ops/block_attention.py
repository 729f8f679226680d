"""Attention in plain MLX, a block of queries at a time: the reference, and the path that a GPU takes.

Each block reads only a span of keys around it: the window in a sliding layer, and otherwise as many as the batch's
documents can need. At most ``BLOCK`` scores for each token and head exist at once, forward or backward.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from mlx_mlm.ops.blocks import WINDOW_BLOCK, Queries, Rule, Terms, attend, attend_to_spans, in_turn, spans, windows
from mlx_mlm.ops.dispatch import backend
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.layout import BLOCK, Facing, Layout, Selection
from mlx_mlm.ops.rotary import rotate, rotate_by, token_rotations

FUSED_HEAD_SIZES = (64, 128)  # with these and no mask, Metal's attention holds no scores, forward or backward


class Scoring(NamedTuple):
    """Departures from plain attention. ``terms`` read the ``table``, which gets a gradient."""

    scale: float | None = None
    causal: bool = False
    terms: Terms | None = None
    table: mx.array | None = None


PLAIN = Scoring()


def separate(projections: Sequence[mx.array]) -> list[mx.array]:
    """Queries, keys and values."""
    width = sum(array.shape[1] for array in projections) // 3
    return [part for array in projections for part in mx.split(array, array.shape[1] // width, axis=1)]


def block_attention(
    projections: Sequence[mx.array],
    layout: Layout,
    heads: int,
    selection: Selection | None,
    radius: int | None,
    theta: float | None,
    dropout: Dropout | None,
    scoring: Scoring = PLAIN,
) -> mx.array:
    rows, length, placed = layout.rows, layout.length, layout.limit is not None
    q, k, v = separate(projections)
    width, size = q.shape[1], q.shape[1] // heads
    tokens = keys = mx.arange(rows * length).reshape(rows, length)
    seeds = tokens if dropout is None else dropout.seeds()
    if selection is not None:
        q, tokens = q[selection.grid], selection.index[selection.grid]
        seeds = tokens if dropout is None else seeds[selection.grid]
        # A spare cell may name a token of a later row. It is never read, but it must have keys to see.
        tokens = tokens % length + mx.arange(rows)[:, None] * length
    q, k, v = (array.reshape(rows, -1, heads, size).swapaxes(1, 2) for array in (q, k, v))
    if theta is not None and placed:
        turns = token_rotations(layout, size, theta)
        q, k = rotate_by(q, turns[tokens]), rotate_by(k, turns[keys])
    elif theta is not None:
        q, k = rotate(q, theta, None if selection is None else tokens % length), rotate(k, theta, None)

    if radius is not None and radius >= layout.farthest:
        radius = None
    masked = radius is not None or not layout.whole or scoring.causal
    scale = size**-0.5 if scoring.scale is None else scoring.scale
    if not masked and dropout is None and scoring.terms is None and backend() == "metal" and size in FUSED_HEAD_SIZES:
        mixed = mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=None)
    else:
        low, high = start, _ = layout.starts[tokens], layout.ends[tokens]
        block, span, windowed, reach = BLOCK, layout.span, False, 0
        if radius is not None:
            reach = layout.repeats * (radius + 1) - 1  # the most tokens that the radius can hold
            low, high = mx.maximum(low, tokens - reach), mx.minimum(high, tokens + reach + 1)
            if (window := WINDOW_BLOCK * (1 + -(-2 * reach // WINDOW_BLOCK))) < span:
                block, span, windowed = WINDOW_BLOCK, window, True
        if scoring.causal:
            high = tokens + 1
        if selection is not None:  # A block of selected tokens may lie anywhere in its row.
            block, span = BLOCK, length
        queries = Queries(low, high, start, seeds.reshape(tokens.shape), layout.offsets[tokens] if placed else tokens)
        step = block * max(1, length * BLOCK // (block * span))
        common = Rule(scale, dropout, masked or span < length, terms=scoring.terms)
        if placed:
            common = common._replace(places=layout.offsets, radius=radius)

        def part(first: int, q: mx.array, k: mx.array, v: mx.array, table: mx.array | None = None) -> mx.array:
            some, rule = Queries(*(array[:, first : first + step] for array in queries)), common._replace(table=table)
            if span < length and windowed:
                blocks = -(-q.shape[2] // block)
                return attend_to_spans(q, *windows(k, v, first - reach, blocks, span), some, block, rule)
            if span < length:
                return attend_to_spans(q, *spans(k, v, some.low[:, ::block], span), some, block, rule)
            return attend(q, k, v, keys, some, rule._replace(alike=selection is None and not placed))

        mixed = in_turn(part, step, q, k, v, *([] if scoring.table is None else [scoring.table]))
    mixed = mixed.swapaxes(1, 2).reshape(-1, width)
    return mixed if selection is None else mixed[selection.cells]


def block_cross_attention(
    projections: Sequence[mx.array], facing: Facing, heads: int, scale: float | None, dropout: Dropout | None
) -> mx.array:
    rows, width = facing.rows, projections[0].shape[1]
    q, k, v = (array.reshape(rows, -1, heads, width // heads).swapaxes(1, 2) for array in projections)
    low, high = (bound.reshape(rows, -1) for bound in (facing.keys[0], facing.keys[1]))
    seeds = low if dropout is None else dropout.seeds().reshape(rows, -1)
    queries = Queries(low, mx.maximum(high, low + 1), low, seeds, low)  # Padding is given a key, and zeroed below.
    keys = mx.arange(rows * k.shape[2]).reshape(rows, -1)
    rule = Rule((width // heads) ** -0.5 if scale is None else scale, dropout)

    def part(first: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return attend(q, k, v, keys, Queries(*(array[:, first : first + BLOCK] for array in queries)), rule)

    mixed = in_turn(part, BLOCK, q, k, v).swapaxes(1, 2).reshape(-1, width)
    return mx.where((high > low).reshape(-1, 1), mixed, 0)
