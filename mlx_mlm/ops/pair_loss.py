"""Losses between a student's and a teacher's scores for every pair of tokens in a document.

A score is the scaled product of a query and a key, as in attention. Scores exist for one block of queries at a time:
the forward pass computes the gradients too while a block is in memory, as the losses over a vocabulary do.
"""

from collections.abc import Callable, Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.blocks import Block, BlockSum, Columns, row_blocks, window_blocks, window_sizes
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, is_forward_only, sample
from mlx_mlm.ops.functions import exp_minus
from mlx_mlm.ops.gradients import custom_function, delay_until
from mlx_mlm.ops.layout import Layout

BLOCK_SCORES = 1024  # A block has this many scores, of all heads together, for each token of the batch.
_BLOCK_ARRAYS = 8  # of a block's size, at once
_HIDDEN = -1e30  # the score of a key in another document

# From the student's scores, the teacher's, and which of them count: each query's loss, and the loss's gradient.
Comparison = Callable[[mx.array, mx.array, mx.array], tuple[mx.array, mx.array]]


def _row_sums(x: mx.array) -> mx.array:
    """On a CPU, a product adds faster than ``sum`` does."""
    return (x.reshape(-1, x.shape[-1]) @ mx.ones(x.shape[-1])).reshape(*x.shape[:-1], 1)


def squared_error(student: mx.array, teacher: mx.array, counted: mx.array) -> tuple[mx.array, mx.array]:
    errors = (student - teacher) * counted
    return _row_sums(errors * errors), 2 * errors


def divergence(student: mx.array, teacher: mx.array, counted: mx.array) -> tuple[mx.array, mx.array]:
    """KL(teacher ‖ student) of the softmaxes. A query of padding has no key that counts, and so gives zero."""
    ours, theirs = (mx.where(counted, scores, _HIDDEN) for scores in (student, teacher))
    our_gaps, their_gaps = (scores.max(axis=-1, keepdims=True) - scores for scores in (ours, theirs))
    our_powers, their_powers = exp_minus(our_gaps), exp_minus(their_gaps)
    our_total, their_total = _row_sums(our_powers), _row_sums(their_powers)
    losses = _row_sums(their_powers * (our_gaps - their_gaps)) / their_total + mx.log(our_total / their_total)
    return losses, our_powers * (1 / our_total) - their_powers * (1 / their_total)


def _blocks(layout: Layout, heads: int) -> Iterator[Block]:
    """If documents are short, a block reads only the keys near its queries."""
    tokens = layout.starts.size
    scores = max(1, tokens * BLOCK_SCORES // heads)
    size, margin = window_sizes(layout.longest)
    if layout.longest < layout.length and size * (size + 2 * margin) <= scores:
        return window_blocks(tokens, layout.longest, scores)
    return row_blocks(layout.rows, layout.length, layout.length, scores)


def score_bytes(length: int, heads: int) -> int:
    """The memory of the scores of :func:`pair_loss`, for each token in rows of ``length``."""
    if _op.choice().path == "native":
        return 4 * heads
    return 4 * _BLOCK_ARRAYS * min(max(BLOCK_SCORES, heads), heads * length)


def pair_loss(
    compare: Comparison, student: list[mx.array], teacher: list[mx.array], layout: Layout, real: mx.array, heads: int
) -> mx.array:
    """The sum of ``compare`` over the tokens that are ``real``, and its mean over heads. It is computed in float32.

    Each model gives its queries and keys, (tokens, width), or one array that is both. The models' widths may differ.
    """
    wanted = [mx.stop_gradient(x).astype(mx.float32) for x in teacher]
    ends = mx.where(real, layout.ends, layout.starts)  # Padding has no keys.
    with_gradients = not is_forward_only()

    @custom_function
    def forward(*arrays: mx.array) -> list[mx.array]:
        return _op(compare, arrays, wanted, layout._replace(ends=ends), heads, with_gradients)

    @forward.vjp
    def _(_primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        return [gradient * cotangents[0] for gradient in outputs[1:]]

    return forward(*(x.astype(mx.float32) for x in student))[0]


def _reference(
    compare: Comparison, student: Any, teacher: Any, layout: Layout, heads: int, with_gradients: bool
) -> list[mx.array]:
    """The loss; then, if wanted, a gradient for each of the student's arrays."""

    def by_head(arrays: Any, block: Block, earlier: list[mx.array]) -> list[mx.array]:
        """The block's queries and keys. They wait for ``earlier`` results, so one block runs at a time."""
        columns = (Columns(x, 0, x.shape[1]) for x in (arrays[0], arrays[-1]))
        return delay_until([each.by_head(spans, heads) for each, spans in zip(columns, block, strict=True)], earlier)

    total, sums = mx.zeros(()), [BlockSum(), BlockSum()]
    earlier: list[mx.array] = []
    for block in _blocks(layout, heads):
        (q, k), theirs = by_head(student, block, earlier), by_head(teacher, block, earlier)
        bounds = delay_until([block.queries.of(layout.starts), block.queries.of(layout.ends)], [q])
        (first, end), keys = (x[:, None, :, None] for x in bounds), block.keys.numbers()[:, None, None, :]
        losses, slopes = compare(_scores(q, k), _scores(*theirs), (keys >= first) & (keys < end))
        total = total + losses.sum() / heads
        earlier = [total]
        if with_gradients:
            earlier += sums[0].add(block.queries, slopes @ k) + sums[1].add(block.keys, slopes.swapaxes(2, 3) @ q)
    if not with_gradients:
        return [total]
    factor = (student[0].shape[1] // heads) ** -0.5 / heads
    of_queries, of_keys = (factor * each.result(mx.float32) for each in sums)
    return [total, of_queries, of_keys] if len(student) == 2 else [total, of_queries + of_keys]


def _scores(q: mx.array, k: mx.array) -> mx.array:
    return (q * q.shape[3] ** -0.5) @ k.swapaxes(2, 3)


def _native(
    compare: Comparison, student: Any, teacher: Any, layout: Layout, heads: int, with_gradients: bool
) -> list[mx.array]:
    inputs = [layout.ends, student[0], student[-1], teacher[0], teacher[-1]]
    shapes = [(heads, layout.ends.size), *(x.shape for x in student if with_gradients)]
    losses, *gradients = native.run("pair_loss", inputs, shapes, [heads, compare is divergence])
    return [losses.sum(), *gradients]


def _self_check(function: Any) -> list[mx.array]:
    layout = Layout.of(np.repeat([[0, 1]], [37, 5], axis=1))
    student, teacher = [sample(42, 6), -sample(42, 6)], [sample(42, 10), sample(42, 10)[::-1]]
    return [
        *function(squared_error, student, teacher, layout, 2, True),
        *function(divergence, student[:1], teacher[:1], layout, 2, True),
    ]


_op = Op("pair_loss", _reference, _self_check, native=_native)
