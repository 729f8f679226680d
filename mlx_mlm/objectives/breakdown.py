"""An evaluation class by class: scores, a confusion matrix and the most confident mistakes."""

import heapq
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

MAX_JSON_MATRIX = 500  # labels; a matrix grows with the square of their number

# The expected and the predicted label. None stands for no label: the other one was missed, or predicted in excess.
Pair = tuple[str | None, str | None]


@dataclass(frozen=True)
class ClassScores:
    """``support`` is how often the class was expected. As in scikit-learn and seqeval, 0 out of 0 is 0."""

    precision: float
    recall: float
    f1: float
    support: int
    true_positives: int
    false_positives: int
    false_negatives: int

    @classmethod
    def of(cls, right: int, predicted: int, expected: int) -> "ClassScores":
        return cls(
            precision=right / max(1, predicted),
            recall=right / max(1, expected),
            f1=2 * right / max(1, predicted + expected),
            support=expected,
            true_positives=right,
            false_positives=predicted - right,
            false_negatives=expected - right,
        )


@dataclass(frozen=True, kw_only=True)
class Mistake:
    """``score`` is the probability that the model gave to its wrong decision.

    ``expected`` and ``predicted`` are lists if an example can have several labels. A tagger's mistake is about the
    part of ``text`` from ``start`` up to ``end``, and None means that there is no such entity.
    """

    text: str
    text_pair: str | None = None
    start: int | None = None
    end: int | None = None
    expected: str | list[str] | None
    predicted: str | list[str] | None
    score: float
    file: str
    line: int

    def as_dict(self) -> dict[str, Any]:
        always = ("expected", "predicted")
        return {name: value for name, value in asdict(self).items() if value is not None or name in always}

    def excerpt(self, length: int) -> tuple[str, str, str]:
        """About ``length`` characters to show: the text before the entity, the entity, and the text after it."""
        if self.start is None or self.end is None:
            texts = [self.text] if self.text_pair is None else [self.text, self.text_pair]
            return " | ".join(_start_of(text, length // len(texts)) for text in texts), "", ""
        side = length // 3
        before = self.text[max(0, self.start - side) : self.start]
        if self.start > side:
            before = "..." + before
        return before, _start_of(self.text[self.start : self.end], side), _start_of(self.text[self.end :], side)


def _start_of(text: str, length: int) -> str:
    return text[:length] + "..." if len(text) > length else text


def label_text(label: str | list[str] | None) -> str:
    """A label, a list of labels or no label, for people to read."""
    if isinstance(label, str):
        return label
    return ", ".join(label) if label else "(none)"


class Matrix(NamedTuple):
    """``counts[i][j]`` is how often ``labels[i]`` was expected and ``labels[j]`` predicted."""

    labels: list[str | None]
    counts: list[list[int]]
    complete: bool  # whether it has every class


@dataclass(frozen=True)
class Breakdown:
    """``per_class`` has the classes that were expected or predicted, in the model's order.

    ``confusion`` counts each pair of an expected and a predicted label that occurred, the most frequent first.
    """

    per_class: dict[str, ClassScores]
    confusion: dict[Pair, int]
    mistakes: list[Mistake]

    @classmethod
    def of(cls, labels: Sequence[str], pairs: Iterable[Pair], mistakes: Iterable[Mistake], most: int) -> "Breakdown":
        """Count the ``pairs``, and keep the ``most`` confident of the ``mistakes``."""
        confusion = Counter(pairs)
        expected: Counter[str | None] = Counter()
        predicted: Counter[str | None] = Counter()
        for (theirs, ours), count in confusion.items():
            expected[theirs] += count
            predicted[ours] += count
        per_class = {
            label: ClassScores.of(confusion[label, label], predicted[label], expected[label])
            for label in labels
            if label in expected or label in predicted
        }
        worst = heapq.nlargest(most, mistakes, key=lambda mistake: mistake.score)
        return cls(per_class, dict(confusion.most_common()), worst)

    def most_wrong(self, most: int) -> dict[str, ClassScores]:
        """``per_class``; or if it has more than ``most`` classes, those with the most errors."""
        if len(self.per_class) <= most:
            return self.per_class
        items = self.per_class.items()
        return dict(heapq.nlargest(most, items, key=lambda item: item[1].false_positives + item[1].false_negatives))

    def matrix(self, most: int | None = None) -> Matrix:
        """The confusion matrix. If there are more than ``most`` classes, it has those of the commonest confusions."""
        labels: list[str | None] = list(self.per_class)
        if most is not None and len(labels) > most:
            errors_first = sorted(self.confusion, key=lambda pair: pair[0] == pair[1])
            ranked = dict.fromkeys(label for pair in errors_first for label in pair if label is not None)
            chosen = set(list(ranked)[:most])
            labels = [label for label in labels if label in chosen]
        complete = len(labels) == len(self.per_class)
        if any(None in pair for pair in self.confusion):
            labels.append(None)
        counts = [[self.confusion.get((expected, predicted), 0) for predicted in labels] for expected in labels]
        return Matrix(labels, counts, complete)

    def as_dict(self) -> dict[str, Any]:
        return {
            "per_class": {label: asdict(scores) for label, scores in self.per_class.items()},
            "confusion_matrix": self.matrix(MAX_JSON_MATRIX)._asdict(),
            "confusions": [
                {"expected": expected, "predicted": predicted, "count": count}
                for (expected, predicted), count in self.confusion.items()
                if expected != predicted
            ],
            "mistakes": [mistake.as_dict() for mistake in self.mistakes],
        }


def label_pairs(expected: Collection[str], predicted: Collection[str]) -> Iterator[Pair]:
    """Match the labels of one example. One missed label and one excess label count as a confusion of the two."""
    right = set(expected) & set(predicted)
    yield from ((label, label) for label in expected if label in right)
    missed = [label for label in expected if label not in right]
    excess = [label for label in predicted if label not in right]
    if len(missed) == len(excess) == 1:
        yield missed[0], excess[0]
        return
    yield from ((label, None) for label in missed)
    yield from ((None, label) for label in excess)
