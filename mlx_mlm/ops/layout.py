"""Which tokens of packed rows form a document, and which tokens the last layer must compute."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

BLOCK = 256  # scores for each token and head that attention holds at once
MIN_LONGEST = 128  # A smaller ``Layout.longest`` would save too little to be worth compiling another graph.


def _int32(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.int32))


def _bounds(documents: np.ndarray) -> np.ndarray:
    """Each document's first token, and then the number of tokens."""
    is_first = documents < 0
    is_first[:, 0] = True
    is_first[:, 1:] |= documents[:, 1:] != documents[:, :-1]
    return np.append(np.flatnonzero(is_first), documents.size)


class Layout(NamedTuple):
    """For each token, numbered row by row: the start and end of its document, and its position in that document.

    The end is exclusive. Each padding token is a separate document, so that every query has at least one key.
    """

    starts: mx.array
    ends: mx.array
    offsets: mx.array
    rows: int
    length: int
    longest: int  # No document is longer. It is one of four values, so that few graphs are compiled.
    whole: bool  # every row is one document, and so needs no mask
    limit: int | None = None  # an upper bound on positions, if they are given; None if they count from 0
    repeats: int = 1  # the most tokens of a document that share a position
    copies: mx.array | None = None
    # With an attention pattern, no token sees a key from here on. It lies after the token, and never decreases.
    key_ends: mx.array | None = None
    ranks: mx.array | None = None  # (2, tokens): of queries and of keys, if ``key_ends`` alone cannot give the pattern
    cache: Any = None  # while text is written: a KeyRecorder or a KeyCache, from cached_attention.py

    @classmethod
    def of(cls, documents: np.ndarray) -> "Layout":
        """From (rows, length) numbers, where a run of equal ones is a document and -1 is padding."""
        rows, length = documents.shape
        bounds = _bounds(documents)
        sizes = np.diff(bounds)
        starts, ends = np.repeat(bounds[:-1], sizes), np.repeat(bounds[1:], sizes)
        needed = min(length, max(MIN_LONGEST, sizes.max()))
        longest = next(longest for share in (16, 8, 4, 1) if (longest := length // share) >= needed)
        offsets = np.arange(documents.size) - starts
        return cls(_int32(starts), _int32(ends), _int32(offsets), rows, length, longest, len(sizes) == rows)

    def with_positions(
        self, positions: np.ndarray, copies: np.ndarray | None = None, *, limit: int | None = None
    ) -> "Layout":
        """The same documents with explicit positions: (rows, length) numbers that may skip or repeat.

        Position embeddings, windows and biases use them. ``copies`` numbers the tokens that share a position, and adds
        a rotation to the low-frequency half of the rotary pairs. No position may exceed ``limit``. Without a ``limit``,
        it varies with the batch, and more graphs are compiled.
        """
        shape = (self.rows, self.length)
        if positions.shape != shape or (copies is not None and copies.shape != shape):
            raise ValueError(f"Positions and copies must have the shape of the rows, {shape}")
        positions = np.maximum(positions.reshape(-1), 0)  # Padding may have -1.
        steps, is_first = np.diff(positions, prepend=0), np.array(self.starts) == np.arange(positions.size)
        if limit is None:
            limit = self.length * (int(positions.max()) // self.length + 1)
        if positions.max() > limit or (steps[~is_first] < 0).any():
            raise ValueError(f"Positions must not decrease within a document, nor exceed {limit}")
        repeats = int(np.diff(np.flatnonzero(is_first | (steps > 0)), append=positions.size).max())
        numbered = None if copies is None else _int32(copies.reshape(-1))
        return self._replace(offsets=_int32(positions), limit=int(limit), repeats=repeats, copies=numbered)

    def with_ranks(self, query_ranks: np.ndarray, key_ranks: np.ndarray) -> "Layout":
        """The same documents with an attention pattern, from two (rows, length) arrays of integers.

        Within a document, a query sees a key if the key's rank is at most the query's. For causal attention, both
        ranks are the position. Every query must see a key, and padding sees itself whatever its ranks. A query whose
        keys all lie outside a layer's window gets zeros from that layer's attention.
        """
        shape = (self.rows, self.length)
        if query_ranks.shape != shape or key_ranks.shape != shape:
            raise ValueError(f"Ranks must have the shape of the rows, {shape}")
        starts, ends = np.array(self.starts, np.int64), np.array(self.ends)
        ranks = np.stack([query_ranks, key_ranks]).reshape(2, -1).astype(np.int64)
        ranks = np.where(ends - starts == 1, 0, np.clip(ranks, -(2**31), 2**31 - 1))
        queries, keys = ranks + (starts << 32)  # Every rank of a later document is now higher.
        lowest_from_here = np.minimum.accumulate(keys[::-1])[::-1]
        last_seen = np.searchsorted(lowest_from_here, queries, side="right")
        if (last_seen <= starts).any():
            raise ValueError("Every query must see a key, but one has a lower rank than all the keys of its document")
        key_ends = np.maximum.accumulate(np.maximum(last_seen, np.arange(starts.size) + 1))
        ends_suffice = (lowest_from_here == keys).all() and (key_ends == last_seen).all()
        return self._replace(key_ends=_int32(key_ends), ranks=None if ends_suffice else _int32(ranks))

    def allows(self, queries: mx.array, keys: mx.array) -> mx.array:
        """Whether the pattern lets tokens see others of their document. The arrays are token indices, and broadcast.

        A model that mixes tokens outside attention, as a convolution does, must leave out those that it does not.
        """
        if self.ranks is not None:
            return self.ranks[1][keys] <= self.ranks[0][queries]
        return keys < (self.ends if self.key_ends is None else self.key_ends)[queries]

    def neighbours(self, tokens: mx.array, shifts: Sequence[int]) -> mx.array:
        """(tokens, shifts): the index of the token at each token's position plus each shift.

        Where its document has none, or the attention pattern hides it, the result is the number of all tokens.
        """
        count, own = self.starts.size, tokens[:, None]
        reach = self.repeats * (max(map(abs, shifts)) + 1) - 1  # in tokens, since positions may repeat
        near = mx.clip(own + mx.arange(-reach, reach + 1), self.starts[own], self.ends[own] - 1)
        distances = self.offsets[near] - self.offsets[own]
        if self.key_ends is not None:
            near = mx.where(self.allows(own, near) | (near == own), near, count)
        return mx.where(distances[:, None] == mx.array(list(shifts))[:, None], near[:, None], count).min(axis=2)

    @property
    def max_distance(self) -> int:
        """An upper bound on the distance between two positions of a document."""
        return self.length - 1 if self.limit is None else self.limit

    def positions(self, first: int) -> mx.array:
        return self.offsets + first if first else self.offsets


class CrossLayout(NamedTuple):
    """For cross-attention: which tokens of the source rows each token attends to.

    ``keys`` is (2, tokens): the first key, and one past the last. They are equal for padding, which has no keys.
    ``ends`` is as in a layout.
    """

    keys: mx.array
    ends: mx.array
    rows: int

    @classmethod
    def of(cls, documents: np.ndarray, source_documents: np.ndarray) -> "CrossLayout":
        """Document n of a row attends to document n of the same source row. The arrays are as in :meth:`Layout.of`."""
        (rows, length), (source_rows, source_length) = documents.shape, source_documents.shape
        bounds, source = _bounds(documents), _bounds(source_documents)
        real = np.flatnonzero(documents.reshape(-1)[bounds[:-1]] >= 0)
        source_real = np.flatnonzero(source_documents.reshape(-1)[source[:-1]] >= 0)
        row, source_row = bounds[real] // length, source[source_real] // source_length
        nth = np.searchsorted(source_row, row) + np.arange(len(row)) - np.searchsorted(row, row)
        if rows != source_rows or (nth >= np.searchsorted(source_row, row, side="right")).any():
            raise ValueError("Each document needs a matching document in the same row of the source")
        keys = np.tile(bounds[:-1] // length * source_length, (2, 1))
        keys[:, real] = source[source_real[nth]], source[source_real[nth] + 1]
        sizes = np.diff(bounds)
        return cls(_int32(np.repeat(keys, sizes, axis=1)), _int32(np.repeat(bounds[1:], sizes)), rows)


class Selection(NamedTuple):
    """The tokens to compute, in a fixed number of slots. ``index`` is each slot's token; unused slots repeat the last.

    Batched attention needs them by row: ``grid`` (rows, width) holds slots, and ``cells`` is each slot's index in it.
    """

    index: mx.array  # type: ignore[assignment]
    grid: mx.array
    cells: mx.array

    @classmethod
    def of(cls, selected: np.ndarray, capacity: int | None = None, width: int | None = None) -> "Selection":
        """From a boolean (rows, length). By default there are just enough slots, in all and in each row."""
        counts = selected.sum(axis=1)
        chosen = np.flatnonzero(selected) if counts.any() else np.zeros(1, int)
        capacity, width = capacity or len(chosen), width or max(1, counts.max())
        if len(chosen) > capacity or counts.max() > width:
            raise ValueError(f"{len(chosen)} tokens, up to {counts.max()} a row, exceed {capacity} and {width} slots")
        slots = np.minimum(np.arange(capacity), len(chosen) - 1)
        firsts = np.cumsum(counts) - counts
        row = chosen[slots] // selected.shape[1]
        grid = np.minimum(firsts[:, None] + np.arange(width), capacity - 1)
        return cls(_int32(chosen[slots]), _int32(grid), _int32(row * width + slots - firsts[row]))
