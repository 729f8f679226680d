"""``score`` and ``score_pairs``: how likely a model finds texts, and which text of a minimal pair it prefers."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.files import Notes
from mlx_mlm.data.given import listed_pairs, listed_texts
from mlx_mlm.data.minimal_pairs import MinimalPair, read_pairs
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import Source, check_sources, open_source
from mlx_mlm.inference.masked_text import check_text, excerpt
from mlx_mlm.inference.scorer import ScoredText, Scorer, Text, common_tokens, encode, pseudo_perplexity
from mlx_mlm.inference.settings import ScoreSettings
from mlx_mlm.keywords import Unpack
from mlx_mlm.pretrained.loading import settings_and_model

log = logging.getLogger(__name__)


@dataclass
class Totals:
    """Running sums over scored texts."""

    texts: int = 0
    tokens: int = 0
    score: float = 0.0
    likelihoods: bool = False

    def add(self, result: ScoredText) -> None:
        self.texts += 1
        self.tokens += result.tokens
        self.score += result.score
        self.likelihoods = result.pseudo_perplexity is not None

    @property
    def pseudo_perplexity(self) -> float | None:
        return pseudo_perplexity(self.score, self.tokens) if self.likelihoods else None


class Scores(list[ScoredText]):
    """A list with one result for each text."""

    @property
    def pseudo_perplexity(self) -> float | None:
        """Of all the texts together, for the two ``pll`` methods."""
        totals = Totals()
        for result in self:
            totals.add(result)
        return totals.pseudo_perplexity


def score(texts: str | Iterable[str] | None = None, **options: Unpack[keywords.Score]) -> Scores:
    """Score ``texts``, or the documents of ``data``. The higher a score, the likelier the model finds the text.

    The options are the flags of ``mlx-mlm score``, with underscores: ``model``, ``data``, ``method``, ``per_token``,
    and so on. ``model`` is a Hub id, a folder, or what ``load`` returned.
    """
    return Scores(stream_scores(texts, **options))


def stream_scores(texts: str | Iterable[str] | None = None, **options: Unpack[keywords.Score]) -> Iterator[ScoredText]:
    """As :func:`score`, but results come as they are ready, and a corpus need not fit in memory."""
    settings, loaded = settings_and_model(ScoreSettings, options)
    if settings.pairs:
        raise MlxMlmError("score takes single texts. For pairs, call score_pairs.")
    settings.check_input(texts=texts is not None, pairs=False)
    if texts is None:
        check_sources(settings.data)
        with ExitStack() as stack:
            sources = [stack.enter_context(open_source(name)) for name in settings.data]
            scorer = Scorer(settings, loaded)
            # A cheap first pass finds errors in the files, and measures the work for the progress bar.
            cost = scorer.inspect(text for source in sources for text in _checked(source, scorer))
            yield from scorer((text for source in sources for text in _documents(source, scorer, Notes())), cost)
        return
    given = listed_texts(texts, settings.text_field)
    for text in given:
        check_text(text)
    scorer = Scorer(settings, loaded)
    encoded = [_encode_checked(text, scorer, f"Text {number}") for number, text in enumerate(given, 1)]
    yield from scorer(encoded, scorer.inspect(encoded))


def _encode_checked(text: str, scorer: Scorer, place: str) -> Text:
    """Encode a text. One with no tokens is refused, since its score would be 0, the best possible."""
    encoded = encode(text, scorer.tokenizer)
    if not text.strip() or not len(encoded.ids):
        raise MlxMlmError(f"{place}: {excerpt(text)} has no token to score. Leave it out.")
    return encoded


def _documents(
    source: Source, scorer: Scorer, notes: Notes, advance: Callable[[float], None] = lambda _: None
) -> Iterator[Text]:
    for text in read_texts(source.files, scorer.settings, notes, advance):
        try:
            check_text(text)
        except MlxMlmError as error:
            raise MlxMlmError(f"{source.files[notes.file].name}: {error}") from None
        encoded = encode(text, scorer.tokenizer)
        if len(encoded.ids):
            yield encoded
        else:
            notes.count("skipped documents in which the tokenizer finds no token", 1)


def _checked(source: Source, scorer: Scorer) -> Iterator[Text]:
    notes, found = Notes(), False
    with progress(f"Reading {source.name}", sum(file.stat().st_size for file in source.files)) as advance:
        for text in _documents(source, scorer, notes, advance):
            found = True
            yield text
    notes.show(source.files, source.name)
    if not found:
        where = "on standard input" if source.name == "-" else f"in {source.name}"
        raise MlxMlmError(f"There is no text {where}. Give texts to score, or point --data at files that hold some.")


@dataclass(frozen=True)
class ScoredPair:
    """``first`` is the grammatical text, or CrowS-Pairs' ``sent_more``. ``group`` is its paradigm or bias type."""

    first: ScoredText
    second: ScoredText
    group: str | None = None


