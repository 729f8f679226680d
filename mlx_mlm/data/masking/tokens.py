"""BERT's masking: single tokens, uniformly."""

import numpy as np

from mlx_mlm.data.masking.masker import Masker
from mlx_mlm.data.masking.sampling import choose_tokens
from mlx_mlm.data.rows import Rows


class TokenMasker(Masker):
    """Chooses rate x candidates tokens in each piece, rounded up or down at random so that the mean is exact."""

    spread = 0.0

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        return choose_tokens(rows.documents, candidates, noise, rate)
