"""A class, several classes or a number for each text or pair."""

import abc
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Taken
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.measures import correlations, f1
from mlx_mlm.objectives.pooled import Pooled, noise_of


class Arrays(NamedTuple):
    pooled: Pooled
    targets: mx.array  # (slots, outputs)
    weights: mx.array  # (slots,): 0 for a spare one


class Scoring(Objective):
    """The classifier's scores of each example, against a row of targets. Evaluation sees all predictions at once."""

    def __init__(self, model: MaskedLM, label_smoothing: float = 0.0) -> None:
        super().__init__(model)
        self.outputs, self.label_smoothing = len(model.classifier.out.bias), label_smoothing
        self.weights = {"examples": 1.0}

    @abc.abstractmethod
    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        """One for each slot."""

    @abc.abstractmethod
    def measure(self, predicted: list[Any], expected: list[Any]) -> dict[str, float]:
        """From :meth:`prediction` and the target of every example."""

    def target_row(self, target: Any, row: np.ndarray) -> None:
        """Write an example's target into a row of zeros. By default it is a class, or a list of them."""
        row[target] = 1

    def prediction(self, scores: np.ndarray) -> Any:
        return float(scores[0])

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        model, count = self.encoder, len(rows.examples)
        pooled = Pooled.of(model, rows.row, model.classifier.config.pooling, rows.size, noise_of(rows, draw))
        targets = np.zeros((rows.size, self.outputs), np.float32)
        for example, row in zip(rows.examples, targets, strict=False):
            self.target_row(example.target, row)
        arrays = Arrays(pooled, mx.array(targets), mx.array((np.arange(rows.size) < count).astype(np.float32)))
        expected = [example.target for example in rows.examples]
        return Batch(arrays if draw else (arrays, expected), {"examples": count}, rows.row.tokens)

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        losses = self.losses(arrays.pooled.scores(self.encoder), arrays.targets, self.label_smoothing * training)
        return {"examples": (losses * arrays.weights).sum()}

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        return {"loss": sums["examples"] / counts["examples"]}

    def passes(self, arrays: Arrays) -> list[Pass]:
        return [Pass.of(self.encoder, arrays.pooled.inputs)]

    def _scores_and_losses(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        scores = arrays.pooled.scores(self.encoder)
        return scores, self.losses(scores, arrays.targets, 0.0)

    def tally(self, batches: Iterable[Batch]) -> list[tuple[float, Any, Any]]:
        """Each example's loss, prediction and target."""
        found: list[tuple[float, Any, Any]] = []
        for batch in batches:
            arrays, expected = batch.arrays
            scores, losses = self.forward(self._scores_and_losses, arrays)
            found += zip(np.array(losses).tolist(), map(self.prediction, np.array(scores)), expected, strict=False)
        return found

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        losses, predicted, expected = map(list, zip(*(each for tally in tallies for each in tally), strict=True))
        return {"loss": float(np.mean(losses)), **self.measure(predicted, expected)}


class OneLabel(Scoring):
    """Cross-entropy. A target is a class."""

    chiefs = ("accuracy",)

    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        targets = (1 - smoothing) * targets + smoothing / self.outputs
        return mx.logsumexp(scores, axis=-1) - (scores * targets).sum(axis=-1)

    def prediction(self, scores: np.ndarray) -> int:
        return int(scores.argmax())

    def measure(self, predicted: list[int], expected: list[int]) -> dict[str, float]:
        return _class_measures([[each] for each in predicted], [[each] for each in expected], self.outputs)


class ManyLabels(Scoring):
    """Binary cross-entropy, as a mean over the classes. A target is a list of classes, and accuracy wants them all."""

    chiefs = ("micro_f1",)

    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        targets = (1 - smoothing) * targets + smoothing / 2
        return (mx.logaddexp(scores, 0) - scores * targets).mean(axis=-1)

    def prediction(self, scores: np.ndarray) -> Any:
        return np.flatnonzero(scores > 0).tolist()

    def measure(self, predicted: list[Any], expected: list[Any]) -> dict[str, float]:
        return _class_measures(predicted, expected, self.outputs)


class Regression(Scoring):
    """The squared error. A target is a number."""

    chiefs = ("spearman",)

    def target_row(self, target: float, row: np.ndarray) -> None:
        row[0] = target

    def losses(self, scores: mx.array, targets: mx.array, smoothing: float) -> mx.array:
        return mx.square(scores - targets)[:, 0]

    def measure(self, predicted: list[float], expected: list[float]) -> dict[str, float]:
        return correlations(np.array(predicted), np.array(expected))


def _class_measures(predicted: list[list[int]], expected: list[list[int]], classes: int) -> dict[str, float]:
    pairs = [(set(ours), set(theirs)) for ours, theirs in zip(predicted, expected, strict=True)]

    def counts(sets: Iterable[Iterable[int]]) -> np.ndarray:
        return np.bincount(np.array([each for some in sets for each in some], int), minlength=classes)

    scores = f1(counts(ours & theirs for ours, theirs in pairs), counts(predicted), counts(expected))
    return {"accuracy": sum(ours == theirs for ours, theirs in pairs) / len(pairs), **scores}
