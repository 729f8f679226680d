"""Token sequences packed into batches of rows, to ask the model about some of their places."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.bins import fill_bins
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops import device
from mlx_mlm.ops.compiling import compiles, rounded
from mlx_mlm.ops.layout import BLOCK, Selection

LENGTHS_TRIED = 12
FULL = 0.98  # Rows that are as full as this end the search for a better length.
SHORTEST_ROW = 32  # of those that are rounded


class Packed(NamedTuple):
    """``ids`` and ``documents`` are (rows, length). The sequences ``numbers`` begin at the flat places ``starts``."""

    ids: np.ndarray
    documents: np.ndarray
    numbers: list[int]
    starts: list[int]

    def selecting(self, places: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """Inputs that select these flat places, and each one's row in the model's result."""
        selected = np.zeros(self.ids.shape, bool)
        selected.flat[places] = True
        slots, (rows, length) = np.searchsorted(np.flatnonzero(selected), places), self.ids.shape
        if not compiles():
            return Inputs.of(self.ids, self.documents, selected), slots
        inputs, width = Inputs.of(self.ids, self.documents), length // 8
        if selected.sum(axis=1).max() > width:
            return inputs, places
        return inputs._replace(selection=Selection.of(selected, rows * width, width)), slots


def features(inputs: Inputs, model: MaskedLM) -> mx.array:
    return model.features(inputs)


def packed(sequences: Sequence[np.ndarray | Sequence[int]], pad_id: int) -> Iterator[Packed]:
    """Batches that keep the device busy. Where passes are compiled, they have few shapes."""
    if not sequences:
        return
    sizes = np.array([len(each) for each in sequences])
    length, items, bounds = _tightest(sizes)
    rows = [items[start:end].tolist() for start, end in itertools.pairwise(bounds)]
    most = max(1, device.efficient_tokens() // length)
    for first in range(0, len(rows), most):
        some = rows[first : first + most]
        shape = len(some), max(int(sizes[row].sum()) for row in some)
        if compiles():
            shape = min(most, rounded(shape[0])), _rounded_length(shape[1])
        batch = Packed(np.full(shape, pad_id), np.full(shape, -1), [], [])
        for index, row in enumerate(some):
            start = 0
            for number in row:
                end = start + len(sequences[number])
                batch.ids[index, start:end], batch.documents[index, start:end] = sequences[number], start
                batch.numbers.append(number)
                batch.starts.append(index * shape[1] + start)
                start = end
        yield batch


def _rounded_length(length: int) -> int:
    """A long row holds few sequences, often of one length, so it needs finer steps to be full."""
    return rounded(max(length, SHORTEST_ROW), 2 if length <= BLOCK else 4)


def _tightest(sizes: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The row length that needs the least padding, or the first that needs next to none; and its bins."""
    total, packings = int(sizes.sum()), []
    if total <= BLOCK:
        return total, np.arange(len(sizes)), np.array([0, len(sizes)])
    for length in _lengths(int(sizes.max())):
        items, bounds = fill_bins(sizes, length)
        packings.append((length, items, bounds))
        if total >= FULL * length * (len(bounds) - 1):
            break
    return min(packings, key=lambda packing: packing[0] * (len(packing[2]) - 1))


def _lengths(longest: int) -> Sequence[int]:
    """Rows are short, since attention pays for their width. Sequences often have one length, so a row is a multiple."""
    if not compiles():
        return range(longest * max(1, BLOCK // longest), 0, -longest)[:LENGTHS_TRIED]
    if longest <= BLOCK // 4:
        return [BLOCK]
    multiples = range(longest, max(longest, 2 * BLOCK) + 1, longest)
    return sorted({_rounded_length(max(BLOCK, length)) for length in multiples})
