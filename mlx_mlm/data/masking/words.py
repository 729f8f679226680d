"""Whole-word masking."""

import functools

import numpy as np

from mlx_mlm.data.masking.lexicon import Lexicon, lexicon_of
from mlx_mlm.data.masking.masker import Masker
from mlx_mlm.data.masking.sampling import choose_evenly
from mlx_mlm.data.rows import Rows


class WordMasker(Masker):
    """Chooses whole words, long ones as often as short ones. Each token draws its own fate."""

    @functools.cached_property
    def lexicon(self) -> Lexicon:
        return lexicon_of(self.tokenizer)

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        chosen = choose_evenly(words.pieces, words.sizes, noise.ravel()[words.places[words.starts]], rate)
        return words.over_tokens(chosen, noise.shape)
