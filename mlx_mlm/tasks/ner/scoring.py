"""Compares the entities that ``predict`` returns with all those of the data."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.labelled.reading import Item
from mlx_mlm.data.tagged.tags import Span
from mlx_mlm.objectives.breakdown import Breakdown, ClassScores, Mistake
from mlx_mlm.tasks.ner.prediction import Entity
from mlx_mlm.tasks.ner.words import Bounds


class Compared(NamedTuple):
    """A held-out text. ``probs`` are those of the tags that its words, at ``bounds``, were given."""

    item: Item
    expected: list[Span]
    found: list[Entity]
    bounds: Bounds
    probs: np.ndarray

    def pairs(self) -> Iterator[tuple[Span | None, Entity | None]]:
        """Every expected and every found entity once. Two that have the same ends are a pair."""
        found = {(entity.start, entity.end): entity for entity in self.found}

        def has_other_type(span: Span) -> bool:
            return span[:2] not in found or found[span[:2]].label != span.type

        for span in sorted(self.expected, key=has_other_type):
            yield span, None if span.parts else found.pop(span[:2], None)
        yield from ((None, entity) for entity in found.values())

    def mistake(self, span: Span | None, entity: Entity | None) -> Mistake:
        """A missed entity's score is the mean probability of the tags that its words were given instead."""
        if entity:
            start, end, score = entity.start, entity.end, entity.score
        else:
            assert span
            start, end = span[:2]
            probs = self.probs[self.bounds[:, 1].searchsorted(start, "right") : self.bounds[:, 0].searchsorted(end)]
            score = float(probs.mean()) if len(probs) else 0.0
        return Mistake(
            text=self.item.texts[0],
            start=start,
            end=end,
            expected=span.type if span else None,
            predicted=entity.label if entity else None,
            score=score,
            file=self.item.file.name,
            line=span.line if span else self.item.line,
        )


def _is_right(span: Span | None, entity: Entity | None) -> bool:
    return span is not None and entity is not None and span.type == entity.label


def entity_metrics(texts: Sequence[Compared]) -> dict[str, float]:
    """An entity is right if its type and both its ends are."""
    right = sum(_is_right(*pair) for text in texts for pair in text.pairs())
    scores = ClassScores.of(right, sum(len(text.found) for text in texts), sum(len(text.expected) for text in texts))
    return {"f1": scores.f1, "precision": scores.precision, "recall": scores.recall}


def entity_breakdown(texts: Sequence[Compared], types: Sequence[str], mistakes: int) -> Breakdown:
    """``types`` are the model's. Those that only the data has come after them."""
    pairs = [(text, span, entity) for text in texts for span, entity in text.pairs()]
    return Breakdown.of(
        list(dict.fromkeys([*types, *(span.type for _, span, _ in pairs if span)])),
        ((span.type if span else None, entity.label if entity else None) for _, span, entity in pairs),
        (text.mistake(span, entity) for text, span, entity in pairs if not _is_right(span, entity)),
        mistakes,
    )
