"""BERT's masking: single tokens, uniformly."""

import numpy as np

from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking.masker import QUOTA, Masker
from mlx_mlm.data.rows import Rows

_NOISE_BITS = 43


class TokenMasker(Masker):
    """Chooses rate x candidates tokens in each piece, rounded up or down at random so that the mean is exact."""

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray) -> np.ndarray:
        opens = np.ones(candidates.shape, bool)
        opens[:, 1:] = rows.documents[:, 1:] != rows.documents[:, :-1]
        starts = np.flatnonzero(opens)
        available = np.add.reduceat(candidates.ravel(), starts, dtype=np.int64)
        quotas = (self.rate * available + uniform(mix(QUOTA, noise.ravel()[starts]))).astype(np.int64)

        # One sort of each row ranks all its pieces: by piece, then candidates first, then by noise.
        group = (2 * np.cumsum(opens, axis=1) + ~candidates).astype(np.uint64)
        scores = (group << np.uint64(_NOISE_BITS)) | (noise >> np.uint64(64 - _NOISE_BITS))
        cutoffs = np.where(quotas > 0, np.sort(scores, axis=1).ravel()[starts + quotas - 1], np.uint64(0))
        sizes = np.diff(starts, append=candidates.size)
        return candidates & (scores <= np.repeat(cutoffs, sizes).reshape(scores.shape))
