"""Packs documents into rows of one length. Rows are planned once, and built from the token store on demand."""

import abc
import bisect
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.options import PACKINGS
from mlx_mlm.pretrained.tokenizer import Tokenizer

PADDING = -1


@dataclass(frozen=True)
class Rows:
    """Rows of tokens. Every array is (rows, length)."""

    ids: np.ndarray
    """int32."""
    documents: np.ndarray
    """int32. Equal numbers mark one piece (a document, or part of one), which attends only to itself. -1 is padding."""
    keys: np.ndarray
    """uint64. A hash that identifies each token in the corpus. It does not depend on the batch."""

    def __len__(self) -> int:
        return len(self.ids)


class RowSource(Protocol):
    """What training draws its batches from: packed rows of text, or labelled examples."""

    length: int  # of a row, in tokens
    fill: float  # the share that is not padding
    mean_to_peak_tokens: float  # the tokens in an average row, divided by those in the largest row

    def __len__(self) -> int: ...

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """A permutation of the rows."""
        return np.argsort(mix(seed, epoch, np.arange(len(self))))

    def heaviest(self, count: int) -> np.ndarray:
        """The indices of a batch of ``count`` rows that needs the most memory."""
        return np.zeros(count, int)

    def take(self, indices: np.ndarray) -> Any:
        """The rows at ``indices``, in the objective's format. Index -1 gives a row of padding."""
        ...


