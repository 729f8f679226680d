"""A tag for each word, learned at its first piece."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Taken
from mlx_mlm.data.labelled.tags import OUTSIDE, spans_of
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.objectives.pooled import noise_of, row_inputs
from mlx_mlm.ops.layout import Selection


class Target(NamedTuple):
    """The words that one window answers for. ``start`` is the first one's number in its ``sentence``."""

    sentence: int
    start: int
    places: list[int]
    tags: list[int]


class Arrays(NamedTuple):
    inputs: Inputs
    tags: mx.array  # for each token that is computed; -1 if it begins no word


def tag_scores(inputs: Inputs, model: MaskedLM) -> mx.array:
    """(tokens or selected tokens, tags)."""
    return model.classifier(model(inputs), inputs.selected_noise)


def entity_measures(predicted: Sequence[str], expected: Sequence[str]) -> dict[str, float]:
    """An entity is right if its type and both its ends are. As in seqeval, a share of nothing is 0."""
    ours, theirs = set(spans_of(predicted)), set(spans_of(expected))
    right = len(ours & theirs)
    return {
        "f1": 2 * right / max(1, len(ours) + len(theirs)),
        "precision": right / max(1, len(ours)),
        "recall": right / max(1, len(theirs)),
    }


class Tagging(Objective):
    """Cross-entropy, as a mean over words. Evaluation puts each sentence together again from its windows.

    The last layer computes only the first pieces of words, which are about ``share`` of all tokens.
    """

    chiefs = ("f1",)

    def __init__(self, model: MaskedLM, labels: Sequence[str], share: float, label_smoothing: float = 0.0) -> None:
        super().__init__(model)
        self.labels, self.share, self.label_smoothing = labels, share, label_smoothing
        self.weights = {"words": 1.0}

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        targets = [example.target for example in rows.examples]
        tags = np.full(rows.row.ids.size, -1, np.int32)
        for start, target in zip(rows.row.starts, targets, strict=True):
            tags[start:][target.places] = target.tags
        inputs, firsts = row_inputs(self.encoder, rows.row, noise_of(rows, draw)), tags >= 0
        # The slots depend on the row's length alone. The rare row with more words is computed whole.
        words, slots = int(firsts.sum()), 8 * math.ceil((self.share * len(tags) + math.sqrt(len(tags))) / 8)
        if words <= slots < len(tags):
            inputs = inputs._replace(selection=Selection.of(firsts[None], slots, slots))
            tags = np.pad(tags[firsts], (0, slots - words), constant_values=-1)
        arrays = Arrays(inputs, mx.array(tags))
        return Batch(arrays if draw else (arrays, targets), {"words": words}, rows.row.tokens)

    def _loss(self, scores: mx.array, tags: mx.array, smoothing: float) -> mx.array:
        count = len(self.labels)
        wanted = (1 - smoothing) * (tags[:, None] == mx.arange(count)) + smoothing / count
        return ((mx.logsumexp(scores, axis=-1) - (scores * wanted).sum(axis=-1)) * (tags >= 0)).sum()

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        scores = tag_scores(arrays.inputs, self.encoder)
        return {"words": self._loss(scores, arrays.tags, self.label_smoothing * training)}

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        return {"loss": sums["words"] / counts["words"]}

    def _scores_and_loss(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        scores = tag_scores(arrays.inputs, self.encoder)
        return scores, self._loss(scores, arrays.tags, 0.0)

    def tally(self, batches: Iterable[Batch]) -> tuple[float, list[Any]]:
        """The summed loss; and for each window its sentence and start, and the tags predicted and expected."""
        total, found = 0.0, []
        for batch in batches:
            arrays, targets = batch.arrays
            scores, loss = self.forward(self._scores_and_loss, arrays)
            total += float(loss)
            best = iter(np.array(scores)[np.array(arrays.tags) >= 0].argmax(axis=-1).tolist())
            found += [(each.sentence, each.start, [next(best) for _ in each.tags], each.tags) for each in targets]
        return total, found

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        predicted: list[str] = []
        expected: list[str] = []
        words = 0
        for _, start, ours, theirs in sorted(tuple(window) for _, found in tallies for window in found):
            between = [] if start else [OUTSIDE]  # No entity goes on into the next sentence.
            predicted += [*between, *(self.labels[tag] for tag in ours)]
            expected += [*between, *(self.labels[tag] for tag in theirs)]
            words += len(theirs)
        return {"loss": sum(total for total, _ in tallies) / words, **entity_measures(predicted, expected)}
