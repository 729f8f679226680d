"""The parts of attention in plain MLX: one block of queries, the keys that it reads, and blocks in turn."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.dropout import Dropout, draw
from mlx_mlm.ops.gradients import after, custom_function

WINDOW_BLOCK = 64

# What to add to the scores, from scaled queries, keys, a table, and each key's place less its query's, which is
# (batch or 1, queries, keys).
Terms = Callable[[mx.array, mx.array, mx.array, mx.array], mx.array]


class Queries(NamedTuple):
    """For each query, (rows, queries): the keys it sees, low <= key < high; its document's start; its dropout seed."""

    low: mx.array
    high: mx.array
    start: mx.array
    seed: mx.array
    place: mx.array


class Rule(NamedTuple):
    """How scores become weights. Without ``places``, a token's number serves, since only distances matter."""

    scale: float
    dropout: Dropout | None
    masked: bool = True
    places: mx.array | None = None
    radius: int | None = None  # in those places
    terms: Terms | None = None
    table: mx.array | None = None
    alike: bool = False  # every entry of the batch has the same distances


def attend(q: mx.array, k: mx.array, v: mx.array, keys: mx.array, queries: Queries, rule: Rule) -> mx.array:
    """On (batch, heads, tokens, size), where ``keys`` (batch, tokens) are the keys' numbers."""
    places = keys if rule.places is None else rule.places[mx.clip(keys, 0, rule.places.size - 1)]
    entries = slice(1 if rule.alike else None)
    distances = places[entries, None, :] - queries.place[entries, :, None]
    keys, mask = keys[:, None, None, :], None
    if rule.masked:
        mask = (keys >= queries.low[:, None, :, None]) & (keys < queries.high[:, None, :, None])
        if rule.radius is not None:
            mask &= mx.abs(distances[:, None]) <= rule.radius
    if rule.dropout is None and rule.terms is None:
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=rule.scale, mask=mask)
    q = q * rule.scale
    scores = q @ k.swapaxes(-1, -2)
    if rule.terms is not None and rule.table is not None:
        scores = scores + rule.terms(q, k, rule.table, distances)
    if mask is not None:
        scores = mx.where(mask, scores, mx.finfo(scores.dtype).min)
    weights = mx.softmax(scores, axis=-1, precise=True).astype(v.dtype)
    if rule.dropout is not None:
        seeds = draw(queries.seed[:, None, :, None], mx.arange(q.shape[1])[:, None, None])
        weights = rule.dropout.apply(weights, draw(seeds, keys - queries.start[:, None, :, None]))
    return weights @ v


def spans(k: mx.array, v: mx.array, firsts: mx.array, span: int) -> tuple[mx.array, mx.array, mx.array]:
    """Keys and values, (rows x blocks, heads, span, size), from each block's first token on; and their numbers."""
    rows, length = k.shape[0], k.shape[2]
    keys = mx.minimum(firsts, mx.arange(1, rows + 1)[:, None] * length - span).reshape(-1, 1) + mx.arange(span)
    k, v = (array.swapaxes(1, 2)[keys // length, keys % length].swapaxes(1, 2) for array in (k, v))
    return k, v, keys


def windows(k: mx.array, v: mx.array, first: int, blocks: int, span: int) -> tuple[mx.array, mx.array, mx.array]:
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


def attend_to_spans(
    q: mx.array, k: mx.array, v: mx.array, keys: mx.array, queries: Queries, block: int, rule: Rule
) -> mx.array:
    """Make each block of queries one entry of a batch, as its keys and values are."""
    rows, heads, count, size = q.shape
    q = q.swapaxes(1, 2)
    if spare := -count % block:
        q = mx.pad(q, [(0, 0), (0, spare), (0, 0), (0, 0)])
        queries = Queries(*(mx.pad(array, [(0, 0), (0, spare)], mode="edge") for array in queries))
    queries = Queries(*(array.reshape(-1, block) for array in queries))
    q = q.reshape(-1, block, heads, size).swapaxes(1, 2)
    mixed = attend(q, k, v, keys, queries, rule)
    return mixed.swapaxes(1, 2).reshape(rows, -1, heads, size)[:, :count].swapaxes(1, 2)


def in_turn(part: Callable[..., mx.array], step: int, q: mx.array, *shared: mx.array) -> mx.array:
    """``part`` on ``step`` queries at a time, each finished before the next begins; likewise backward."""
    firsts = range(0, q.shape[2], step)

    @custom_function
    def forward(q: mx.array, *shared: mx.array) -> mx.array:
        done: list[mx.array] = []
        for first in firsts:
            done.append(part(first, *after([q[:, :, first : first + step]], done[-1:]), *shared))
        return mx.concatenate(done, axis=2)

    @forward.vjp
    def _(primals: Any, cotangent: mx.array, _output: mx.array) -> list[mx.array]:
        q, *shared = primals
        dq: list[mx.array] = []
        sums: list[mx.array] = []
        for first in firsts:
            cut = (slice(None), slice(None), slice(first, first + step))
            some = after([q[cut], *shared], [cotangent, *dq[-1:], *sums])
            own, *others = mx.vjp(lambda *arrays, first=first: part(first, *arrays), some, [cotangent[cut]])[1]
            dq.append(own)
            sums = [a.astype(mx.float32) + b for a, b in zip(sums, others, strict=True)] if sums else others
        return [mx.concatenate(dq, axis=2), *(total.astype(x.dtype) for total, x in zip(sums, shared, strict=True))]

    return forward(q, *shared)
