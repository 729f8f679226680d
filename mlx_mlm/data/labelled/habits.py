"""How a tagger's training data looked, kept in its config.json so that new text is shown to it in the same way."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import TAGGER_KEY
from mlx_mlm.data.labelled.sentences import abbreviations_in, sentence_starts
from mlx_mlm.data.labelled.words import Splitter

Bounds = list[tuple[int, int]]  # of each word, in characters

_MOST_TEXTS = 50_000  # to learn from


class Habits(NamedTuple):
    splitter: Splitter
    abbreviations: frozenset[str] | None  # None: it was trained on texts of several sentences
    window: int  # in tokens

    @classmethod
    def learned(cls, texts: Sequence[Sequence[str]], window: int) -> "Habits":
        """From the words of each text."""
        texts = texts[:: len(texts) // _MOST_TEXTS + 1]
        found = abbreviations_in(texts)
        return cls(Splitter.learned(texts), None if found is None else frozenset(found), window)

    def cut(self, text: str) -> list[Bounds]:
        """The words of each part of ``text`` that is to be read by itself."""
        words = list(self.splitter(text))
        if self.abbreviations is None:
            return [words]
        gaps = ["", *(text[one[1] : other[0]] for one, other in itertools.pairwise(words))]
        starts = sentence_starts([text[a:b] for a, b in words], self.abbreviations, list(map(bool, gaps)))
        paragraphs = (at for at, gap in enumerate(gaps) if gap.count("\n") > 1)
        return [words[a:b] for a, b in itertools.pairwise(sorted({*starts, *paragraphs, len(words)}))]

    def as_keys(self) -> dict[str, Any]:
        own = {"joins": sorted(self.splitter.joins), "exceptions": sorted(self.splitter.exceptions)}
        abbreviations = None if self.abbreviations is None else sorted(self.abbreviations)
        return {TAGGER_KEY: own | {"abbreviations": abbreviations, "window": self.window}}

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], name: str) -> "Habits | None":
        """None for a model that was fine-tuned elsewhere."""
        match keys.get(TAGGER_KEY):
            case None:
                return None
            case {
                "joins": list(joins),
                "exceptions": list(exceptions),
                "abbreviations": list() | None as short,
                "window": int(window),
            } if window > 0 and all(isinstance(each, str) for each in (*joins, *exceptions, *(short or ()))):
                return cls(Splitter(joins, exceptions), None if short is None else frozenset(short), window)
        raise MlxMlmError(f'"{TAGGER_KEY}" is damaged in the config.json of {name}. Get it again, or remove that key.')
