"""Sampling a token from each row of logits, as a pure function of the row's seed.

It is the Gumbel-max trick twice: among blocks of tokens, then within the block. That is exact, and needs a few hundred
logarithms where a single round needs one for every token. Inverting the cumulative sum would be cheaper still, but
there a rounding error moves thousands of boundaries, so splitting a batch would change what is drawn.
"""

import math

import mlx.core as mx

from mlx_mlm.ops.dropout import random_bits

BLOCK = 256  # as in cpu/masked_loss.cpp


def _gumbel_argmax(scores: mx.array, seeds: mx.array, first_counter: int) -> mx.array:
    bits = random_bits(seeds[:, None], mx.arange(first_counter, first_counter + scores.shape[1]))
    uniform = ((bits >> 9).astype(mx.float32) + 0.5) * 2.0**-23  # never 0 or 1
    return (scores - mx.log(-mx.log(uniform))).argmax(axis=1).astype(mx.int32)


def sample_rows(logits: mx.array, seeds: mx.array) -> mx.array:
    """An int32 token for each row of float32 ``logits`` (rows, size), given uint32 ``seeds`` (rows,)."""
    rows, size = logits.shape
    blocks = mx.pad(logits, [(0, 0), (0, -size % BLOCK)], constant_values=-float("inf")).reshape(rows, -1, BLOCK)
    block = _gumbel_argmax(mx.logsumexp(blocks, axis=2), seeds, BLOCK)
    within = mx.take_along_axis(blocks, block[:, None, None], axis=1)[:, 0]
    return mx.minimum(block * BLOCK + _gumbel_argmax(within, seeds, 0), size - 1)  # NaN must not lead out of the table.


def highest(scores: mx.array, count: int) -> tuple[mx.array, mx.array]:
    """The ``count`` highest of each row of ``scores`` (rows, size), from the highest down, and their int32 indices.

    They all lie in the ``count`` blocks that have the highest maxima. So two short sorts replace a long one.
    """
    rows, size = scores.shape
    block = 2 ** max(0, round(math.log2(size / count) / 2))
    blocks = mx.pad(scores, [(0, 0), (0, -size % block)], constant_values=-float("inf")).reshape(rows, -1, block)
    best = mx.argsort(-blocks.max(axis=2), axis=1)[:, :count]
    candidates = blocks[mx.arange(rows)[:, None], best].reshape(rows, -1)
    order = mx.argsort(-candidates, axis=1)[:, :count]
    indices = mx.take_along_axis(best, order // block, axis=1) * block + order % block
    return mx.take_along_axis(candidates, order, axis=1), mx.minimum(indices, size - 1).astype(mx.int32)
