"""The masking strategies. A new one is a subclass of :class:`Masker`, a line in MASKERS and a name in STRATEGIES."""

import functools
import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.files import listing, printable
from mlx_mlm.data.given import streamed_texts
from mlx_mlm.data.glossary import read_glossary
from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking.lexicon import Lexicon, Words, lexicon_of
from mlx_mlm.data.masking.masker import Masker
from mlx_mlm.data.masking.phrases import (
    MIN_COUNT,
    Collocation,
    Phrases,
    choose_units,
    covered,
    encoded,
    find_collocations,
    sampled_words,
)
from mlx_mlm.data.masking.sampling import LENGTH, OVERLAP, choose_earliest, choose_evenly, choose_tokens
from mlx_mlm.data.options import TERM_BOOST, MaskingOptions
from mlx_mlm.data.packing import Rows
from mlx_mlm.data.tokenizing import TokenizerLike
from mlx_mlm.pretrained.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class TokenMasker(Masker):
    """Chooses rate x candidates tokens in each piece, rounded up or down at random so that the mean is exact."""

    spread = 0.0

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        return choose_tokens(rows.documents, candidates, noise, rate)


class WordMasker(Masker):
    """Chooses whole words, long ones as often as short ones. Each token is corrupted on its own."""

    @functools.cached_property
    def lexicon(self) -> Lexicon:
        return lexicon_of(self.tokenizer)

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        chosen = choose_evenly(words.pieces, words.sizes, noise.ravel()[words.places[words.starts]], rate)
        return words.to_tokens(chosen, noise.shape)


_NEVER = np.uint64(2**64 - 1)


def _choose_spans(words: Words, times: np.ndarray, noise: np.ndarray, odds: np.ndarray, rate: float) -> np.ndarray:
    """Start a span at each word, in order of ``times``, until ``rate`` is reached. ``odds`` weight lengths 1, 2, ...

    No loop over spans is needed: each word gets the time of the earliest span that covers it.
    """
    drawn = 1 + np.searchsorted(np.cumsum(odds)[:-1] / odds.sum(), uniform(mix(LENGTH, noise)), side="right")
    reach, earliest = np.minimum(drawn, words.words_left()), times.copy()
    for step in range(1, len(odds)):
        np.minimum(earliest[step:], np.where(reach[:-step] > step, times[:-step], _NEVER), out=earliest[step:])
    return choose_earliest(words.pieces, words.sizes, earliest, noise, rate)


class SpanMasker(WordMasker):
    """SpanBERT: 1 to 10 words, 3.8 on average, from the word of a random token. Adjacent spans count as one."""

    odds = 0.8 ** np.arange(10)

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        unit_noise = noise.ravel()[words.places]
        chosen = _choose_spans(
            words, np.minimum.reduceat(unit_noise, words.starts), unit_noise[words.starts], self.odds, rate
        )
        return words.to_tokens(chosen.astype(np.int8), noise.shape)


class NgramMasker(WordMasker):
    """ALBERT: 1, 2 or 3 words with chances 6/11, 3/11 and 2/11. Each token is corrupted on its own."""

    odds = 1 / np.arange(1, 4)

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        unit_noise = noise.ravel()[words.places[words.starts]]
        return words.to_tokens(_choose_spans(words, unit_noise, unit_noise, self.odds, rate), noise.shape)


