"""Tokenized documents, as views into token stores. Selections depend only on the documents' content."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mlx_mlm.data.hashing import mix


@dataclass(frozen=True, eq=False)
class Documents:
    """Non-empty documents without special tokens. Every array but ``stores`` has one entry per document."""

    stores: tuple[np.ndarray, ...]
    """Token ids, usually memory-mapped. A position is an index into the concatenation of all stores."""
    starts: np.ndarray
    lengths: np.ndarray
    hashes: np.ndarray
    """uint64, equal for documents with the same tokens."""
    unknowns: np.ndarray

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        """One document's ids."""
        return self.gather(self.starts[index] + np.arange(self.lengths[index]))

    @functools.cached_property
    def tokens(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    @functools.cached_property
    def unknown(self) -> int:
        """How many of the tokens are the unknown token."""
        return int(self.unknowns.sum(dtype=np.int64))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for the same tokens in the same documents in the same order."""
        return hashlib.sha256(np.ascontiguousarray(self.hashes).data).hexdigest()

    def gather(self, positions: np.ndarray) -> np.ndarray:
        """The int32 ids at ``positions``, in the same shape."""
        if len(self.stores) == 1:
            return self.stores[0][positions].astype(np.int32)
        ids = np.empty(positions.shape, np.int32)
        first = 0
        for store in self.stores:
            inside = (positions >= first) & (positions < first + len(store))
            ids[inside] = store[positions[inside] - first]
            first += len(store)
        return ids

    def select(self, which: np.ndarray) -> "Documents":
        """The documents at the given indices, or where a mask is true."""
        return Documents(self.stores, self.starts[which], self.lengths[which], self.hashes[which], self.unknowns[which])

    def identities(self) -> np.ndarray:
        """A uint64 id for each document, derived from its content. Each duplicate gets a different id."""
        return numbered_copies(self.hashes)


def numbered_copies(hashes: np.ndarray) -> np.ndarray:
    """``hashes``, with each repeat of an earlier one hashed again with its number among the repeats."""
    order = np.argsort(hashes, kind="stable")
    copies = np.flatnonzero(np.diff(hashes[order]) == 0) + 1
    identities = np.array(hashes)
    if len(copies):
        # Duplicates are adjacent in the sorted order. Number them within each group.
        first = np.maximum.accumulate(np.where(np.diff(copies, prepend=-1) > 1, copies, 0))
        identities[order[copies]] = mix(copies - first, hashes[order[copies]])
    return identities


def join(parts: Sequence[Documents]) -> Documents:
    """The documents of each part in turn."""
    if len(parts) == 1:
        return parts[0]
    shifts = np.cumsum([0] + [sum(map(len, part.stores)) for part in parts[:-1]])
    return Documents(
        tuple(store for part in parts for store in part.stores),
        np.concatenate([part.starts + shift for part, shift in zip(parts, shifts, strict=True)]),
        np.concatenate([part.lengths for part in parts]),
        np.concatenate([part.hashes for part in parts]),
        np.concatenate([part.unknowns for part in parts]),
    )


def hold_out(documents: Documents, budget: float, limit: float) -> np.ndarray:
    """The hashes of documents that total about ``budget`` tokens and at most ``limit``, duplicates included.

    Something is always left to train on, so the result may be empty.
    """
    order = np.argsort(documents.hashes)
    hashes = documents.hashes[order]
    firsts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
    tokens = np.add.reduceat(documents.lengths[order], firsts, dtype=np.int64)
    hashes = hashes[firsts]
    limit = min(limit, documents.tokens - 1)
    # A document larger than the whole budget would be the whole validation set; it is chosen only if no other is.
    small = tokens <= max(budget, tokens.min())
    totals = np.cumsum(tokens[small])
    count = min(np.searchsorted(totals, budget) + 1, np.searchsorted(totals, limit, side="right"))
    return hashes[small][:count]


def among(documents: Documents, hashes: np.ndarray) -> np.ndarray:
    """For each document, whether its hash is one of ``hashes``."""
    if not len(hashes):
        return np.zeros(len(documents), bool)
    hashes = np.sort(hashes)
    return hashes.take(np.searchsorted(hashes, documents.hashes), mode="clip") == documents.hashes


def resize(documents: Documents, tokens: int) -> Documents:
    """Exactly ``tokens`` tokens: whole passes over ``documents``, then a sample whose last document is cut to fit."""
    passes, rest = divmod(tokens, documents.tokens)
    chosen = np.tile(np.arange(len(documents)), passes)
    if not rest:
        return documents.select(chosen)
    order = np.argsort(mix(documents.identities()))
    totals = np.cumsum(documents.lengths[order], dtype=np.int64)
    last = int(np.searchsorted(totals, rest))
    resized = documents.select(np.concatenate([chosen, order[: last + 1]]))
    if excess := int(totals[last]) - rest:
        whole = int(resized.lengths[-1])
        resized.lengths[-1] = whole - excess
        resized.hashes[-1] = mix(excess, resized.hashes[-1])
        resized.unknowns[-1] = int(resized.unknowns[-1]) * (whole - excess) // whole
    return resized