@dataclass(frozen=True)
class PairScores:
    """``accuracy`` is the share of the ``pairs`` whose first text scores strictly higher, so ``ties`` count against it.

    ``groups`` has the same for each paradigm or bias type, and ``results`` every pair, in the order given.
    """

    accuracy: float
    pairs: int
    ties: int
    groups: dict[str, "PairScores"]
    results: list[ScoredPair] = dataclasses.field(repr=False)


def score_pairs(
    pairs: PathLike | Sequence[PathLike] | Iterable[tuple[str, str]], **options: Unpack[keywords.ScorePairs]
) -> PairScores:
    """Score minimal pairs: files of them, or tuples of the text that should win and the other.

    The options are the flags of ``mlx-mlm score``, with underscores: ``model``, ``method``, ``per_token``, and so on.
    ``model`` is a Hub id, a folder, or what ``load`` returned.
    """
    items: list[Any] = [pairs] if isinstance(pairs, str | os.PathLike) else listed_pairs(pairs)
    if not items:
        raise MlxMlmError("There are no pairs to score. Give a file of them, or tuples of two texts.")
    in_files = all(isinstance(item, str | os.PathLike) for item in items)
    settings, loaded = settings_and_model(ScoreSettings, {**options, "pairs": items if in_files else ()})
    settings.check_input(texts=False, pairs=True)
    given = read_pairs(settings.pairs, settings) if in_files else _given(items)
    for pair in given:
        try:
            check_text(pair.first)
            check_text(pair.second)
        except MlxMlmError as error:
            raise MlxMlmError(f"{pair.place}: {error}") from None
    if any(pair.antistereo is not None for pair in given):
        hint = " CrowS-Pairs' own measure is --method crows." if settings.method == "pll" else ""
        log.info("These pairs test bias: accuracy is the share in which sent_more wins, and half is neutral.%s", hint)

    scorer = Scorer(settings, loaded)
    texts = [text for pair in given for text in _encoded(pair, scorer)]
    scored = list(scorer(texts, scorer.inspect(texts)))
    results, groups = [], dict[str, list[ScoredPair]]()
    for number, pair in enumerate(given):
        first, second = scored[2 * number : 2 * number + 2]
        one, other = texts[2 * number : 2 * number + 2]
        if np.array_equal(one.ids, other.ids) and np.array_equal(one.words, other.words):
            second = dataclasses.replace(first, text=second.text)  # so that rounding cannot break the tie
        results.append(ScoredPair(first, second, pair.group))
        if pair.group is not None:
            groups.setdefault(pair.group, []).append(results[-1])
    return _summary(results, {name: _summary(groups[name], {}) for name in sorted(groups)})


def _given(items: list[Any]) -> list[MinimalPair]:
    for number, item in enumerate(items, 1):
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise MlxMlmError(f"Pair {number} is not two texts. Give either tuples of two texts, or paths.")
    return [MinimalPair(first, second, f"Pair {number}") for number, (first, second) in enumerate(items, 1)]


def _encoded(pair: MinimalPair, scorer: Scorer) -> tuple[Text, Text]:
    first, second = _encode_checked(pair.first, scorer, pair.place), _encode_checked(pair.second, scorer, pair.place)
    if scorer.settings.method != "crows":
        return first, second
    if pair.antistereo:  # The benchmark aligns these in the opposite order, but counts them as it does the rest.
        return common_tokens(second, first, scorer.tokenizer)[::-1]
    return common_tokens(first, second, scorer.tokenizer)


def _summary(results: list[ScoredPair], groups: dict[str, PairScores]) -> PairScores:
    wins = sum(pair.first.score > pair.second.score for pair in results)
    ties = sum(pair.first.score == pair.second.score for pair in results)
    return PairScores(wins / len(results), len(results), ties, groups, results)