def _without_overlaps(starts: np.ndarray, ends: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Which matches to keep: in order of rank, each is kept unless it overlaps one that is already kept."""
    pairs = [np.zeros((2, 0), np.int64)]
    while len(left := np.flatnonzero(starts[len(pairs) :] < ends[: -len(pairs)])):
        pairs.append(np.stack([left, left + len(pairs)]))
    left, right = np.concatenate(pairs, axis=1)
    better, worse = np.where(ranks[left] <= ranks[right], (left, right), (right, left))
    kept = np.ones(len(starts), bool)
    while len(worse):
        overlaps_better = np.zeros(len(starts), bool)
        overlaps_better[worse] = True
        kept[worse[~overlaps_better[better]]] = False
        undecided = kept[better] & kept[worse]
        better, worse = better[undecided], worse[undecided]
    return kept


class PmiMasker(WordMasker):
    """Chooses units evenly: ``collocations`` where they occur, and words elsewhere. A unit is corrupted as one.

    ``collocations`` come from :func:`find_collocations`, or are texts. One that contains another wins, and other
    overlaps are resolved at random. The other options are those of :class:`Masker`.
    """

    def __init__(self, tokenizer: TokenizerLike, collocations: Iterable[Collocation | str], **options: Any) -> None:
        super().__init__(tokenizer, **options)
        if isinstance(collocations, str):
            raise MlxMlmError("The collocations must be a list, of texts or from find_collocations, not one text.")
        listed = list(collocations)
        written = encoded(self.tokenizer, [item for item in listed if isinstance(item, str)])
        self._phrases = Phrases(self.lexicon, [*written, *(item.ids for item in listed if not isinstance(item, str))])

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        starts, ends = self._phrases.matches(words)
        kept = _without_overlaps(starts, ends, mix(OVERLAP, noise.ravel()[words.places[words.starts[starts]]]))
        continues = covered(starts[kept] + 1, ends[kept], len(words.sizes))
        return choose_units(words, continues, words.pieces, noise, np.full(len(continues), rate))


_SAMPLE_TOKENS = 1_000_000


def _spellings(term: str) -> set[str]:
    """The term, and its variants with other cases, apostrophes and dashes. An acronym keeps its capitals."""
    words = term.split()
    plain = " ".join(word.lower() if word[1:].islower() else word for word in words)
    titled = " ".join(word[:1].upper() + word[1:] for word in words)
    cased = {term, plain, titled, *(form[:1].upper() + form[1:] for form in (term, plain))}
    for plain_mark, typeset in ("'’", "-–"):
        cased |= {form.replace(*marks) for form in cased for marks in ((plain_mark, typeset), (typeset, plain_mark))}
    return cased


class TermMasker(WordMasker):
    """Chooses whole words and whole ``terms``, a term ``boost`` times as often as a word of the same piece.

    ``terms`` is a glossary file, or the terms themselves. Terms that overlap are one unit, corrupted as one.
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
        listed = read_glossary(terms) if isinstance(terms, str | os.PathLike) else streamed_texts(terms)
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
        continues = covered(starts + 1, ends, len(words.sizes))
        return choose_units(words, continues, 2 * words.pieces + is_term, noise, rates)


MASKERS: dict[str, type[Masker]] = {
    "token": TokenMasker,
    "word": WordMasker,
    "span": SpanMasker,
    "ngram": NgramMasker,
    "pmi": PmiMasker,
    "terms": TermMasker,
}


def shared_options(settings: MaskingOptions) -> dict[str, Any]:
    """The keyword arguments that every :class:`Masker` takes."""
    names = ("mask_share", "random_share", "predict_rate", "static_masks")
    return {"rate": settings.mask_rate} | {name: getattr(settings, name) for name in names}


def make_masker(
    settings: MaskingOptions, tokenizer: Tokenizer, corpus: Documents | Iterable[str], terms: Sequence[str] = ()
) -> Masker:
    """``settings`` has its rate filled in. ``corpus`` is searched for collocations; ``terms`` are the glossary's."""
    options = shared_options(settings)
    if settings.masking == "pmi":
        found = find_collocations(tokenizer, corpus, size=settings.pmi_size)
        if found:
            examples = [printable(item.text) for item in found[:3]]
            log.info("Found %s collocations: %s", f"{len(found):,}", listing(examples, len(found)))
        else:
            log.warning("No collocation occurs %d times in the data, so only whole words are masked.", MIN_COUNT)
        return PmiMasker(tokenizer, found, **options)
    if settings.masking == "terms":
        masker = TermMasker(tokenizer, terms, boost=settings.term_boost, **options)
        if isinstance(corpus, Documents):
            if share := masker.coverage(corpus):
                log.info("The glossary's %s terms cover %.2g%% of the tokens.", f"{len(terms):,}", 100 * share)
            else:
                log.warning(
                    "No term of %s was found in the data, so only whole words are masked. Its terms were read as: %s",
                    *(settings.terms, listing([repr(term) for term in terms[:3]], len(terms))),
                )
        return masker
    return MASKERS[settings.masking](tokenizer, **options)
