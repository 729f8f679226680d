"""DeBERTa's attention, in which each distance has a key and a query of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.attention import maybe_record, small_case
from mlx_mlm.ops.block_attention import ScoreOptions, block_attention
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.layout import Layout, Selection
from mlx_mlm.ops.native_attention import native_attention


class Distances(NamedTuple):
    """Keys and queries for distances, (rows, width). Either may be absent, but not both.

    ``entries`` (2 * reach + 1,) gives the row for each distance from -reach to reach, where a distance is the key's
    position minus the query's. Larger distances are clipped. The entries must never increase.
    """

    keys: mx.array | None
    queries: mx.array | None
    entries: mx.array

    def table(self, scale: float) -> mx.array:
        """The keys, then the queries times ``scale``. Attention scales the tokens' queries in the same way."""
        queries = None if self.queries is None else self.queries.astype(mx.float32) * scale
        return mx.concatenate([array.astype(mx.float32) for array in (self.keys, queries) if array is not None])


def disentangled_attention(
    projections: Sequence[mx.array],
    distances: Distances,
    layout: Layout,
    *,
    heads: int,
    scale: float,
    selection: Selection | None = None,
    dropout: Dropout | None = None,
) -> mx.array:
    """As ``attention``, with the score ``scale * (query . key + query . distance's key + distance's query . key)``."""
    return maybe_record(
        lambda arrays: _op(arrays, distances, layout, heads, scale, selection, dropout), projections, heads, selection
    )


def _reference(
    projections: Sequence[mx.array],
    distances: Distances,
    layout: Layout,
    heads: int,
    scale: float,
    selection: Selection | None,
    dropout: Dropout | None,
) -> mx.array:
    has_keys, has_queries, entries = distances.keys is not None, distances.queries is not None, distances.entries

    def terms(q: mx.array, k: mx.array, table: mx.array, offsets: mx.array) -> mx.array:
        reach = entries.size // 2
        rows = entries[mx.clip(offsets, -reach, reach) + reach][:, None]
        tables = table.astype(q.dtype).reshape(has_keys + has_queries, -1, heads, q.shape[-1]).swapaxes(1, 2)
        # In float32, since the gradient of each gather adds up many scores.
        parts = [mx.take_along_axis((q @ tables[0].swapaxes(1, 2)).astype(mx.float32), rows, 3)] if has_keys else []
        if has_queries:
            parts.append(mx.take_along_axis((tables[-1] @ k.swapaxes(2, 3)).astype(mx.float32), rows, 2))
        return sum(parts[1:], parts[0])

    scoring = ScoreOptions(scale, terms=terms, table=distances.table(scale))
    return block_attention(projections, layout, heads, selection, None, None, dropout, scoring)


def _native(
    projections: Sequence[mx.array],
    distances: Distances,
    layout: Layout,
    heads: int,
    scale: float,
    selection: Selection | None,
    dropout: Dropout | None,
) -> mx.array:
    return native_attention(
        *(projections, layout, heads, selection, None, None, dropout),
        scoring=ScoreOptions(scale, table=distances.table(scale)),
        kernel="disentangled_attention",
        entries=distances.entries,
        extra_numbers=[distances.keys is not None, distances.queries is not None],
    )


def _self_check(function: Any) -> list[mx.array]:
    layout, selection, drop = small_case()
    entries = mx.array(np.array([4, 4, 3, 2, 1, 1, 0], np.int32))

    def attend(q: mx.array, kv: mx.array, table: mx.array) -> mx.array:
        return function([q, kv], Distances(table[:5], table[5:], entries), layout, 2, 0.2, selection, drop)

    return with_gradients(attend, sample(8, 16), sample(24, 32), sample(10, 16))


_op = Op("disentangled_attention", _reference, _self_check, native=_native)
