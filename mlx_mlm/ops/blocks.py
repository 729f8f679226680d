"""Split attention into blocks of queries with the keys that they read, and combine the blocks' results.

Tokens are numbered row by row. Every block reads views of the flat arrays, so nothing is gathered or padded.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx


class Spans(NamedTuple):
    """``count`` spans of ``size`` tokens. One begins at ``first``, and each of the others ``step`` tokens later."""

    first: int
    size: int
    step: int
    count: int = 1  # type: ignore[assignment]

    def numbers(self) -> mx.array:
        """The token indices, (count, size)."""
        return (self.first + self.step * mx.arange(self.count))[:, None] + mx.arange(self.size)

    def of(self, values: mx.array) -> mx.array:
        """A view (count, size) of ``values``, which holds one value for each token."""
        return mx.as_strided(mx.contiguous(values), (self.count, self.size), (self.step, 1), self.first)


class Block(NamedTuple):
    """A batch of spans. The queries of span i read the keys of span i."""

    queries: Spans
    keys: Spans


class Columns(NamedTuple):
    """Queries, keys or values: ``width`` columns of ``array`` (tokens, columns), from column ``first`` on."""

    array: mx.array
    first: int
    width: int

    def sliced(self) -> mx.array:
        return self.array[:, self.first : self.first + self.width]

    def by_head(self, spans: Spans, heads: int) -> mx.array:
        """A view (spans, heads, tokens, head size). Its spans may overlap."""
        stride, size = self.array.shape[1], self.width // heads
        shape, strides = (spans.count, heads, spans.size, size), (spans.step * stride, size, stride, 1)
        return mx.as_strided(mx.contiguous(self.array), shape, strides, spans.first * stride + self.first)


def columns_of(projections: Sequence[mx.array]) -> list[Columns]:
    """Queries, keys and values, among the columns of one to three arrays."""
    width = sum(array.shape[1] for array in projections) // 3
    return [Columns(array, first, width) for array in projections for first in range(0, array.shape[1], width)]


def joined_like(projections: Sequence[mx.array], parts: Sequence[mx.array]) -> list[mx.array]:
    """Arrays for the queries, keys and values, side by side as they are in ``projections``."""
    width, rest = parts[0].shape[1], iter(parts)
    return [mx.concatenate([next(rest) for _ in range(array.shape[1] // width)], axis=1) for array in projections]


def row_blocks(rows: int, queries: int, keys: int, max_scores: int) -> Iterator[Block]:
    """Each of a row's ``queries`` reads all its ``keys``. A block has whole rows if it can."""
    if rows_per_block := max_scores // (queries * keys):
        for row in range(0, rows, rows_per_block):
            count = min(rows_per_block, rows - row)
            yield Block(Spans(row * queries, queries, queries, count), Spans(row * keys, keys, keys, count))
        return
    step = max(1, max_scores // keys)
    for row, first in itertools.product(range(rows), range(0, queries, step)):
        size = min(step, queries - first)
        yield Block(Spans(row * queries + first, size, size), Spans(row * keys, keys, keys))


def window_sizes(reach: int) -> tuple[int, int]:
    """The number of queries in a span, and of extra keys on each side, for a window of ``reach`` tokens each way."""
    size = 64 if reach <= 128 else 128 if reach <= 256 else 256
    return size, size * -(-reach // size)


def window_blocks(tokens: int, reach: int, max_scores: int) -> Iterator[Block]:
    """Each query reads the keys around it. The spans at both ends have fewer, and so are blocks of their own."""
    size, margin = window_sizes(reach)
    span, first = size + 2 * margin, 0
    while first < tokens:
        count = min((tokens - margin - first) // size, max(1, max_scores // (size * span)))
        if first >= margin and count > 0:
            yield Block(Spans(first, size, size, count), Spans(first - margin, span, size, count))
            first += count * size
        else:
            own, low = min(size, tokens - first), max(0, first - margin)
            keys = min(tokens, first + size + margin) - low
            yield Block(Spans(first, own, own), Spans(low, keys, keys))
            first += own


class _Piece(NamedTuple):
    """``values`` (spans, tokens of a span, heads, head size) for the tokens from ``first`` on, without overlap."""

    first: int
    values: mx.array

    @property
    def end(self) -> int:
        return self.first + self.values.shape[0] * self.values.shape[1]

    def between(self, low: int, high: int) -> mx.array:
        """A piece of several spans is only cut between them."""
        count, size = self.values.shape[:2]
        if count == 1:
            return self.values[:, low - self.first : high - self.first]
        return self.values[(low - self.first) // size : (high - self.first) // size]


class BlockSum:
    """Sums the blocks' results for each token. It equals a scatter-add, but needs no atomic additions."""

    def __init__(self) -> None:
        self.pieces: list[_Piece] = []

    def add(self, spans: Spans, values: mx.array) -> list[mx.array]:
        """Add ``values`` (spans, heads, tokens, head size), and return the sums that have changed."""
        values = values.swapaxes(1, 2)
        if spans.count == 1:
            new = [_Piece(spans.first, values)]
        else:  # The same part of every span makes a piece without overlap.
            shifts = range(0, spans.size, spans.step)
            new = [_Piece(spans.first + shift, values[:, shift : shift + spans.step]) for shift in shifts]
        low, high = new[0].first, new[-1].end
        touched = [piece for piece in self.pieces if piece.first < high and low < piece.end] + new
        cuts = sorted({cut for piece in touched for cut in (piece.first, piece.end)})
        sums = [_sum(touched, *ends) for ends in itertools.pairwise(cuts)]
        before = [piece for piece in self.pieces if piece.end <= low]
        self.pieces = [*before, *sums, *(piece for piece in self.pieces if piece.first >= high)]
        return [piece.values for piece in sums]

    def result(self, dtype: mx.Dtype) -> mx.array:
        """(tokens, width)."""
        parts = [piece.values.astype(dtype) for piece in self.pieces]
        heads, size = parts[0].shape[2:]
        # Spans of equal size are concatenated in one copy. Flattening a transposed piece first would be a second.
        common = max(parts, key=len).shape[1]
        if any(len(part) * part.shape[1] % common for part in parts):
            common = 1
        return mx.concatenate([part.reshape(-1, common, heads, size) for part in parts]).reshape(-1, heads * size)


def _sum(pieces: Sequence[_Piece], low: int, high: int) -> _Piece:
    terms = [piece.between(low, high) for piece in pieces if piece.first <= low and high <= piece.end]
    if len(terms) == 1:
        return _Piece(low, terms[0])
    shape = max(terms, key=len).shape
    total = functools.reduce(mx.add, (term.reshape(shape).astype(mx.float32) for term in terms))
    # One span may be added to many more times, so it is not rounded yet.
    return _Piece(low, total if shape[0] == 1 else total.astype(terms[-1].dtype))
