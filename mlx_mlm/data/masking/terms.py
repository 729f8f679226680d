"""Masking that prefers the terms of a glossary."""

import math
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.glossary import read_glossary
from mlx_mlm.data.masking.phrases import Phrases, choose_units, covered, encoded, sampled_words
from mlx_mlm.data.masking.words import WordMasker
from mlx_mlm.data.masking_options import TERM_BOOST
from mlx_mlm.data.rows import Rows
from mlx_mlm.data.tokenizer_sources import TokenizerLike

_SAMPLE_TOKENS = 1_000_000


def _spellings(term: str) -> set[str]:
    """As written, and with the other cases, apostrophes and dashes of running text. An acronym keeps its capitals."""
    words = term.split()
    plain = " ".join(word.lower() if word[1:].islower() else word for word in words)
    titled = " ".join(word[:1].upper() + word[1:] for word in words)
    cased = {term, plain, titled, *(form[:1].upper() + form[1:] for form in (term, plain))}
    for plain_mark, typeset in ("'’", "-–"):
        cased |= {form.replace(*marks) for form in cased for marks in ((plain_mark, typeset), (typeset, plain_mark))}
    return cased


class TermMasker(WordMasker):
    """Chooses whole words and whole ``terms``, a term ``boost`` times as often as a word of the same piece.

    ``terms`` is a glossary file, or the terms themselves. Terms that overlap are one unit, and a unit has one fate.
    The other options are those of :class:`Masker`.
    """

    def __init__(
        self,
        tokenizer: TokenizerLike,
        terms: str | os.PathLike[str] | Iterable[str],
        *,
        boost: float = TERM_BOOST,
        **options: Any,
    ) -> None:
        super().__init__(tokenizer, **options)
        if not 1 <= boost < math.inf:
            raise MlxMlmError(f"The boost of terms must be a number from 1, not {boost}.")
        self.boost = boost
        listed = read_glossary(terms) if isinstance(terms, str | os.PathLike) else terms
        spellings = sorted({form for term in listed if term.strip() for form in _spellings(term.strip())})
        self._phrases = Phrases(self.lexicon, encoded(self.tokenizer, spellings))

    def coverage(self, documents: Documents) -> float:
        """The share of the tokens that lie in terms, from a sample of a large corpus."""
        inside = total = 0
        for words in sampled_words(documents, self.lexicon, _SAMPLE_TOKENS):
            inside += int(words.sizes[covered(*self._phrases.matches(words), len(words.sizes))].sum())
            total += len(words.ids)
        return inside / max(1, total)

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        starts, ends = self._phrases.matches(words)
        is_term = covered(starts, ends, len(words.sizes))
        terms, others = (np.bincount(words.pieces, words.sizes * kind)[words.pieces] for kind in (is_term, ~is_term))
        budget = rate * (terms + others)
        term_rate = np.minimum(1, budget / (terms + others / self.boost))
        rates = np.where(is_term, term_rate, (budget - term_rate * terms) / np.maximum(1, others))
        goes_on = covered(starts + 1, ends, len(words.sizes))
        return choose_units(words, goes_on, 2 * words.pieces + is_term, noise, rates)
