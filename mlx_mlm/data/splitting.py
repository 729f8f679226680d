"""Holding documents out for validation, and mixing sources by weight. Both depend on content alone."""

import numpy as np

from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix


def hold_out(documents: Documents, budget: float, most: float) -> np.ndarray:
    """The hashes of documents that, with all their copies, come to about ``budget`` tokens and at most ``most``.

    Something is always left to train on, so the result may be empty.
    """
    order = np.argsort(documents.hashes)
    hashes = documents.hashes[order]
    firsts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
    tokens = np.add.reduceat(documents.lengths[order], firsts, dtype=np.int64)
    hashes = hashes[firsts]
    most = min(most, documents.tokens - 1)
    # A document larger than the whole budget would be the whole validation set; it is the last resort.
    small = tokens <= max(budget, tokens.min())
    totals = np.cumsum(tokens[small])
    count = min(np.searchsorted(totals, budget) + 1, np.searchsorted(totals, most, side="right"))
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
