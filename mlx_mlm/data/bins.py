"""Best-fit bin packing on a histogram of sizes, so that its cost hardly grows with the number of items."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterator

import numpy as np

_SAMPLE = 4096
_PAIRS_TRIED = 256


def fill_bins(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Put items of ``sizes`` (items,) into bins.

    Returns ``items`` (items,) and ``bounds`` (bins + 1,): bin ``b`` holds ``items[bounds[b]:bounds[b + 1]]``.
    """
    # NumPy sorts 16-bit integers in linear time.
    sizes = sizes.astype(np.min_scalar_type(capacity))
    # Neighbours in a corpus resemble each other, so shuffle. RandomState's stream is the same in every NumPy.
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
    """Yield the sizes in a bin and how many bins are like it, until ``counts`` (items of each size) are spent."""
    live = [size for size, count in enumerate(counts) if count]
    draws = itertools.cycle(sample)

    def spend(size: int, number: int) -> None:
        counts[size] -= number
        if number and not counts[size]:
            del live[bisect.bisect_left(live, size)]

    while live:
        pattern: list[int] = []
        space = capacity
        while live and live[0] <= space:
            size = live[-1]
            if space < 2 * size:
                size = _best_fit(live, counts, space) if pattern else size
            elif pattern and counts[drawn := next(draws)]:
                # Any item fits and leaves room to close the bin well, so a mixture of sizes costs nothing.
                size = drawn
            pattern.append(size)
            spend(size, 1)
            space -= size
        needed = Counter(pattern)
        further = min(counts[size] // number for size, number in needed.items())
        for size, number in needed.items():
            spend(size, number * further)
        yield pattern, 1 + further


def _best_fit(live: list[int], counts: list[int], space: int) -> int:
    """The largest size that fills ``space`` exactly, alone or with one more item; else the largest that fits."""
    fitting = bisect.bisect_right(live, space)
    for size in reversed(live[max(0, fitting - _PAIRS_TRIED) : fitting]):
        rest = space - size
        if rest == 0 or (rest < len(counts) and counts[rest] > (rest == size)):
            return size
    return live[fitting - 1]
