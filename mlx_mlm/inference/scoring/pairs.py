"""How often a model prefers the first text of a minimal pair."""

import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.minimal_pairs import MinimalPair, read_pairs
from mlx_mlm.inference.masked_text import check_text
from mlx_mlm.inference.scoring.copies import Text, shared
from mlx_mlm.inference.scoring.scorer import ScoredText, Scorer
from mlx_mlm.inference.scoring.settings import ScoreSettings
from mlx_mlm.inference.scoring.texts import scorable
from mlx_mlm.pretrained.loading import settings_and_model

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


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


def score_pairs(pairs: PathLike | Sequence[PathLike] | Iterable[tuple[str, str]], **options: Any) -> PairScores:
    """Score minimal pairs: files of them, or tuples of the text that should win and the other.

    The options are the flags of ``mlx-mlm score``, with underscores: ``model``, ``method``, ``per_token``, and so on.
    ``model`` is a Hub id, a folder, or what ``load`` returned.
    """
    items: list[Any] = [pairs] if isinstance(pairs, str | os.PathLike) else list(pairs)
    if not items:
        raise MlxMlmError("There are no pairs to score. Give a file of them, or tuples of two texts.")
    in_files = all(isinstance(item, str | os.PathLike) for item in items)
    settings, loaded = settings_and_model(ScoreSettings, {**options, "pairs": items if in_files else ()})
    settings.check_input(texts=False, pairs=True)
    given = read_pairs(settings.pairs, settings.encoding) if in_files else _given(items)
    for pair in given:
        try:
            check_text(pair.first)
            check_text(pair.second)
        except MlxMlmError as error:
            raise MlxMlmError(f"{pair.place}: {error}") from None
    if any(pair.antistereo is not None for pair in given):
        hint = " CrowS-Pairs' own measure is --method crows." * (settings.method == "pll")
        log.info("These pairs test bias: accuracy is the share in which sent_more wins, and half is neutral.%s", hint)

    scorer = Scorer(settings, loaded)
    texts = [text for pair in given for text in _encoded(pair, scorer)]
    scored = list(scorer(texts, scorer.survey(texts)))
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
    first, second = scorable(pair.first, scorer, pair.place), scorable(pair.second, scorer, pair.place)
    if scorer.settings.method != "crows":
        return first, second
    if pair.antistereo:  # The benchmark aligns these the other way round, but counts them as it does the rest.
        return shared(second, first, scorer.tokenizer)[::-1]
    return shared(first, second, scorer.tokenizer)


def _summary(results: list[ScoredPair], groups: dict[str, PairScores]) -> PairScores:
    wins = sum(pair.first.score > pair.second.score for pair in results)
    ties = sum(pair.first.score == pair.second.score for pair in results)
    return PairScores(wins / len(results), len(results), ties, groups, results)
