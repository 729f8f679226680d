"""From a text's entities to the words that a tagger is trained on, and their tags."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.tagged.tags import OUTSIDE, Span, parts_of, usual_spellings
from mlx_mlm.tasks.label_names import LabelNames
from mlx_mlm.tasks.ner.words import EVERY_TOKEN, Bounds, Splitter, as_bounds, inner_junction, joined_bounds, words_at

_PLAIN_SPLITTER = Splitter()
_MIN_INSIDE_WORDS = 0.01  # the share of entities for which every token is tagged


class Annotation(NamedTuple):
    """All the entities of a text, in characters. If its file gives ``words``, the text is those, joined by spaces."""

    entities: list[Span]
    words: tuple[str, ...] | None = None


def learnable(entities: Sequence[Span]) -> list[Span]:
    """The entities that tags can express, in order. Of those that overlap, the longest is kept."""
    whole = [span for span in entities if not span.parts]
    if len(whole) == len(entities) and all(one.end <= other.start for one, other in itertools.pairwise(whole)):
        return whole
    parts = [Span(start, end, span.type, span.line) for span in entities for start, end in span.parts]
    kept: list[Span] = []
    for span in [*sorted(whole, key=lambda span: span.start - span.end), *parts]:
        at = bisect.bisect_left(kept, span)
        if all(other.end <= span.start or span.end <= other.start for other in kept[max(0, at - 1) : at + 1]):
            kept.insert(at, span)
    return kept


def _edges(item: Item) -> list[int]:
    return sorted({edge for span in learnable(item.value.entities) for edge in span[:2]})


def inner_cuts(items: Iterable[Item]) -> set[str]:
    """Where words must be divided, so that the entities which begin or end inside them can be found."""
    counts: Counter[str | None] = Counter()
    total = 0
    for item in items:
        total += len(item.value.entities)
        if item.value.words is None:
            counts.update(inner_junction(item.texts[0], edge) for edge in _edges(item))
    if counts[EVERY_TOKEN] < _MIN_INSIDE_WORDS * total:
        del counts[EVERY_TOKEN]
    return {junction for junction in counts if junction}


def training_bounds(item: Item, splitter: Splitter = _PLAIN_SPLITTER) -> Bounds:
    """The file's words; or those of ``splitter``, divided also where an entity begins or ends."""
    if item.value.words is not None:
        return as_bounds(joined_bounds(item.value.words))
    edges = [] if EVERY_TOKEN in splitter.cuts else _edges(item)
    words: list[tuple[int, int]] = []
    for start, end in splitter(item.texts[0]):
        inside = edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, end)]
        words += itertools.pairwise([start, *inside, end])
    return as_bounds(words)


def training_words(item: Item) -> tuple[str, ...]:
    """The split into training and validation hashes these, so a change here changes what a resumed run reads."""
    return item.value.words or tuple(words_at(item.texts[0], training_bounds(item)))


class Scheme:
    """A model's labels as tags. It may lack some, as a model of IOB1 may have no B-PER, or use BIOES."""

    def __init__(self, labels: Sequence[str], places: str = "BIES") -> None:
        usual = usual_spellings(labels)
        self.tags = [usual.get(label, label) for label in labels]
        self._numbers = {parts_of(tag): number for number, tag in enumerate(self.tags)}
        self._places = places
        self.types = [kind for kind in dict.fromkeys(kind for _, kind in self._numbers) if kind]
        self._names = LabelNames(self.types)

    def own_spelling(self, span: Span) -> Span:
        return span._replace(type=self._names.own_spelling(span.type))

    def numbers(self, bounds: Bounds, entities: Sequence[Span]) -> list[int]:
        """The label of each word. A word that an entity covers only in part belongs to that entity."""
        labels = [self._numbers.get((OUTSIDE, ""), 0)] * len(bounds)
        spans = [span for span in map(self.own_spelling, learnable(entities)) if span.type in self._names.labels]
        firsts = np.searchsorted(bounds[:, 1], [span.start for span in spans], "right").tolist()
        lasts = np.searchsorted(bounds[:, 0], [span.end for span in spans]).tolist()
        taken = 0
        for span, first, last in zip(spans, firsts, lasts, strict=True):
            count = last - max(first, taken)
            if count > 0:
                choices = ["SBIE"] if count == 1 else ["BISE", *["IEBS"] * (count - 2), "EIBS"]
                labels[last - count : last] = [self._number(places, span.type) for places in choices]
                taken = last
        return labels

    def continuations(self) -> list[int]:
        """For each label, that of a further word of the same entity."""
        parts = map(parts_of, self.tags)
        return [self._number("IEBS", kind) if kind else number for number, (_, kind) in enumerate(parts)]

    def _number(self, places: str, kind: str) -> int:
        """The label of the first of these ``places`` that the model has."""
        usable = [place for place in places if place in self._places and (place, kind) in self._numbers]
        return self._numbers.get((usable[0], kind), 0) if usable else 0
