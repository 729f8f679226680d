"""Scores of texts, given directly or streamed from a corpus."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.progress import progress
from mlx_mlm.data.readers import read_texts
from mlx_mlm.data.readers.files import Notes
from mlx_mlm.data.sources import Source, check_sources, open_source
from mlx_mlm.inference.masked_text import check_text, excerpt
from mlx_mlm.inference.scoring.copies import Text, encode
from mlx_mlm.inference.scoring.scorer import ScoredText, Scorer, pseudo_perplexity
from mlx_mlm.inference.scoring.settings import ScoreSettings
from mlx_mlm.pretrained.loading import settings_and_model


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


def score(texts: str | Iterable[str] | None = None, **options: Any) -> Scores:
    """Score ``texts``, or the documents of ``data``. The higher a score, the likelier the model finds the text.

    The options are the flags of ``mlx-mlm score``, with underscores: ``model``, ``data``, ``method``, ``per_token``,
    and so on. ``model`` is a Hub id, a folder, or what ``load`` returned.
    """
    return Scores(stream_scores(texts, **options))


def stream_scores(texts: str | Iterable[str] | None = None, **options: Any) -> Iterator[ScoredText]:
    """As :func:`score`, but results come as they are ready, and a corpus need not fit in memory."""
    settings, loaded = settings_and_model(ScoreSettings, options)
    if settings.pairs:
        raise MlxMlmError("score takes single texts. For pairs, call score_pairs.")
    if isinstance(texts, os.PathLike):
        raise MlxMlmError(f"{texts} is a path, not a text. Pass it as data=...")
    settings.check_input(texts=texts is not None, pairs=False)
    if texts is None:
        check_sources(settings.data)
        with ExitStack() as stack:
            sources = [stack.enter_context(open_source(name)) for name in settings.data]
            scorer = Scorer(settings, loaded)
            # A first pass finds any fault in the files, and the amount of work, at a tiny share of the cost.
            cost = scorer.survey(text for source in sources for text in _checked(source, scorer))
            yield from scorer((text for source in sources for text in _documents(source, scorer, Notes())), cost)
        return
    given = [texts] if isinstance(texts, str | bytes) else list(texts)
    for text in given:
        check_text(text)
    scorer = Scorer(settings, loaded)
    encoded = [scorable(text, scorer, f"Text {number}") for number, text in enumerate(given, 1)]
    yield from scorer(encoded, scorer.survey(encoded))


def scorable(text: str, scorer: Scorer, place: str) -> Text:
    """A sum over no tokens would be zero, the best score there is, so such a text is refused."""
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
