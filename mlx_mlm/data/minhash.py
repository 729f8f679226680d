"""Finds pairs of documents that are near copies. MinHash proposes the pairs, and their exact similarity decides."""

import importlib.util
from collections.abc import Callable, Iterator

import numpy as np

from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix

SHINGLE_TOKENS = 5
THRESHOLD = 0.7  # of the Jaccard similarity of two documents' sets of shingles
# A signature is the last byte of each MinHash value. Four bytes make a band, which is then one uint32.
PERMUTATIONS = 64
_LEAST_AGREEMENT = 36  # A pair at the threshold agrees in 45 values on average, with a standard deviation of 3.7.
_NEIGHBOURS = 8
_BATCH_TOKENS = 2**16
_BATCH_PAIRS = 2**14
_FACTOR = np.uint64(0x9E3779B97F4A7C15)

PairFilter = Callable[[np.ndarray, np.ndarray], np.ndarray]


def has_rensa() -> bool:
    """It has no wheel for Python 3.10 on macOS, so it is not installed there."""
    return importlib.util.find_spec("rensa") is not None


def signatures_of(documents: Documents, advance: Callable[[float], None]) -> np.ndarray:
    """uint8 (documents, PERMUTATIONS). ``advance`` is called with each number of tokens done."""
    minhash = _rensa_minhash if has_rensa() else _numpy_minhash
    signatures = np.empty((len(documents), PERMUTATIONS), np.uint8)
    for batch in _batches(documents.lengths):
        shingles, counts = _shingles(documents, batch)
        signatures[batch] = minhash(shingles, np.concatenate([[0], np.cumsum(counts)])).astype(np.uint8)
        advance(int(documents.lengths[batch].sum()))
    return signatures


def _rensa_minhash(shingles: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    from rensa import RMinHash

    matrix = RMinHash.digest_matrix_from_flat_token_hashes(shingles, bounds.astype(np.uint64), PERMUTATIONS, 0)
    return np.array(matrix.to_rows(), np.uint32)


def _numpy_minhash(shingles: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    factors = mix(np.arange(PERMUTATIONS)) | np.uint64(1)
    return np.stack([np.minimum.reduceat(shingles * factor, bounds[:-1]) for factor in factors], 1) >> np.uint64(32)


def _batches(tokens: np.ndarray) -> Iterator[slice]:
    """Runs of items with about ``_BATCH_TOKENS`` tokens, or with one item that is longer."""
    ends = np.cumsum(tokens, dtype=np.int64)
    first = 0
    while first < len(ends):
        limit = ends[first] - tokens[first] + _BATCH_TOKENS
        last = max(first + 1, int(np.searchsorted(ends, limit, side="right")))
        yield slice(first, last)
        first = last


def _shingles(documents: Documents, which: slice | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of the shingles of each document in turn, and how many each document has."""
    lengths = documents.lengths[which].astype(np.int64)
    ends = np.cumsum(lengths)
    positions = np.arange(ends[-1]) + np.repeat(documents.starts[which] - (ends - lengths), lengths)
    ids = documents.gather(positions).astype(np.uint64)
    count = len(ids) - SHINGLE_TOKENS + 1
    hashes = ids[:count].copy()
    for offset in range(1, SHINGLE_TOKENS):
        hashes *= _FACTOR
        hashes += ids[offset : offset + count]
    inside = np.ones(count, bool)
    inside[ends[:-1, None] - np.arange(1, SHINGLE_TOKENS)] = False
    return mix(hashes[inside]), lengths - SHINGLE_TOKENS + 1


def candidates(signatures: np.ndarray, rows: np.ndarray, is_wanted: PairFilter) -> np.ndarray:
    """Pairs (later, earlier) of the ascending ``rows`` whose signatures mostly agree, as int64 (pairs, 2), in order.

    A row gets at most two partners, the earliest and the most similar, so that many copies do not take quadratic time.
    """
    bands = signatures.view(np.uint32)
    none = len(signatures)
    earliest = np.full(none, none)
    closest = np.full(none, none)
    best = np.zeros(none, np.uint8)
    for band in range(bands.shape[1]):
        for later, earlier in _sharing(bands[rows, band], rows):
            agreement = (signatures[later] == signatures[earlier]).sum(axis=1, dtype=np.uint8)
            passed = agreement >= _LEAST_AGREEMENT
            passed[passed] = is_wanted(later[passed], earlier[passed])
            earliest[later[passed]] = np.minimum(earliest[later[passed]], earlier[passed])
            better = passed & (agreement > best[later])
            closest[later[better]] = earlier[better]
            best[later[better]] = agreement[better]
    found = np.flatnonzero(best)
    pairs = np.stack([found, earliest[found], found, closest[found]], axis=1).reshape(-1, 2)
    is_new = np.ones(len(pairs), bool)
    is_new[1::2] = closest[found] != earliest[found]
    return pairs[is_new]


def _sharing(keys: np.ndarray, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Batches of rows, each with an earlier row that has its key: the first such row, and then the nearest ones."""
    ordered = keys.astype(np.uint64) << np.uint64(32) | rows.astype(np.uint64)
    ordered.sort()
    keys = (ordered >> np.uint64(32)).astype(np.uint32)
    rows = ordered.astype(np.uint32).astype(np.int64)
    repeats = np.flatnonzero(keys[1:] == keys[:-1]) + 1
    firsts = np.maximum.accumulate(np.where(np.diff(repeats, prepend=-1) > 1, repeats - 1, 0))
    for start in range(0, len(repeats), _BATCH_PAIRS):
        later, first = repeats[start : start + _BATCH_PAIRS], firsts[start : start + _BATCH_PAIRS]
        yield rows[later], rows[first]
        for distance in range(1, _NEIGHBOURS + 1):
            places = later[later - distance > first]
            if len(places):
                yield rows[places], rows[places - distance]


def are_near(documents: Documents, pairs: np.ndarray) -> np.ndarray:
    """For each of the ``pairs`` (pairs, 2) of indices, whether the two documents are near copies."""
    near = np.empty(len(pairs), bool)
    for batch in _batches(documents.lengths[pairs].sum(axis=1)):
        shingles, counts = _shingles(documents, pairs[batch].ravel())
        sides = np.arange(len(counts), dtype=np.uint64)
        # One sort serves the batch. From its high bits down, a key has the pair, the shingle and the side of the pair.
        keys = np.repeat(sides // np.uint64(2) << np.uint64(48) | sides % np.uint64(2), counts)
        keys |= shingles >> np.uint64(17) << np.uint64(1)
        keys.sort()
        difference = keys[1:] ^ keys[:-1]
        difference = np.concatenate([np.array([2], np.uint64), difference])
        starts = (np.cumsum(counts) - counts)[::2]
        shared = np.add.reduceat(difference == 1, starts, dtype=np.int64)
        union = np.add.reduceat(difference > 1, starts, dtype=np.int64)
        # With few different tokens, as in DNA, unrelated texts have the same set of shingles, each of them many times.
        is_varied = 2 * shared >= counts.reshape(-1, 2).min(axis=1)
        near[batch] = (shared / union >= THRESHOLD) & is_varied
    return near
