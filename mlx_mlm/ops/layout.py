"""Which tokens of packed rows belong together, and which of them matter at the end."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

BLOCK = 256  # queries that attention over whole documents handles at once


def _int32(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.int32))


class Layout(NamedTuple):
    """For each token, numbered row by row: its document's first token, the one after its last, and its place in it.

    A token of padding is a document of its own, so that no query is left with nothing to see.
    """

    starts: mx.array
    ends: mx.array
    offsets: mx.array
    rows: int
    length: int
    span: int  # keys that a block of queries can need; one of four values, so that few graphs are compiled
    whole: bool  # every row is one document, and so needs no mask

    @classmethod
    def of(cls, documents: np.ndarray) -> "Layout":
        """From (rows, length) numbers, where a run of equal ones is a document and -1 is padding."""
        rows, length = documents.shape
        opens = documents < 0
        opens[:, 0] = True
        opens[:, 1:] |= documents[:, 1:] != documents[:, :-1]
        bounds = np.append(np.flatnonzero(opens), documents.size)
        sizes = np.diff(bounds)
        starts, ends = np.repeat(bounds[:-1], sizes), np.repeat(bounds[1:], sizes)
        first = np.arange(0, length, BLOCK)
        last = np.minimum(first + BLOCK, length) - 1
        needed = (ends.reshape(rows, length)[:, last] - starts.reshape(rows, length)[:, first]).max()
        span = next(span for share in (8, 4, 2, 1) if (span := -(-length // share)) >= needed)
        offsets = np.arange(documents.size) - starts
        return cls(_int32(starts), _int32(ends), _int32(offsets), rows, length, span, len(sizes) == rows)

    def positions(self, first: int) -> mx.array:
        return self.offsets + first if first else self.offsets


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
