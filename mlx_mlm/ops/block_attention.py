"""Attention from MLX's products, a block of queries at a time, with a gradient of its own. It is the reference.

A block reads whole rows or, where that is fewer, only the keys that a window or the longest document can reach. At
most ``BLOCK`` scores for each token and head exist at once. The backward pass computes them again.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.attention_weights import FEWEST_FUSED, Sight, Slopes, fused_for, weights_for
from mlx_mlm.ops.blocks import Block, Columns, Total, columns_of, joined_like, row_blocks, window_blocks, window_sizes
from mlx_mlm.ops.dispatch import Function
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.gradients import after, custom_function, listed
from mlx_mlm.ops.layout import BLOCK, Facing, Layout, Selection
from mlx_mlm.ops.matrices import matmul
from mlx_mlm.ops.rotary import rotate, rotations, token_rotations

# What to add to the scores, from scaled queries, keys, a table, and each key's place less its query's, which is
# (spans or 1, queries, keys).
Terms = Callable[[mx.array, mx.array, mx.array, mx.array], mx.array]


class Scoring(NamedTuple):
    """Departures from plain attention. ``terms`` read the ``table``, which gets a gradient."""

    scale: float | None = None
    causal: bool = False
    terms: Terms | None = None
    table: mx.array | None = None


PLAIN = Scoring()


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
    tokens = mx.arange(rows * length)
    start, high, seeds = layout.starts, layout.ends, _seeds(dropout, tokens.size)
    if selection is not None:
        slots = selection.grid.reshape(-1)
        # A spare cell may name a token of a later row. It is never read, but it must have keys to see.
        tokens = (selection.index[selection.grid] % length + mx.arange(rows)[:, None] * length).reshape(-1)
        projections = [projections[0][slots], *projections[1:]]
        start, high, seeds = start[tokens], high[tokens], seeds[slots]

    low, reach = start, layout.longest - 1
    if radius is not None and radius >= layout.farthest:
        radius = None
    if radius is not None:
        near = layout.repeats * (radius + 1) - 1  # the most tokens that the radius can hold
        low, high, reach = mx.maximum(low, tokens - near), mx.minimum(high, tokens + near + 1), min(reach, near)
    if scoring.causal:
        high = tokens + 1
    size, margin = window_sizes(reach)
    windowed = selection is None and size + 2 * margin < length  # Selected tokens may lie anywhere in their row.

    turns = None
    if theta is not None:
        size = columns_of(projections)[0].width // heads
        # Rotary positions are relative, so packed documents can count from the start of their row.
        table = token_rotations(layout, size, theta) if placed else rotations(length, size, theta)
        turns = (table if selection is None else table[tokens % len(table)], table)
    places = (layout.offsets[tokens], layout.offsets) if placed else (tokens, None)
    mixed = _Attention(
        heads=heads,
        rows=rows,
        reach=reach if windowed else None,
        low=low,
        high=high,
        masked=windowed or radius is not None or not layout.whole or scoring.causal,
        start=start,
        seeds=seeds,
        dropout=dropout,
        scoring=scoring,
        turns=turns,
        places=places,
        alike=selection is None and not placed,
        radius=radius if placed else None,
    )(projections)
    return mixed if selection is None else mixed[selection.cells]


def block_cross_attention(
    projections: Sequence[mx.array], facing: Facing, heads: int, scale: float | None, dropout: Dropout | None
) -> mx.array:
    low, high = facing.keys[0], facing.keys[1]
    mixed = _Attention(
        heads=heads,
        rows=facing.rows,
        low=low,
        high=mx.maximum(high, low + 1),  # Padding is given a key, and zeroed below.
        start=low,
        seeds=_seeds(dropout, low.size),
        dropout=dropout,
        scoring=Scoring(scale),
    )(projections)
    return mx.where((high > low)[:, None], mixed, 0)


@dataclass(kw_only=True)
class _Attention:
    """One call of attention. The arrays have a value for each query, as in :class:`Sight`."""

    heads: int
    rows: int
    low: mx.array
    high: mx.array
    start: mx.array
    seeds: mx.array
    dropout: Dropout | None
    scoring: Scoring
    masked: bool = True
    reach: int | None = None  # of a window, in tokens; with none, blocks read whole rows
    turns: tuple[mx.array, mx.array] | None = None  # the rotations of the queries and of the keys
    places: tuple[mx.array, mx.array | None] | None = None  # likewise; by default a key's number serves
    alike: bool = False  # every span of a block has the same distances
    radius: int | None = None  # in places, where ``low`` and ``high`` cannot say it all

    def __call__(self, projections: Sequence[mx.array]) -> mx.array:
        # Paths are chosen now: a race in the middle of tracing a backward pass would not be compiled.
        count, columns, dtype = len(projections), columns_of(projections), projections[0].dtype
        keys = max(block.keys.size for block in self.blocks(columns))
        fused = None
        if self.dropout is None and self.scoring.terms is None and self.radius is None:
            fused = fused_for(dtype, keys, columns[0].width // self.heads, self.masked)
        # After a fused forward pass, only a backward pass has weights to make.
        weigh = weights_for(dtype, 0 if fused else len(projections[-1]), keys, self.dropout is not None)

        @custom_function
        def forward(*primals: mx.array) -> mx.array:
            return self.forward(weigh, fused, primals[:count], *primals[count:])

        @forward.vjp
        def _(primals: Any, cotangent: mx.array, mixed: mx.array) -> list[mx.array]:
            # Otherwise the compiler would find the forward pass's scores, and keep them until now.
            primals = after(listed(primals), [cotangent])
            return self.backward(weigh, mixed, cotangent, primals[:count], *primals[count:])

        return forward(*projections, *([] if self.scoring.table is None else [self.scoring.table]))

    def forward(
        self, weigh: Function, fused: Function | None, projections: Sequence[mx.array], table: mx.array | None = None
    ) -> mx.array:
        columns, total = self.rotated(projections), Total()
        done: list[mx.array] = []
        for block in self.blocks(columns):
            q, k, v = self.views(columns, block, done)
            sight = self.sight(block, q)
            if fused and block.queries.size > FEWEST_FUSED:
                mixed = fused(q, k, v, sight)
            else:
                mixed = matmul(weigh(q, k, sight, self.added(block, sight.scale, q, k, table), None)[0], v)
            done = total.add(block.queries, mixed)
        return total.result(projections[0].dtype)

    def backward(
        self,
        weigh: Function,
        mixed: mx.array,
        cotangent: mx.array,
        projections: Sequence[mx.array],
        table: mx.array | None = None,
    ) -> list[mx.array]:
        columns, dtype = self.rotated(projections), projections[0].dtype
        means = (cotangent.astype(mx.float32) * mixed).reshape(len(mixed), self.heads, -1).sum(axis=2)
        of_mixed, means_by_head = Columns(cotangent, 0, mixed.shape[1]), Columns(means, 0, self.heads)
        totals = [Total(), Total(), Total()]
        of_table: list[mx.array] = []
        done: list[mx.array] = []
        for block in self.blocks(columns):
            q, k, v = self.views(columns, block, [*done, *of_table])
            sight, dy = self.sight(block, q), _for_products(of_mixed.by_head(block.queries, self.heads))
            slopes = Slopes(matmul(dy, v.swapaxes(2, 3)), means_by_head.by_head(block.queries, self.heads))
            weights, of_scores = weigh(q, k, sight, self.added(block, sight.scale, q, k, table), slopes)
            dq, dk = matmul(of_scores, k), matmul(of_scores.swapaxes(2, 3), q)
            if table is not None:
                more = self.through_terms(block, sight.scale, [q, k, table], of_scores)
                dq, dk, of_table = dq + more[0], dk + more[1], [sum(of_table, more[2])]
            done = totals[0].add(block.queries, dq) + totals[1].add(block.keys, dk)
            done += totals[2].add(block.keys, matmul(weights.swapaxes(2, 3), dy))
        gradients = [total.result(dtype) for total in totals]
        for side, turns in enumerate(self.turns or ()):
            gradients[side] = rotate(gradients[side], turns, back=True)
        return [*joined_like(projections, gradients), *of_table]

    def rotated(self, projections: Sequence[mx.array]) -> list[Columns]:
        columns = columns_of(projections)
        for side, turns in enumerate(self.turns or ()):
            columns[side] = Columns(rotate(columns[side].sliced(), turns), 0, columns[side].width)
        return columns

    def blocks(self, columns: Sequence[Columns]) -> Iterator[Block]:
        queries, keys = len(columns[0].array), len(columns[1].array)
        if self.reach is not None:
            return window_blocks(keys, self.reach, keys * BLOCK)
        return row_blocks(self.rows, queries // self.rows, keys // self.rows, keys * BLOCK)

    def views(self, columns: Sequence[Columns], block: Block, earlier: list[mx.array]) -> list[mx.array]:
        """A block's queries, keys and values. They wait for ``earlier`` results, so that blocks go in turn."""
        spans = (block.queries, block.keys, block.keys)
        views = after([each.by_head(own, self.heads) for each, own in zip(columns, spans, strict=True)], earlier)
        return [_for_products(view) for view in views]

    def sight(self, block: Block, q: mx.array) -> Sight:
        # Waiting for the queries keeps masks from being made early, or kept for other layers.
        low, high, start, seeds = after(
            [block.queries.of(x) for x in (self.low, self.high, self.start, self.seeds)], [q]
        )
        scale = q.shape[3] ** -0.5 if self.scoring.scale is None else self.scoring.scale
        return Sight(block.keys, low, high, self.masked, scale, start, seeds, self.dropout)

    def added(self, block: Block, scale: float, q: mx.array, k: mx.array, table: mx.array | None) -> mx.array | None:
        """What depends on distances: the terms, and minus infinity beyond the radius."""
        if table is None and self.radius is None:
            return None
        distances = self.distances(block)
        terms = self.scoring.terms
        added = mx.zeros((), q.dtype) if terms is None or table is None else terms(q * scale, k, table, distances)
        return added if self.radius is None else mx.where(mx.abs(distances[:, None]) <= self.radius, added, -mx.inf)

    def through_terms(self, block: Block, scale: float, primals: list[mx.array], of_scores: mx.array) -> list[mx.array]:
        """The gradients that reach the queries, the keys and the table by way of the terms."""

        def unscaled(q: mx.array, k: mx.array, table: mx.array) -> mx.array:
            assert self.scoring.terms is not None
            terms = self.scoring.terms(q * scale, k, table, self.distances(block))
            return mx.broadcast_to(terms.astype(mx.float32) / scale, of_scores.shape)

        return mx.vjp(unscaled, primals, [of_scores.astype(mx.float32)])[1]

    def distances(self, block: Block) -> mx.array:
        assert self.places is not None
        queries, keys = block
        if self.alike:
            queries, keys = queries._replace(count=1), keys._replace(count=1)
        of_keys = keys.numbers() if self.places[1] is None else keys.of(self.places[1])
        return of_keys[:, None, :] - queries.of(self.places[0])[:, :, None]


def _seeds(dropout: Dropout | None, queries: int) -> mx.array:
    return mx.zeros(queries, mx.uint32) if dropout is None else dropout.seeds()


def _for_products(view: mx.array) -> mx.array:
    """Metal multiplies a view where it lies. A CPU would copy it for every product, so there it is copied once."""
    return view if dispatch.on_gpu() else mx.contiguous(view)