class PackedRows(RowSource):
    """Rows that hold each token of a corpus once. ``fill`` is the share of their tokens that is not padding."""

    mean_to_peak_tokens = 1.0

    def __init__(self, tokenizer: Tokenizer, limit: int, used: np.ndarray) -> None:
        """``used`` (rows,) counts the tokens in each row."""
        self.length: int = min(limit, -(-int(used.max()) // 8) * 8)
        self.fill: float = int(used.sum(dtype=np.int64)) / (len(used) * self.length)
        self._used = used
        self._tokenizer = tokenizer

    def __len__(self) -> int:
        return len(self._used)

    def take(self, indices: np.ndarray) -> Rows:
        """The rows at ``indices`` (rows,). Index -1 gives a row of padding."""
        indices = np.asarray(indices, np.int64)
        if (indices < -1).any():
            raise IndexError(f"Row indices start at -1, for padding; got {indices.min()}.")
        real = np.arange(self.length) < np.where(indices < 0, 0, self._used[indices])[:, None]
        ids = np.full(real.shape, self._tokenizer.pad_id, np.int32)
        documents = np.full(real.shape, PADDING, np.int32)
        counters = np.zeros(real.shape, np.uint64)
        ids[real], documents[real], counters[real] = self._contents(indices[indices >= 0])
        return Rows(ids, documents, mix(counters))

    @abc.abstractmethod
    def _contents(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For the tokens of ``rows``, end to end: ids, piece numbers within the row, and unique uint64 counters."""

    def _add_special_tokens(self, ids: np.ndarray, sizes: np.ndarray) -> None:
        """Write the special tokens at both ends of each piece, for pieces of ``sizes`` laid end to end in ``ids``."""
        ends = np.cumsum(sizes)
        for place, token in enumerate(self._tokenizer.prefix):
            ids[ends - sizes + place] = token
        for place, token in enumerate(reversed(self._tokenizer.suffix), 1):
            ids[ends - place] = token


def _ranges(sizes: np.ndarray) -> np.ndarray:
    """0, 1, ..., size - 1 for each size in turn."""
    counted = np.arange(sizes.sum(dtype=np.int64))
    counted -= np.repeat(np.cumsum(sizes, dtype=np.int64) - sizes, sizes)
    return counted


class _PieceRows(PackedRows):
    """Each row holds whole pieces, each with its special tokens: several if ``share``, else one."""

    def __init__(self, documents: Documents, tokenizer: Tokenizer, limit: int, *, share: bool) -> None:
        special_count = len(tokenizer.prefix) + len(tokenizer.suffix)
        room = limit - special_count
        self._documents = documents
        self._counters = documents.identities()
        cuts = -(-documents.lengths // room)
        self._counters = np.repeat(self._counters, cuts)
        self._starts = np.repeat(documents.starts, cuts)
        self._sizes = np.full(len(self._starts), limit, np.int32)
        self._sizes[np.cumsum(cuts) - 1] = (documents.lengths - 1) % room + 1 + special_count
        number = _ranges(cuts)
        later = np.flatnonzero(number)
        number = number[later]
        self._starts[later] += number * room
        self._counters[later] += (number * limit).astype(np.uint64)
        if share:
            self._pieces, self._bounds = fill_bins(self._sizes, limit)
        else:
            self._bounds = np.arange(len(self._sizes) + 1)
            self._pieces = self._bounds[:-1]
        super().__init__(tokenizer, limit, np.add.reduceat(self._sizes[self._pieces], self._bounds[:-1]))

    def heaviest(self, count: int) -> np.ndarray:
        """The row with the most pieces, because some objectives add tokens for each piece."""
        return np.full(count, np.diff(self._bounds).argmax())

    def _contents(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        per_row = self._bounds[rows + 1] - self._bounds[rows]
        number = _ranges(per_row)
        pieces = self._pieces[np.repeat(self._bounds[rows], per_row) + number]
        sizes = self._sizes[pieces]
        place = _ranges(sizes)
        before, after = len(self._tokenizer.prefix), len(self._tokenizer.suffix)
        inside = np.clip(place - before, 0, np.repeat(sizes - before - after - 1, sizes))
        ids = self._documents.gather(np.repeat(self._starts[pieces], sizes) + inside)
        self._add_special_tokens(ids, sizes)
        return ids, np.repeat(number, sizes), np.repeat(self._counters[pieces], sizes) + place.astype(np.uint64)


class _ConcatenatedRows(PackedRows):
    """The documents are joined with a separator token and cut into rows. Each row then gets the special tokens."""

    def __init__(self, documents: Documents, tokenizer: Tokenizer, limit: int) -> None:
        special_count = len(tokenizer.prefix) + len(tokenizer.suffix)
        self._room = limit - special_count
        self._documents = documents
        self._identities = documents.identities()
        self._separator = tokenizer.suffix[:1]
        self._bounds = np.concatenate([[0], np.cumsum(documents.lengths + len(self._separator), dtype=np.int64)])
        total = int(self._bounds[-1]) - len(self._separator)
        used = np.full(-(-total // self._room), limit, np.int32)
        used[-1] = (total - 1) % self._room + 1 + special_count
        super().__init__(tokenizer, limit, used)

    def _contents(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        sizes = self._used[rows]
        place = _ranges(sizes)
        before, after = len(self._tokenizer.prefix), len(self._tokenizer.suffix)
        inside = np.clip(place - before, 0, np.repeat(sizes - before - after - 1, sizes))
        position = np.repeat(rows * self._room, sizes) + inside
        document = np.searchsorted(self._bounds, position, side="right") - 1
        offset = position - self._bounds[document]
        last = self._documents.lengths[document] - 1
        ids = self._documents.gather(self._documents.starts[document] + np.minimum(offset, last))
        if self._separator:
            ids[offset > last] = self._separator[0]
        self._add_special_tokens(ids, sizes)
        # A special token has its neighbour's offset, so the high bits make its counter distinct.
        offset += (place - before - inside) << 40
        return ids, np.zeros_like(ids), self._identities[document] + offset.astype(np.uint64)


def pack(documents: Documents, tokenizer: Tokenizer, length: int, packing: str) -> PackedRows:
    """Plan rows of at most ``length`` tokens. Long documents are cut into pieces; no token is dropped."""
    if packing not in PACKINGS:
        raise MlxMlmError(f"--packing must be one of {', '.join(PACKINGS)}, not {packing!r}.")
    special_count = len(tokenizer.prefix) + len(tokenizer.suffix)
    if length <= special_count:
        raise MlxMlmError(
            f"--max-seq-length {length} leaves no room for text beside {special_count} special tokens. Raise it."
        )
    if not len(documents):
        raise MlxMlmError("There are no documents to pack.")
    if packing == "concat":
        return _ConcatenatedRows(documents, tokenizer, length)
    return _PieceRows(documents, tokenizer, length, share=packing == "documents")


_SAMPLE = 4096
_PAIRS_TRIED = 256


def fill_bins(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Put items of ``sizes`` (items,) into bins.

    Returns ``items`` (items,) and ``bounds`` (bins + 1,): bin ``b`` holds ``items[bounds[b]:bounds[b + 1]]``.
    """
    # NumPy sorts 16-bit integers in linear time.
    sizes = sizes.astype(np.min_scalar_type(capacity))
    # Adjacent documents are similar, so shuffle. RandomState gives the same numbers in every NumPy version.
    shuffled = np.arange(len(sizes), dtype=np.min_scalar_type(-len(sizes)))
    np.random.RandomState(0).shuffle(shuffled)
    sizes = sizes[shuffled]
    plan = list(_plan(np.bincount(sizes).tolist(), capacity, sizes[:_SAMPLE].tolist()))
    slots = np.concatenate([np.tile(np.array(pattern, sizes.dtype), repeats) for pattern, repeats in plan])
    by_size = shuffled[np.argsort(sizes, kind="stable")]
    items = np.empty_like(shuffled)
    items[np.argsort(slots, kind="stable")] = by_size
    per_bin = np.repeat([len(pattern) for pattern, _ in plan], [repeats for _, repeats in plan])
    return items, np.concatenate([[0], np.cumsum(per_bin)])


def _plan(counts: list[int], capacity: int, sample: list[int]) -> Iterator[tuple[list[int], int]]:
    """Yield the item sizes of a bin and the number of such bins, until ``counts`` (items of each size) are used up."""
    remaining = [size for size, count in enumerate(counts) if count]
    draws = itertools.cycle(sample)

    def use_items(size: int, number: int) -> None:
        counts[size] -= number
        if number and not counts[size]:
            del remaining[bisect.bisect_left(remaining, size)]

    while remaining:
        pattern: list[int] = []
        space = capacity
        while remaining and remaining[0] <= space:
            size = remaining[-1]
            if space < 2 * size:
                size = _best_fit(remaining, counts, space) if pattern else size
            elif pattern and counts[drawn := next(draws)]:
                # Any item fits, with enough space left to fill the bin well. So take a random size, to mix sizes.
                size = drawn
            pattern.append(size)
            use_items(size, 1)
            space -= size
        needed = Counter(pattern)
        extra_bins = min(counts[size] // number for size, number in needed.items())
        for size, number in needed.items():
            use_items(size, number * extra_bins)
        yield pattern, 1 + extra_bins


def _best_fit(remaining: list[int], counts: list[int], space: int) -> int:
    """The largest size that fills ``space`` exactly, alone or with one more item; else the largest that fits."""
    fitting = bisect.bisect_right(remaining, space)
    for size in reversed(remaining[max(0, fitting - _PAIRS_TRIED) : fitting]):
        rest = space - size
        if rest == 0 or (rest < len(counts) and counts[rest] > (rest == size)):
            return size
    return remaining[fitting - 1]
