"""Pairs of entities: which a document has, and how one is marked in its text. It imports no MLX."""

import bisect
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import RELATIONS_KEY
from mlx_mlm.data.tagged.tags import Span
from mlx_mlm.tasks.label_names import LabelNames
from mlx_mlm.tasks.ner.preprocessing import TaggerPreprocessing
from mlx_mlm.tasks.ner.words import ABBREVIATIONS, Splitter

FORMAT_VERSION = 1
UNTYPED = "ENTITY"
MAX_ENTITIES = 200  # that are paired with each other

Markers = tuple[tuple[str, str], tuple[str, str]]  # what opens and closes the head, and the tail
MARKERS: Markers = (("<< ", " >>"), ("[[ ", " ]]"))  # as in SciBERT's ChemProt
_OTHER_MARKERS: tuple[Markers, ...] = (
    (("<e1>", "</e1>"), ("<e2>", "</e2>")),
    (("[E1]", "[/E1]"), ("[E2]", "[/E2]")),
    (("<<", ">>"), ("[[", "]]")),
)
_TYPE = re.compile(r"\* (\S.{0,200}?) \* (?=\S)")
HOW_TO_MARK = "Mark each once, as in: << aspirin >> inhibits [[ COX-1 ]]."


class Pair(NamedTuple):
    """Two entities, as spans of ``text``."""

    text: str
    head: Span
    tail: Span

    def marked(self, *, typed: bool) -> tuple[str, list[tuple[int, int]]]:
        """The text with its markers, and where each of them starts and ends."""
        inserted = []
        for role, (span, (opening, closing)) in enumerate(zip((self.head, self.tail), MARKERS, strict=True)):
            # Where markers meet, closing ones come first, and the longer entity is outside.
            inserted.append((span.start, 1, -span.end, role, f"{opening}* {span.type} * " if typed else opening))
            inserted.append((span.end, 0, -span.start, -role, closing))
        text, places, done = "", [], 0
        for at, *_, marker in sorted(inserted):
            text += self.text[done:at]
            places.append((len(text), len(text) + len(marker)))
            text += marker
            done = at
        return text + self.text[done:], places


def parse_marked(text: str) -> Pair | None:
    """The pair that a text marks, with the markers taken out. None unless it opens each entity exactly once."""
    for markers in (MARKERS, *_OTHER_MARKERS):
        found, types = [], []
        for opening, closing in markers:
            start = text.find(opening)
            end = text.find(closing, start + len(opening))
            if text.count(opening) != 1 or end < 0:
                break
            typed = _TYPE.match(text, start + len(opening), end)
            types.append(typed[1] if typed else UNTYPED)
            found += [(start, typed.end() if typed else start + len(opening)), (end, end + len(closing))]
        else:
            kept = itertools.pairwise([(0, 0), *sorted(found), (len(text), 0)])
            plain = "".join(text[before[1] : after[0]] for before, after in kept)
            edges = [at - sum(end - start for start, end in found if start < at) for at, _ in found]
            head, tail = Span(edges[0], edges[1], types[0]), Span(edges[2], edges[3], types[1])
            if all(plain[span.start : span.end].strip() for span in (head, tail)):
                return Pair(plain, head, tail)
    return None


class Document:
    """A text with entities. A pair's text is the sentences from one of its entities to the other."""

    def __init__(self, text: str, entities: Sequence[Span]) -> None:
        self.text, self.entities = text, entities
        sentences = _sentence_cutter().cut(text) if len(entities) > 1 else []
        self._starts = [0, *(int(words[0, 0]) for words in sentences[1:]), len(text)]
        self._contexts: dict[tuple[int, int], str] = {}  # so that the pairs of a sentence share one string

    def _sentence(self, character: int) -> int:
        return bisect.bisect_right(self._starts, character) - 1

    def nearby(self, sentences: int) -> Iterator[tuple[int, int]]:
        """The numbers of each two entities that begin within so many ``sentences``, the earlier one first."""
        order = sorted(range(len(self.entities)), key=lambda number: self.entities[number][:2])
        places = [self._sentence(self.entities[number].start) for number in order]
        for index, first in enumerate(order):
            others = order[index + 1 : bisect.bisect_left(places, places[index] + sentences)]
            if len(others) >= MAX_ENTITIES:
                raise MlxMlmError(
                    f"Over {MAX_ENTITIES} entities would be paired with each other, from character "
                    f"{self.entities[first].start:,} of a text. Divide the text, or lower --sentences."
                )
            yield from ((first, second) for second in others)

    def pair(self, head: int, tail: int) -> Pair:
        spans = self.entities[head], self.entities[tail]
        start = self._starts[self._sentence(min(span.start for span in spans))]
        end = self._starts[self._sentence(max(span.end for span in spans) - 1) + 1]
        if (start, end) not in self._contexts:
            self._contexts[start, end] = self.text[start:end].rstrip()
        moved = (Span(span.start - start, span.end - start, span.type) for span in spans)
        return Pair(self._contexts[start, end], *moved)


@functools.cache
def _sentence_cutter() -> TaggerPreprocessing:
    return TaggerPreprocessing(Splitter(), ABBREVIATIONS, 0)


@dataclass(frozen=True)
class Pairing:
    """What a model was trained on. config.json keeps it. The defaults suit a classifier of ChemProt's marked text."""

    none_label: str | None = None
    sentences: int = 1
    text_order: bool = True  # The head is whichever entity comes first.
    # The types of head and tail that had a relation. None: the model reads no types.
    type_pairs: tuple[tuple[str, str], ...] | None = None

    @functools.cached_property
    def types(self) -> LabelNames:
        return LabelNames(kind for pair in self.type_pairs or () for kind in pair)

    def as_trained(self, pair: Pair) -> Pair:
        """The pair with the model's spelling of its types."""
        if self.type_pairs and UNTYPED in (pair.head.type, pair.tail.type):
            head, tail = self.type_pairs[0]
            raise MlxMlmError(
                "This model reads the types of its entities, and some have none. Give them types; "
                f"in marked text, write << * {head} * one >> and [[ * {tail} * another ]]."
            )
        return Pair(pair.text, *(span._replace(type=self.types.own_spelling(span.type)) for span in pair[1:]))

    def may_be_related(self, head: Span, tail: Span) -> bool:
        """Whether two entities of a document are shown to the model at all."""
        types = self.types.own_spelling(head.type), self.types.own_spelling(tail.type)
        return self.type_pairs is None or UNTYPED in types or types in self.type_pairs

    def as_keys(self) -> dict[str, Any]:
        return {RELATIONS_KEY: {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}}

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], name: str) -> "Pairing":
        match keys.get(RELATIONS_KEY):
            case None:
                return cls()
            case {"format_version": int(version)} if version > FORMAT_VERSION:
                raise MlxMlmError(
                    f'"{RELATIONS_KEY}" has format version {version} in the config.json of {name}, '
                    f"and this mlx-mlm reads up to {FORMAT_VERSION}. Upgrade mlx-mlm."
                )
            case {
                "none_label": str() | None as none_label,
                "sentences": int(sentences),
                "text_order": bool(text_order),
                "type_pairs": [*_] | None as pairs,
            } if sentences > 0 and all(map(_is_two_texts, pairs or ())):
                return cls(none_label, sentences, text_order, tuple(map(tuple, pairs)) if pairs else None)
        raise MlxMlmError(f'"{RELATIONS_KEY}" is damaged in the config.json of {name}. Get the model again.')


def _is_two_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and [type(each) for each in value] == [str, str]
