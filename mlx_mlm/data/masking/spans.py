"""Runs of whole words: SpanBERT's spans and ALBERT's n-grams."""

import numpy as np

from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking.lexicon import Words
from mlx_mlm.data.masking.sampling import LENGTH, choose_earliest
from mlx_mlm.data.masking.words import WordMasker
from mlx_mlm.data.rows import Rows

_NEVER = np.uint64(2**64 - 1)


def _runs(words: Words, times: np.ndarray, noise: np.ndarray, odds: np.ndarray, rate: float) -> np.ndarray:
    """Mask a run of 1, 2, ... words, by ``odds``, from each word in order of ``times`` until the budget is spent.

    No loop over runs is needed: a word is masked at the time of the earliest run that reaches it.
    """
    drawn = 1 + np.searchsorted(np.cumsum(odds)[:-1] / odds.sum(), uniform(mix(LENGTH, noise)), side="right")
    reach, earliest = np.minimum(drawn, words.room()), times.copy()
    for step in range(1, len(odds)):
        np.minimum(earliest[step:], np.where(reach[:-step] > step, times[:-step], _NEVER), out=earliest[step:])
    return choose_earliest(words.pieces, words.sizes, earliest, noise, rate)


class SpanMasker(WordMasker):
    """SpanBERT: 1 to 10 words, 3.8 on average, from the word of a random token. Spans that touch share one fate."""

    odds = 0.8 ** np.arange(10)

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        own = noise.ravel()[words.places]
        chosen = _runs(words, np.minimum.reduceat(own, words.starts), own[words.starts], self.odds, rate)
        return words.over_tokens(chosen.astype(np.int8), noise.shape)


class NgramMasker(WordMasker):
    """ALBERT: 1, 2 or 3 words with chances 6/11, 3/11 and 2/11. Each token draws its own fate."""

    odds = 1 / np.arange(1, 4)

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        own = noise.ravel()[words.places[words.starts]]
        return words.over_tokens(_runs(words, own, own, self.odds, rate), noise.shape)
