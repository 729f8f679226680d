"""Attention in plain MLX, a block of queries at a time: the reference, and the path that a GPU takes.

Each block reads only a span of keys around it: the window in a sliding layer, and otherwise as many as the batch's
documents can need. At most ``BLOCK`` scores for each token and head exist at once, forward or backward.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.dispatch import backend
from mlx_mlm.ops.dropout import Dropout, draw
from mlx_mlm.ops.gradients import after, custom_function
from mlx_mlm.ops.layout import BLOCK, Layout, Selection

WINDOW_BLOCK = 64
FUSED_HEAD_SIZES = (64, 128)  # with these and no mask, Metal's attention holds no scores, forward or backward


class _Queries(NamedTuple):
    """For each query, (rows, queries): the keys it sees, low <= key < high; its document's start; its dropout seed."""

    low: mx.array
    high: mx.array
    start: mx.array
    seed: mx.array


def block_attention(
    projections: Sequence[mx.array],
    layout: Layout,
    heads: int,
    selection: Selection | None,
    radius: int | None,
    theta: float | None,
    dropout: Dropout | None,
) -> mx.array:
    rows, length = layout.rows, layout.length
    width = sum(array.shape[1] for array in projections) // 3
    q, k, v = (part for array in projections for part in mx.split(array, array.shape[1] // width, axis=1))
    tokens = mx.arange(rows * length).reshape(rows, length)
    seeds = tokens if dropout is None else dropout.seeds()
    if selection is not None:
        q, tokens = q[selection.grid], selection.index[selection.grid]
        seeds = tokens if dropout is None else seeds[selection.grid]
        # A spare cell may name a token of a later row. It is never read, but it must have keys to see.
        tokens = tokens % length + mx.arange(rows)[:, None] * length
    q, k, v = (array.reshape(rows, -1, heads, width // heads).swapaxes(1, 2) for array in (q, k, v))
    if theta is not None:
        q, k = _rotate(q, theta, None if selection is None else tokens % length), _rotate(k, theta, None)

    if radius is not None and radius >= length - 1:
        radius = None
    masked = radius is not None or not layout.whole
    if not masked and dropout is None and backend() == "metal" and width // heads in FUSED_HEAD_SIZES:
        mixed = _attend(q, k, v, None, None, None)
    else:
        low, high = start, _ = layout.starts[tokens], layout.ends[tokens]
        block, span, windowed = BLOCK, layout.span, False
        if radius is not None:
            low, high = mx.maximum(low, tokens - radius), mx.minimum(high, tokens + radius + 1)
            if (window := WINDOW_BLOCK * (1 + -(-2 * radius // WINDOW_BLOCK))) < span:
                block, span, windowed = WINDOW_BLOCK, window, True
        if selection is not None:  # A block of selected tokens may lie anywhere in its row.
            block, span = BLOCK, length
        queries = _Queries(low, high, start, seeds.reshape(tokens.shape))
        step = block * max(1, length * BLOCK // (block * span))

        def part(first: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
            some = _Queries(*(array[:, first : first + step] for array in queries))
            if span < length and windowed and radius is not None:
                blocks = -(-q.shape[2] // block)
                return _attend_to_spans(q, *_windows(k, v, first - radius, blocks, span), some, block, dropout)
            if span < length:
                return _attend_to_spans(q, *_spans(k, v, some.low[:, ::block], span), some, block, dropout)
            keys = mx.arange(rows * length).reshape(rows, length)
            return _attend(q, k, v, _mask(some, keys) if masked else None, dropout, (some, keys))

        mixed = _in_turn(part, step, q, k, v)
    mixed = mixed.swapaxes(1, 2).reshape(-1, width)
    return mixed if selection is None else mixed[selection.cells]


def _rotate(x: mx.array, theta: float, positions: mx.array | None) -> mx.array:
    """Rotary positions are relative, so packed documents can count from the start of their row."""
    rows, heads, count, size = x.shape
    if positions is None:
        return mx.fast.rope(x, size, traditional=False, base=theta, scale=1.0, offset=0)
    alone = x.swapaxes(1, 2).reshape(rows * count, heads, 1, size)
    alone = mx.fast.rope(alone, size, traditional=False, base=theta, scale=1.0, offset=positions.reshape(-1))
    return alone.reshape(rows, count, heads, size).swapaxes(1, 2)


def _mask(queries: _Queries, keys: mx.array) -> mx.array:
    keys = keys[:, None, None, :]
    return (keys >= queries.low[:, None, :, None]) & (keys < queries.high[:, None, :, None])


def _attend(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    mask: mx.array | None,
    dropout: Dropout | None,
    places: tuple[_Queries, mx.array] | None,
) -> mx.array:
    scale = q.shape[-1] ** -0.5
    if dropout is None or places is None:
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask)
    scores = (q * scale) @ k.swapaxes(-1, -2)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    queries, keys = places
    seeds = draw(queries.seed[:, None, :, None], mx.arange(q.shape[1])[:, None, None])
    draws = draw(seeds, keys[:, None, None, :] - queries.start[:, None, :, None])
    return dropout.apply(mx.softmax(scores, axis=-1, precise=True), draws) @ v


def _spans(k: mx.array, v: mx.array, firsts: mx.array, span: int) -> tuple[mx.array, mx.array, mx.array]:
    """Keys and values, (rows x blocks, heads, span, size), from each block's first token on; and their numbers."""
    rows, length = k.shape[0], k.shape[2]
    keys = mx.minimum(firsts, mx.arange(1, rows + 1)[:, None] * length - span).reshape(-1, 1) + mx.arange(span)
    k, v = (array.swapaxes(1, 2)[keys // length, keys % length].swapaxes(1, 2) for array in (k, v))
    return k, v, keys


def _windows(k: mx.array, v: mx.array, first: int, blocks: int, span: int) -> tuple[mx.array, mx.array, mx.array]:
    """The same for spans at fixed places, as shifted views: a gather's gradient would need atomic additions."""
    (rows, heads, length, size), shifts = k.shape, span // WINDOW_BLOCK
    end = first + (blocks + shifts - 1) * WINDOW_BLOCK

    def windows(x: mx.array) -> mx.array:
        beyond = (max(0, -first), max(0, end - length))  # No query sees these.
        x = mx.pad(x.swapaxes(1, 2)[:, max(0, first) : end], [(0, 0), beyond, (0, 0), (0, 0)])
        x = x.reshape(rows, -1, WINDOW_BLOCK, heads, size)
        x = mx.concatenate([x[:, shift : shift + blocks] for shift in range(shifts)], axis=2)
        return x.reshape(-1, span, heads, size).swapaxes(1, 2)

    firsts = mx.arange(rows)[:, None] * length + mx.arange(first, first + blocks * WINDOW_BLOCK, WINDOW_BLOCK)
    return windows(k), windows(v), firsts.reshape(-1, 1) + mx.arange(span)


def _attend_to_spans(
    q: mx.array, k: mx.array, v: mx.array, keys: mx.array, queries: _Queries, block: int, dropout: Dropout | None
) -> mx.array:
    """Make each block of queries one entry of a batch, as its keys and values are."""
    rows, heads, count, size = q.shape
    q = q.swapaxes(1, 2)
    if spare := -count % block:
        q = mx.pad(q, [(0, 0), (0, spare), (0, 0), (0, 0)])
        queries = _Queries(*(mx.pad(array, [(0, 0), (0, spare)], mode="edge") for array in queries))
    queries = _Queries(*(array.reshape(-1, block) for array in queries))
    q = q.reshape(-1, block, heads, size).swapaxes(1, 2)
    mixed = _attend(q, k, v, _mask(queries, keys), dropout, (queries, keys))
    return mixed.swapaxes(1, 2).reshape(rows, -1, heads, size)[:, :count].swapaxes(1, 2)


def _in_turn(part: Callable[..., mx.array], step: int, q: mx.array, k: mx.array, v: mx.array) -> mx.array:
    """``part`` on ``step`` queries at a time, each finished before the next begins; likewise backward."""
    firsts = range(0, q.shape[2], step)

    @custom_function
    def forward(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        done: list[mx.array] = []
        for first in firsts:
            done.append(part(first, *after([q[:, :, first : first + step]], done[-1:]), k, v))
        return mx.concatenate(done, axis=2)

    @forward.vjp
    def _(primals: Any, cotangent: mx.array, _output: mx.array) -> list[mx.array]:
        q, k, v = primals
        dq: list[mx.array] = []
        sums: list[mx.array] = []
        for first in firsts:
            cut = (slice(None), slice(None), slice(first, first + step))
            some = after([q[cut], k, v], [cotangent, *dq[-1:], *sums])
            own, *shared = mx.vjp(lambda *arrays, first=first: part(first, *arrays), some, [cotangent[cut]])[1]
            dq.append(own)
            sums = [a.astype(mx.float32) + b for a, b in zip(sums, shared, strict=True)] if sums else shared
        return [mx.concatenate(dq, axis=2), *(total.astype(k.dtype) for total in sums)]

    return forward(q, k, v)
