"""Counter-based random numbers: a value depends only on the inputs of the hash, not on earlier draws."""

import numpy as np

# The constants of SplitMix64.
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = ((np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB)))


def mix(*values: int | np.integer | np.ndarray) -> np.ndarray:
    """Hash integers, in order, to uint64 of their broadcast shape. Put the largest array last: it is quicker.

    With the other values fixed, distinct values of any one argument give distinct results.
    """
    state = np.zeros((), np.uint64)
    with np.errstate(over="ignore"):
        for value in values:
            word = np.uint64(value % 2**64) if isinstance(value, int) else value
            state = np.asarray(word).astype(np.uint64, copy=False) ^ state
            state += _GOLDEN
            for shift, factor in _ROUNDS:
                state ^= state >> shift
                state *= factor
            state ^= state >> np.uint64(31)
    return np.asarray(state)


def uniform(hashes: np.ndarray) -> np.ndarray:
    """Hashes as float64 in [0, 1)."""
    return (hashes >> np.uint64(11)).astype(np.int64) * 2.0**-53
