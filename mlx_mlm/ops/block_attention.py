"""The reference attention: MLX's matrix products on one block of queries at a time, with a custom gradient.

A block reads either whole rows, or only the keys within a window or the longest document, whichever is fewer keys.
At most ``BLOCK`` scores for each token and head exist at once. The backward pass recomputes them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops import blocks, dispatch
from mlx_mlm.ops.attention_weights import MAX_UNFUSED_QUERIES, BlockInfo, WeightGrad, fused_for, weights_for
from mlx_mlm.ops.blocks import Block, BlockSum, Columns, columns_of, joined_like
from mlx_mlm.ops.dispatch import Function
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.gradients import as_list, custom_function, delay_until
from mlx_mlm.ops.layout import BLOCK, CrossLayout, Layout, Selection
from mlx_mlm.ops.matrices import matmul
from mlx_mlm.ops.rotary import Theta, rotate, rotation_table, token_rotations

# (scaled queries, keys, table, distances) -> what to add to the scores. A distance is the key's position minus the
# query's, and the distances are (spans or 1, queries, keys).
Terms = Callable[[mx.array, mx.array, mx.array, mx.array], mx.array]


class ScoreOptions(NamedTuple):
    """How the scores differ from those of plain attention. ``terms`` read the ``table``, which gets a gradient."""

    scale: float | None = None
    causal: bool = False
    terms: Terms | None = None
    table: mx.array | None = None


PLAIN = ScoreOptions()


def block_attention(
    projections: Sequence[mx.array],
    layout: Layout,
    heads: int,
    selection: Selection | None,
    radius: int | None,
    theta: Theta | None,
    dropout: Dropout | None,
    scoring: ScoreOptions = PLAIN,
) -> mx.array:
    rows, length, positioned = layout.rows, layout.length, layout.limit is not None
    tokens = mx.arange(rows * length)
    start, seeds = layout.starts, _seeds(dropout, tokens.size)
    high = layout.ends if layout.key_ends is None else layout.key_ends
    if selection is not None:
        slots = selection.grid.reshape(-1)
        # An unused cell may point to a token of a later row. Its result is never read, but it needs some keys.
        tokens = (selection.index[selection.grid] % length + mx.arange(rows)[:, None] * length).reshape(-1)
        projections = [projections[0][slots], *projections[1:]]
        start, high, seeds = start[tokens], high[tokens], seeds[slots]

    low, reach = start, layout.longest - 1
    if radius is not None and radius >= layout.max_distance:
        radius = None
    if radius is not None:
        near = layout.repeats * (radius + 1) - 1  # the most tokens that the radius can hold
        low, high, reach = mx.maximum(low, tokens - near), mx.minimum(high, tokens + near + 1), min(reach, near)
    if scoring.causal:
        high = tokens + 1  # It is never beyond the pattern's end.
    size, margin = blocks.window_sizes(reach)
    windowed = selection is None and size + 2 * margin < length  # Selected tokens may lie anywhere in their row.

    rotations = None
    if theta is not None:
        size = columns_of(projections)[0].width // heads
        # Rotary positions are relative, so packed documents can count from the start of their row.
        table = token_rotations(layout, size, theta) if positioned else rotation_table(length, size, theta)
        rotations = (table if selection is None else table[tokens % len(table)], table)
    positions = (layout.offsets[tokens], layout.offsets) if positioned else (tokens, None)
    ranks = None if layout.ranks is None else (layout.ranks[0][tokens], layout.ranks[1])
    result = _Attention(
        heads=heads,
        rows=rows,
        reach=reach if windowed else None,
        low=low,
        high=high,
        masked=windowed or radius is not None or not layout.whole or scoring.causal or layout.key_ends is not None,
        start=start,
        seeds=seeds,
        dropout=dropout,
        scoring=scoring,
        rotations=rotations,
        positions=positions,
        same_distances=selection is None and not positioned,
        radius=radius if positioned else None,
        ranks=ranks,
        may_see_nothing=ranks is not None and (radius is not None or scoring.causal),
    )(projections)
    return result if selection is None else result[selection.cells]


def block_cross_attention(
    projections: Sequence[mx.array], cross_layout: CrossLayout, heads: int, scale: float | None, dropout: Dropout | None
) -> mx.array:
    low, high = cross_layout.keys[0], cross_layout.keys[1]
    result = _Attention(
        heads=heads,
        rows=cross_layout.rows,
        low=low,
        high=mx.maximum(high, low + 1),  # Padding is given a key, and zeroed below.
        start=low,
        seeds=_seeds(dropout, low.size),
        dropout=dropout,
        scoring=ScoreOptions(scale),
    )(projections)
    return mx.where((high > low)[:, None], result, 0)


@dataclass(kw_only=True)
class _Attention:
    """One call of attention. The arrays have a value for each query, as in :class:`BlockInfo`."""

    heads: int
    rows: int
    low: mx.array
    high: mx.array
    start: mx.array
    seeds: mx.array
    dropout: Dropout | None
    scoring: ScoreOptions
    masked: bool = True
    reach: int | None = None  # of a window, in tokens; with none, blocks read whole rows
    rotations: tuple[mx.array, mx.array] | None = None  # the rotations of the queries and of the keys
    positions: tuple[mx.array, mx.array | None] | None = None  # of queries and keys; None: the keys' indices
    same_distances: bool = False  # every span of a block has the same distances
    radius: int | None = None  # in positions, for a window that ``low`` and ``high`` cannot express
    ranks: tuple[mx.array, mx.array] | None = None  # of queries and keys, for a pattern that they cannot express
    may_see_nothing: bool = False  # whether the ranks may hide all of a query's keys

    def __call__(self, projections: Sequence[mx.array]) -> mx.array:
        # Paths are chosen now: a race in the middle of tracing a backward pass would not be compiled.
        count, columns, dtype = len(projections), columns_of(projections), projections[0].dtype
        keys = max(block.keys.size for block in self.blocks(columns))
        fused = None
        if self.dropout is None and self.scoring.terms is None and self.radius is None and self.ranks is None:
            fused = fused_for(dtype, keys, columns[0].width // self.heads, self.masked)
        # After a fused forward pass, only the backward pass computes the weights.
        softmax = weights_for(dtype, 0 if fused else len(projections[-1]), keys, self.dropout is not None)

        @custom_function
        def forward(*primals: mx.array) -> mx.array:
            return self.forward(softmax, fused, primals[:count], *primals[count:])

        @forward.vjp
        def _(primals: Any, cotangent: mx.array, result: mx.array) -> list[mx.array]:
            # Otherwise the compiler would reuse the forward pass's scores, and so keep them in memory.
            primals = delay_until(as_list(primals), [cotangent])
            return self.backward(softmax, result, cotangent, primals[:count], *primals[count:])

        return forward(*projections, *([] if self.scoring.table is None else [self.scoring.table]))

    def forward(
        self, softmax: Function, fused: Function | None, projections: Sequence[mx.array], table: mx.array | None = None
    ) -> mx.array:
        columns, total = self.rotated(projections), BlockSum()
        done: list[mx.array] = []
        for block in self.blocks(columns):
            q, k, v = self.views(columns, block, done)
            info = self.info(block, q)
            if fused and block.queries.size > MAX_UNFUSED_QUERIES:
                result = fused(q, k, v, info)
            else:
                result = matmul(self.weights(softmax, block, info, q, k, table, None)[0], v)
            done = total.add(block.queries, result)
        return total.result(projections[0].dtype)

    def backward(
        self,
        softmax: Function,
        result: mx.array,
        cotangent: mx.array,
        projections: Sequence[mx.array],
        table: mx.array | None = None,
    ) -> list[mx.array]:
        columns, dtype = self.rotated(projections), projections[0].dtype
        means = (cotangent.astype(mx.float32) * result).reshape(len(result), self.heads, -1).sum(axis=2)
        dresult, means_by_head = Columns(cotangent, 0, result.shape[1]), Columns(means, 0, self.heads)
        sums = [BlockSum(), BlockSum(), BlockSum()]
        dtable: list[mx.array] = []
        done: list[mx.array] = []
        for block in self.blocks(columns):
            q, k, v = self.views(columns, block, [*done, *dtable])
            info, dy = self.info(block, q), _for_products(dresult.by_head(block.queries, self.heads))
            grad = WeightGrad(matmul(dy, v.swapaxes(2, 3)), means_by_head.by_head(block.queries, self.heads))
            weights, dscores = self.weights(softmax, block, info, q, k, table, grad)
            dq, dk = matmul(dscores, k), matmul(dscores.swapaxes(2, 3), q)
            if table is not None:
                more = self.terms_backward(block, info.scale, [q, k, table], dscores)
                dq, dk, dtable = dq + more[0], dk + more[1], [sum(dtable, more[2])]
            done = sums[0].add(block.queries, dq) + sums[1].add(block.keys, dk)
            done += sums[2].add(block.keys, matmul(weights.swapaxes(2, 3), dy))
        gradients = [total.result(dtype) for total in sums]
        for side, rotations in enumerate(self.rotations or ()):
            gradients[side] = rotate(gradients[side], rotations, back=True)
        return [*joined_like(projections, gradients), *dtable]

    def rotated(self, projections: Sequence[mx.array]) -> list[Columns]:
        columns = columns_of(projections)
        for side, rotations in enumerate(self.rotations or ()):
            columns[side] = Columns(rotate(columns[side].sliced(), rotations), 0, columns[side].width)
        return columns

    def blocks(self, columns: Sequence[Columns]) -> Iterator[Block]:
        queries, keys = len(columns[0].array), len(columns[1].array)
        if self.reach is not None:
            return blocks.window_blocks(keys, self.reach, keys * BLOCK)
        return blocks.row_blocks(self.rows, queries // self.rows, keys // self.rows, keys * BLOCK)

    def views(self, columns: Sequence[Columns], block: Block, earlier: list[mx.array]) -> list[mx.array]:
        """A block's queries, keys and values. They wait for ``earlier`` results, so one block runs at a time."""
        spans = (block.queries, block.keys, block.keys)
        views = delay_until([each.by_head(own, self.heads) for each, own in zip(columns, spans, strict=True)], earlier)
        return [_for_products(view) for view in views]

    def info(self, block: Block, q: mx.array) -> BlockInfo:
        # Waiting for the queries keeps masks from being made early, or kept for other layers.
        low, high, start, seeds = delay_until(
            [block.queries.of(x) for x in (self.low, self.high, self.start, self.seeds)], [q]
        )
        scale = q.shape[3] ** -0.5 if self.scoring.scale is None else self.scoring.scale
        return BlockInfo(block.keys, low, high, self.masked, scale, start, seeds, self.dropout)

    def weights(
        self,
        softmax: Function,
        block: Block,
        info: BlockInfo,
        q: mx.array,
        k: mx.array,
        table: mx.array | None,
        grad: WeightGrad | None,
    ) -> list[mx.array]:
        """A block's weights; and given ``grad``, the gradient of its scores."""
        added = self.added(block, info.scale, q, k, table)
        if self.ranks is None:
            return softmax(q, k, info, added, grad)
        (query_ranks,) = delay_until([block.queries.of(self.ranks[0])], [q])
        allowed = block.keys.of(self.ranks[1])[:, None, None, :] <= query_ranks[:, None, :, None]
        added = mx.where(allowed, mx.zeros((), q.dtype) if added is None else added, -mx.inf)
        results = softmax(q, k, info, added, grad)
        if not self.may_see_nothing:
            return results
        visible = info.visible()
        assert visible is not None
        sees_any = (visible & (added != -mx.inf)).any(axis=3, keepdims=True)
        return [mx.where(sees_any, each, 0) for each in results]

    def added(self, block: Block, scale: float, q: mx.array, k: mx.array, table: mx.array | None) -> mx.array | None:
        """What distances add to the scores: the terms, and minus infinity beyond the radius."""
        if table is None and self.radius is None:
            return None
        distances = self.distances(block)
        terms = self.scoring.terms
        added = mx.zeros((), q.dtype) if terms is None or table is None else terms(q * scale, k, table, distances)
        return added if self.radius is None else mx.where(mx.abs(distances[:, None]) <= self.radius, added, -mx.inf)

    def terms_backward(self, block: Block, scale: float, primals: list[mx.array], dscores: mx.array) -> list[mx.array]:
        """The gradients that reach the queries, the keys and the table by way of the terms."""

        def unscaled(q: mx.array, k: mx.array, table: mx.array) -> mx.array:
            assert self.scoring.terms is not None
            terms = self.scoring.terms(q * scale, k, table, self.distances(block))
            return mx.broadcast_to(terms.astype(mx.float32) / scale, dscores.shape)

        return mx.vjp(unscaled, primals, [dscores.astype(mx.float32)])[1]

    def distances(self, block: Block) -> mx.array:
        assert self.positions is not None
        queries, keys = block
        if self.same_distances:
            queries, keys = queries._replace(count=1), keys._replace(count=1)
        key_positions = keys.numbers() if self.positions[1] is None else keys.of(self.positions[1])
        return key_positions[:, None, :] - queries.of(self.positions[0])[:, :, None]


def _seeds(dropout: Dropout | None, queries: int) -> mx.array:
    return mx.zeros(queries, mx.uint32) if dropout is None else dropout.seeds()


def _for_products(view: mx.array) -> mx.array:
    """Metal multiplies a view without a copy. A CPU would copy it for every product, so there it is copied once."""
    return view if dispatch.on_gpu() else mx.contiguous(view)
