"""Decides which documents are copies of which. The answer depends only on their tokens, and is kept in the cache."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.cached_arrays import cached_arrays
from mlx_mlm.common.progress import progress
from mlx_mlm.data import minhash
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix

# Part of the name of each cached answer. A run resumes only with the same documents, so a change of the rules here, in
# minhash.py or in rensa's algorithm must keep the old rules for stored runs.
VERSION = 1
# Shorter documents often differ only in the word that matters. Longer ones would take too much memory to compare.
MIN_NEAR_TOKENS, MAX_NEAR_TOKENS = 32, 2_000_000
# With more unknown tokens than this, the same tokens do not show that the text is the same.
MAX_UNKNOWN_SHARE = 0.2
MIN_CACHED_TOKENS = 200_000
_ROUNDS = 12
# A search also ends when the pairs that it rejected have as many tokens as the documents have, and this many more.
_SPARE_TOKENS = 10_000_000


class Copies(NamedTuple):
    """Both arrays hold an index of a document for each document."""

    original: np.ndarray
    """The document that is kept in its place, which is an exact or a near copy of it; or itself, if it is kept."""
    group: np.ndarray
    """Equal for documents that are linked by a chain of copies."""


def find_copies(documents: Documents, held_out: int = 0) -> Copies:
    """The first ``held_out`` documents are kept before any other. After them, the longest of near copies is kept."""
    if documents.tokens < MIN_CACHED_TOKENS:
        return _search(documents, held_out)
    indices = np.arange(len(documents))

    def links() -> tuple[np.ndarray, ...]:
        found = _search(documents, held_out)
        linked = np.flatnonzero((found.original != indices) | (found.group != indices))
        return linked, found.original[linked], found.group[linked]

    key = [VERSION, minhash.has_rensa(), documents.fingerprint, documents.unknown, held_out]
    linked, original, group = cached_arrays("duplicates", key, ("linked", "original", "group"), links)
    copies = Copies(indices.copy(), indices.copy())
    copies.original[linked], copies.group[linked] = original, group
    return copies


def _search(documents: Documents, held_out: int) -> Copies:
    _, firsts, inverse = np.unique(documents.hashes, return_index=True, return_inverse=True)
    indices = np.arange(len(documents))
    is_known = documents.unknowns <= MAX_UNKNOWN_SHARE * documents.lengths
    first_copy = np.where(is_known, firsts[inverse], indices)
    del firsts, inverse
    fits = (documents.lengths >= MIN_NEAR_TOKENS) & (documents.lengths <= MAX_NEAR_TOKENS)
    compared = np.flatnonzero((first_copy == indices) & is_known & fits)
    if len(compared) < 2:
        return Copies(first_copy, first_copy)

    # Ties are settled by a hash of the hash, since the held-out split takes the smallest hashes.
    order = np.lexsort((mix(documents.hashes[compared]), -documents.lengths[compared], compared >= held_out))
    # Tokens are read in the order in which they are stored.
    with progress("Looking for near copies", int(documents.lengths[compared].sum(dtype=np.int64))) as advance:
        signatures = minhash.signatures_of(documents.select(compared), advance)[order]
    compared = compared[order]
    search = _NearSearch(documents.select(compared), signatures)
    original, group = indices, indices.copy()
    original[compared] = compared[search.originals(int((compared < held_out).sum()))]
    group[compared] = compared[search.groups()]
    return Copies(original[first_copy], group[first_copy])


class _NearSearch:
    """Near copies among distinct documents. A round tries few partners for each document, so there are several."""

    def __init__(self, documents: Documents, signatures: np.ndarray) -> None:
        self.documents, self.signatures = documents, signatures
        self.rows = np.arange(len(documents))  # After the first round, only the documents that it paired.
        self.links = [np.empty((0, 2), np.int64)]
        # Pairs that were compared and are not near, each as one number, in order. The last one ends every search.
        self.rejected = np.array([len(documents) ** 2])

    def _rounds(self, rows: Callable[[], np.ndarray], is_wanted: minhash.PairFilter) -> Iterator[np.ndarray]:
        """Yield pairs of near copies among ``rows()``, until no pair is left to try or the effort is spent."""
        count = len(self.documents)

        def is_worth_comparing(later: np.ndarray, earlier: np.ndarray) -> np.ndarray:
            codes = later * count + earlier
            return is_wanted(later, earlier) & (self.rejected[np.searchsorted(self.rejected, codes)] != codes)

        tokens_left = self.documents.tokens + _SPARE_TOKENS
        for _ in range(_ROUNDS):
            pairs = minhash.candidates(self.signatures, rows(), is_worth_comparing)
            if len(self.links) == 1:
                self.rows = np.unique(pairs)
            if not len(pairs):
                return
            is_near = minhash.are_near(self.documents, pairs)
            self.rejected = np.union1d(self.rejected, pairs[~is_near, 0] * count + pairs[~is_near, 1])
            self.links.append(pairs[is_near])
            yield pairs[is_near]
            tokens_left -= int(self.documents.lengths[pairs[~is_near]].sum(dtype=np.int64))
            if tokens_left < 0:
                return

    def originals(self, held_out: int) -> np.ndarray:
        """For each document, itself or the earlier one that is kept in its place.

        A document is left out only for a near copy that is kept. Otherwise a chain of overlapping passages would be
        reduced to one.
        """
        original = np.arange(len(self.documents))

        def kept_rows() -> np.ndarray:
            return self.rows[original[self.rows] == self.rows]

        for pairs in self._rounds(kept_rows, lambda later, _: later >= held_out):
            for later, earlier in zip(pairs[:, 0], pairs[:, 1], strict=True):
                if original[later] == later and original[earlier] == earlier:
                    original[later] = earlier
            # A document whose original has now been left out follows it if it can. Otherwise it is kept again.
            moved = np.flatnonzero(original[original] != original)
            targets = original[original[moved]]
            is_near = minhash.are_near(self.documents, np.stack([moved, targets], axis=1))
            original[moved] = np.where(is_near, targets, moved)
        return original

    def groups(self) -> np.ndarray:
        """For each document, the earliest one that a chain of near copies leads to."""
        groups = _components(np.concatenate(self.links), len(self.documents))
        for pairs in self._rounds(lambda: self.rows, lambda later, earlier: groups[later] != groups[earlier]):
            groups[:] = _components(groups[pairs], len(groups))[groups]
        return groups


def _components(links: np.ndarray, count: int) -> np.ndarray:
    """For each of ``count`` items, the smallest one that a path of ``links`` (links, 2) leads to."""
    roots = np.arange(count)
    while len(links := links[roots[links[:, 0]] != roots[links[:, 1]]]):
        ends = roots[links]
        np.minimum.at(roots, ends.max(axis=1), ends.min(axis=1))
        while not np.array_equal(roots[roots], roots):
            roots = roots[roots]
    return roots
