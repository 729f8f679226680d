"""Samples a share of each piece. At a higher rate, each function chooses all that it chose at a lower rate."""

import numpy as np

from mlx_mlm.data.hashing import mix, uniform

# Each use of a token's noise hashes it with its own number, so that the draws are independent.
QUOTA, CORRUPTION, REPLACEMENT, SUBSET, LENGTH, OVERLAP = range(6)
_NOISE_BITS = 40


def changes(values: np.ndarray) -> np.ndarray:
    """True where a run of equal values starts, along the last axis."""
    is_start = np.ones(values.shape, bool)
    np.not_equal(values[..., 1:], values[..., :-1], out=is_start[..., 1:])
    return is_start


def lengths(starts: np.ndarray, end: int) -> np.ndarray:
    """The distance from each start to the next, and from the last to ``end``."""
    found = np.empty_like(starts)
    np.subtract(starts[1:], starts[:-1], out=found[:-1])
    found[-1:] = end - starts[-1:]
    return found


def _keys(groups: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Sort keys that order by group and then by noise."""
    return (groups.astype(np.uint64) << np.uint64(_NOISE_BITS)) | (noise >> np.uint64(64 - _NOISE_BITS))


def choose_tokens(
    documents: np.ndarray, candidates: np.ndarray, noise: np.ndarray, rate: float | np.ndarray
) -> np.ndarray:
    """Choose ``rate`` of each piece's candidates, rounded up or down at random.

    ``rate`` is one number, or one for each piece. The other arrays are (rows, length).
    """
    is_start = changes(documents)
    starts = np.flatnonzero(is_start)
    available = np.add.reduceat(candidates.ravel(), starts, dtype=np.int64)
    quotas = (rate * available + uniform(mix(QUOTA, noise.ravel()[starts]))).astype(np.int64)

    # One sort of each row ranks all its pieces: by piece, then candidates first, then by noise.
    scores = _keys(2 * np.cumsum(is_start, axis=1) + ~candidates, noise)
    cutoffs = np.where(quotas > 0, np.sort(scores, axis=1).ravel()[starts + quotas - 1], np.uint64(0))
    return candidates & (scores <= np.repeat(cutoffs, lengths(starts, candidates.size)).reshape(scores.shape))


def _group_totals(groups: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """For units sorted by group, return four arrays.

    For each group: its first unit, and its number of units. For each unit: the tokens before it in its group, and all
    the tokens of its group.
    """
    firsts = np.flatnonzero(changes(groups))
    counts = lengths(firsts, len(groups))
    before = np.cumsum(sizes) - sizes
    before -= np.repeat(before[firsts], counts)
    return firsts, counts, before, np.repeat(np.add.reduceat(sizes, firsts), counts)


def choose_evenly(groups: np.ndarray, sizes: np.ndarray, noise: np.ndarray, rate: float | np.ndarray) -> np.ndarray:
    """Choose whole units, each with probability ``rate``. Every group gets that share, to within one unit.

    A group's units are placed on a circle in random order. Those whose centres are on a random arc are chosen.
    Filling a budget with the units that still fit would favour short units, and mask too little of short documents.
    """
    order = np.argsort(_keys(groups, noise))
    sizes = sizes[order]
    firsts, counts, before, totals = _group_totals(groups[order], sizes)
    places = (before + sizes / 2) / totals + np.repeat(uniform(mix(QUOTA, noise[order[firsts]])), counts)
    on_circle = np.empty(len(order))
    on_circle[order] = places - (places >= 1)
    return on_circle < rate


def choose_earliest(
    groups: np.ndarray, sizes: np.ndarray, times: np.ndarray, noise: np.ndarray, rate: float
) -> np.ndarray:
    """Choose whole units in order of uint64 ``times``, then of position, up to ``rate`` of every group's tokens.

    The unit that crosses the budget is taken with the probability that makes the mean exact.
    """
    order = np.argsort(_keys(groups, times), kind="stable")
    sizes = sizes[order]
    _, _, before, totals = _group_totals(groups[order], sizes)
    chosen = np.empty(len(order), bool)
    chosen[order] = before + uniform(mix(QUOTA, noise[order])) * sizes < rate * totals
    return chosen
