"""From a block's queries and keys to its weights: the mask, the softmax and dropout, forward and backward."""

from typing import NamedTuple

import mlx.core as mx

from mlx_mlm.ops.blocks import Spans
from mlx_mlm.ops.dropout import Dropout, draw
from mlx_mlm.ops.matrices import matmul, product_dtype


class Sight(NamedTuple):
    """What a block's queries see. The arrays are (spans, queries), and hold tokens' numbers."""

    keys: Spans
    low: mx.array  # the first key that each sees
    high: mx.array  # the one after its last
    masked: bool  # whether those leave any key out
    scale: float
    start: mx.array  # of its document, from which dropout counts keys
    seeds: mx.array
    dropout: Dropout | None

    def visible(self) -> mx.array | None:
        """(spans, 1, queries, keys); or None if every query sees every key."""
        if not self.masked:
            return None
        keys = self.keys.numbers()[:, None, None, :]
        return (keys >= self.low[:, None, :, None]) & (keys < self.high[:, None, :, None])


class Slopes(NamedTuple):
    """The gradient of the weights; and its mean under the softmax, (spans, heads, queries, 1) in float32."""

    weights: mx.array
    mean: mx.array


def scores_of(q: mx.array, k: mx.array, scale: float, added: mx.array | None) -> mx.array:
    """``scale * q @ k.T + added``, in one product."""
    dtype = product_dtype(q)
    added = mx.zeros((), dtype) if added is None else added.astype(dtype)
    return mx.addmm(added, q.astype(dtype), k.astype(dtype).swapaxes(2, 3), alpha=scale).astype(q.dtype)


def plain_weights(
    q: mx.array, k: mx.array, sight: Sight, added: mx.array | None, slopes: Slopes | None
) -> list[mx.array]:
    """The weights after dropout, (spans, heads, queries, keys); and given ``slopes``, the gradient of ``q @ k.T``.

    ``q`` and ``k`` are (spans, heads, tokens, head size), and ``added`` is added to the scaled scores.
    """
    if (visible := sight.visible()) is not None:
        added = mx.where(visible, mx.zeros((), q.dtype) if added is None else added, -mx.inf)
    weights = dropped = mx.softmax(scores_of(q, k, sight.scale, added), axis=-1, precise=True)
    if drop := sight.dropout:
        seeds = draw(sight.seeds[:, None, :, None], mx.arange(q.shape[1])[:, None, None])
        kept = drop.kept(seeds, sight.keys.numbers()[:, None, None, :], sight.start[:, None, :, None])
        dropped = drop.apply(weights, kept)
    if slopes is None:
        return [dropped]
    of_weights = slopes.weights.astype(mx.float32)
    of_weights = drop.apply(of_weights, kept) if drop else of_weights
    return [dropped, (weights * ((of_weights - slopes.mean) * sight.scale)).astype(q.dtype)]


def plain_mix(q: mx.array, k: mx.array, v: mx.array, sight: Sight) -> mx.array:
    return matmul(plain_weights(q, k, sight, None, None)[0], v)
