"""Which tokens of packed rows belong together, and which of them matter at the end."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

BLOCK = 256  # scores for each token and head that attention holds at once
LEAST_LONGEST = 128  # A lower bound on the documents would save too little to be worth another graph.


def _int32(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.int32))


def _bounds(documents: np.ndarray) -> np.ndarray:
    """Each document's first token, and then the number of tokens."""
    opens = documents < 0
    opens[:, 0] = True
    opens[:, 1:] |= documents[:, 1:] != documents[:, :-1]
    return np.append(np.flatnonzero(opens), documents.size)


class Layout(NamedTuple):
    """For each token, numbered row by row: its document's first token, the one after its last, and its place in it.

    A token of padding is a document of its own, so that no query is left with nothing to see.
    """

    starts: mx.array
    ends: mx.array
    offsets: mx.array
    rows: int
    length: int
    longest: int  # No document is longer. It is one of four values, so that few graphs are compiled.
    whole: bool  # every row is one document, and so needs no mask
    limit: int | None = None  # which no place exceeds, if places are given instead of counted
    repeats: int = 1  # the most tokens of a document that share a place
    copies: mx.array | None = None

    @classmethod
    def of(cls, documents: np.ndarray) -> "Layout":
        """From (rows, length) numbers, where a run of equal ones is a document and -1 is padding."""
        rows, length = documents.shape
        bounds = _bounds(documents)
        sizes = np.diff(bounds)
        starts, ends = np.repeat(bounds[:-1], sizes), np.repeat(bounds[1:], sizes)
        needed = min(length, max(LEAST_LONGEST, sizes.max()))
        longest = next(longest for share in (16, 8, 4, 1) if (longest := length // share) >= needed)
        offsets = np.arange(documents.size) - starts
        return cls(_int32(starts), _int32(ends), _int32(offsets), rows, length, longest, len(sizes) == rows)

    def placed(self, places: np.ndarray, copies: np.ndarray | None = None, *, limit: int | None = None) -> "Layout":
        """The same documents, with each token's place given: (rows, length) numbers that may skip or repeat.

        Positions, windows and biases follow the places. ``copies`` tells apart the tokens of one place, by turning
        the slower half of the rotary pairs further. No place may exceed ``limit``; give it, or it varies with the
        batch and more graphs are compiled.
        """
        shape = (self.rows, self.length)
        if places.shape != shape or (copies is not None and copies.shape != shape):
            raise ValueError(f"Places and copies must have the shape of the rows, {shape}")
        places = np.maximum(places.reshape(-1), 0)  # Padding may have -1.
        steps, opens = np.diff(places, prepend=0), np.array(self.starts) == np.arange(places.size)
        if limit is None:
            limit = self.length * (int(places.max()) // self.length + 1)
        if places.max() > limit or (steps[~opens] < 0).any():
            raise ValueError(f"Places must not decrease within a document, nor exceed {limit}")
        repeats = int(np.diff(np.flatnonzero(opens | (steps > 0)), append=places.size).max())
        numbered = None if copies is None else _int32(copies.reshape(-1))
        return self._replace(offsets=_int32(places), limit=int(limit), repeats=repeats, copies=numbered)

    @property
    def farthest(self) -> int:
        """No two tokens of a document are more places apart."""
        return self.length - 1 if self.limit is None else self.limit

    def positions(self, first: int) -> mx.array:
        return self.offsets + first if first else self.offsets


class Facing(NamedTuple):
    """Which tokens of the source rows each token sees.

    ``keys`` is (2, tokens): the first, and the one after the last. They are equal for padding, which sees nothing.
    ``ends`` is as in a layout.
    """

    keys: mx.array
    ends: mx.array
    rows: int

    @classmethod
    def of(cls, documents: np.ndarray, source_documents: np.ndarray) -> "Facing":
        """A row's n-th document faces the n-th of the same row of the source. Both are as for :meth:`Layout.of`."""
        (rows, length), (source_rows, source_length) = documents.shape, source_documents.shape
        bounds, source = _bounds(documents), _bounds(source_documents)
        real = np.flatnonzero(documents.reshape(-1)[bounds[:-1]] >= 0)
        faced = np.flatnonzero(source_documents.reshape(-1)[source[:-1]] >= 0)
        row, source_row = bounds[real] // length, source[faced] // source_length
        nth = np.searchsorted(source_row, row) + np.arange(len(row)) - np.searchsorted(row, row)
        if rows != source_rows or (nth >= np.searchsorted(source_row, row, side="right")).any():
            raise ValueError("Each document needs one to face in the same row of the source")
        keys = np.tile(bounds[:-1] // length * source_length, (2, 1))
        keys[:, real] = source[faced[nth]], source[faced[nth] + 1]
        sizes = np.diff(bounds)
        return cls(_int32(np.repeat(keys, sizes, axis=1)), _int32(np.repeat(bounds[1:], sizes)), rows)


class Selection(NamedTuple):
    """Tokens to compute, in slots: ``index`` names each slot's token, in order. Spare slots repeat the last token.

    Batched attention wants them by row: ``grid`` (rows, width) names slots, and ``cells`` is each slot's place in it.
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
