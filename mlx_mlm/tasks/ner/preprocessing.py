"""Splits text into sentences, and stores with a tagger how its text is split. No word of its data is stored."""

import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import TAGGER_KEY
from mlx_mlm.tasks.ner.words import ABBREVIATIONS, CUTS, WORD_LISTS, Bounds, Splitter, as_bounds, words_at

_SENTENCE_END = re.compile(r"[.!?…।؟。！？]+")
_CLOSERS = frozenset("\"'”’»)]」』")
_MIN_WORDS = 4  # in a sentence. Fewer are probably a name or a heading, and stay with the next sentence.
_MAX_MULTI_SENTENCE_SHARE = 0.25
_MAX_TEXTS = 50_000  # to learn from
FORMAT_VERSION = 2  # Version 1 has no number, and stores words of the training data.


def _sentence_ends(words: Sequence[str], spaced: Sequence[bool] | None) -> Iterator[tuple[str, int]]:
    """For each mark that may end a sentence: the word before it, and the index where the next sentence would begin."""
    for at in (at for at in range(1, len(words)) if _SENTENCE_END.fullmatch(words[at])):
        start = at + 1
        while start < len(words) and words[start] in _CLOSERS and not (spaced and spaced[start]):
            start += 1
        if start < len(words) and (not spaced or spaced[start] or words[at] in "。！？"):
            first = words[start][0]
            if (first.isalpha() and not first.islower()) or first in "\"'“‘«([「『":
                yield words[at - 1], start


def sentence_starts(
    words: Sequence[str], abbreviations: Collection[str], spaced: Sequence[bool] | None = None
) -> list[int]:
    """``spaced`` tells which words have a space before them, where that is known."""
    starts = [0]
    for before, start in _sentence_ends(words, spaced):
        initial = len(before) == 1 and before.isupper()
        if min(start - starts[-1], len(words) - start) >= _MIN_WORDS and not initial and before not in abbreviations:
            starts.append(start)
    return starts


class TaggerPreprocessing(NamedTuple):
    """How a tagger's training text was cut into words and sentences. config.json keeps it, for new text."""

    splitter: Splitter
    abbreviations: frozenset[str] | None  # None: it was trained on texts of several sentences
    window: int  # in tokens

    @classmethod
    def learned(cls, texts: Sequence[Sequence[str]], window: int, cuts: Iterable[str] = ()) -> "TaggerPreprocessing":
        """Learn it from the words of each text."""
        texts = texts[:: len(texts) // _MAX_TEXTS + 1]
        several = sum(len(sentence_starts(words, ABBREVIATIONS)) > 1 for words in texts)
        by_sentences = several <= _MAX_MULTI_SENTENCE_SHARE * len(texts)
        return cls(Splitter.learned(texts, cuts), ABBREVIATIONS if by_sentences else None, window)

    def cut(self, text: str) -> list[Bounds]:
        """The word bounds of each part of ``text`` that the model reads separately."""
        words = as_bounds(self.splitter(text))
        if self.abbreviations is None:
            return [words]
        spaced = [False, *(words[1:, 0] > words[:-1, 1]).tolist()]
        starts = sentence_starts(words_at(text, words, normalized=False), self.abbreviations, spaced)
        wide = np.flatnonzero(words[1:, 0] > words[:-1, 1] + 1) + 1
        paragraphs = (at for at in wide.tolist() if text.count("\n", words[at - 1, 1], words[at, 0]) > 1)
        return [words[a:b] for a, b in itertools.pairwise(sorted({*starts, *paragraphs, len(words)}))]

    def as_keys(self) -> dict[str, Any]:
        splitter = self.splitter
        rules = {"joins": sorted(splitter.joins), "lists": sorted(splitter.lists), "cuts": sorted(splitter.cuts)}
        parts = {"sentences": self.abbreviations is not None, "window": self.window}
        return {TAGGER_KEY: {"format_version": FORMAT_VERSION, **rules, **parts}}

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], name: str) -> "TaggerPreprocessing | None":
        """None for a model that was fine-tuned elsewhere."""
        match keys.get(TAGGER_KEY):
            case None:
                return None
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise MlxMlmError(
                    f'"{TAGGER_KEY}" has format version {version} in the config.json of {name}, '
                    f"and this mlx-mlm reads up to {FORMAT_VERSION}. Upgrade mlx-mlm."
                )
            case {
                "joins": list(joins),
                "lists": list(lists),
                "cuts": list(cuts),
                "sentences": bool(sentences),
                "window": int(window),
            } if window > 0 and _are_texts(*joins, *lists, *cuts) and {*lists} <= {*WORD_LISTS} and {*cuts} <= {*CUTS}:
                return cls(Splitter(joins, lists, cuts), ABBREVIATIONS if sentences else None, window)
            case {
                "joins": list(joins),
                "exceptions": list(words),
                "abbreviations": list() | None as short,
                "window": int(window),
            } if window > 0 and _are_texts(*joins, *words, *(short or ())):
                return cls(Splitter(joins, words=words), None if short is None else frozenset(short), window)
        raise MlxMlmError(f'"{TAGGER_KEY}" is damaged in the config.json of {name}. Get it again, or remove that key.')


def _are_texts(*values: Any) -> bool:
    return all(isinstance(value, str) for value in values)
