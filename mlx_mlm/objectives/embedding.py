"""Vectors that are close when their texts belong together."""

from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Taken
from mlx_mlm.data.labelled.similarities import Target
from mlx_mlm.models.layers import Linear, MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.joint import Joint
from mlx_mlm.objectives.measures import correlations
from mlx_mlm.objectives.pooled import noise_of
from mlx_mlm.objectives.retrieval import retrieval
from mlx_mlm.objectives.vectors import Vectors, slots_for, unit
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.linear import linear
from mlx_mlm.pretrained.settings import Recipe

ABSENT = -1


class Arrays(NamedTuple):
    """An example's texts are its anchor, its positive and its hard negatives; or the two of a scored pair."""

    vectors: Vectors
    slots: mx.array  # (examples, texts): where each text's vector is
    texts: mx.array  # (examples, texts): a number for each distinct text, or ABSENT
    scores: mx.array  # (examples,)


class Embedding(Objective):
    """What is held out decides the metrics, whatever the training loss. An example has at most ``most`` texts."""

    chiefs = ("spearman", "mrr")

    def __init__(
        self, model: MaskedLM, recipe: Recipe, most: int, temperature: float, projection: Linear | None = None
    ) -> None:
        super().__init__(model, projection)
        self.recipe, self.most, self.temperature = recipe, most, temperature
        self.weights = {"examples": 1.0}

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        targets: list[Target] = [example.target for example in rows.examples]
        skipped = np.array([count for target in targets for count in target.skipped], int)
        counts = {"examples": len(targets)}
        if draw is None:
            # Without dropout, a text would find its twin for nothing.
            fixed = Draw(0, np.zeros((rows.size, 1), int)) if targets[0].twins else None
            vectors = Vectors.of(
                self.encoder, rows.row, self.recipe, skipped, slots_for(rows.row), noise_of(rows, fixed)
            )
            return Batch((vectors, targets), counts, rows.row.tokens)
        texts, scores = np.full((rows.size, self.most), ABSENT, np.int32), np.zeros(rows.size, np.float32)
        for index, target in enumerate(targets):
            texts[index, : len(target.texts)], scores[index] = target.texts, target.score or 0
        slots = np.maximum(0, np.cumsum(texts != ABSENT) - 1).astype(np.int32).reshape(texts.shape)
        vectors = Vectors.of(self.encoder, rows.row, self.recipe, skipped, texts.size, noise_of(rows, draw))
        return Batch(Arrays(vectors, *map(mx.array, (slots, texts, scores))), counts, rows.row.tokens)

    def directions(self, arrays: Arrays) -> mx.array:
        """Vectors of length 1, (examples, texts, width)."""
        vectors = arrays.vectors(self.encoder, self.recipe)
        if self.extras is not None:
            vectors = mx.tanh(self.extras(vectors).astype(mx.float32))
        return gather(unit(vectors), arrays.slots.flatten()).reshape(*arrays.slots.shape, -1)

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        return {"loss": sums["examples"] / counts["examples"]}

    def passes(self, arrays: Arrays) -> list[Pass]:
        return [Pass.of(self.encoder, arrays.vectors.inputs)]

    def _unit_vectors(self, vectors: Vectors) -> mx.array:
        return unit(vectors(self.encoder, self.recipe))

    def tally(self, batches: Iterable[Batch]) -> list[tuple[Target, Any]]:
        """Each example's target; with a scored pair's cosine, or else its vectors in base64."""
        found = []
        for batch in batches:
            vectors, targets = batch.arrays
            ends = np.cumsum([len(target.texts) for target in targets])
            own = np.split(np.array(self.forward(self._unit_vectors, vectors))[: ends[-1]], ends[:-1])
            found += [
                (target, b64encode(each.data).decode() if target.score is None else float(each[0] @ each[1]))
                for target, each in zip(targets, own, strict=True)
            ]
        return found

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        targets = [Target(*target) for tally in tallies for target, _ in tally]
        results = [result for tally in tallies for _, result in tally]
        if targets[0].score is not None:
            cosines, scores = np.array(results), np.array([target.score for target in targets])
            return {"loss": float(np.mean((cosines - scores) ** 2)), **correlations(cosines, scores)}
        vectors = np.frombuffer(b"".join(map(b64decode, results)), np.float32)
        width = self.recipe.width(self.encoder.config.hidden_size)
        return retrieval([target.texts for target in targets], vectors.reshape(-1, width), self.temperature)


class Cosine(Embedding):
    """The squared difference between a pair's cosine and its score."""

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        vectors = self.directions(arrays)
        errors = (vectors[:, 0] * vectors[:, 1]).sum(axis=-1) - arrays.scores
        return {"examples": (mx.square(errors) * (arrays.texts[:, 0] != ABSENT)).sum()}


class Contrastive(Embedding, Joint):
    """Each anchor picks its positive from the positives and hard negatives of the whole step."""

    label_smoothing = 0.0

    def features(self, arrays: Arrays) -> tuple[mx.array, mx.array]:
        return self.directions(arrays), arrays.texts

    def joint_sums(self, values: mx.array, labels: mx.array) -> dict[str, mx.array]:
        return {"examples": contrastive_loss(values, labels, self.temperature, self.label_smoothing)}


def contrastive_loss(vectors: mx.array, texts: mx.array, temperature: float, smoothing: float = 0.0) -> mx.array:
    """The summed cross-entropy for unit ``vectors`` (examples, texts, width), numbered by ``texts``.

    Neither a copy of an anchor, nor a text that the step pairs with that anchor, counts as its negative.
    """
    count, most, width = vectors.shape
    anchors, candidates = texts[:, :1], texts[:, 1:].flatten()
    own = mx.arange(count)[:, None] * (most - 1) == mx.arange(candidates.size)
    paired = linear((anchors == anchors.T).astype(mx.float32), (candidates[:, None] == texts[:, 1]).astype(mx.float32))
    allowed = own | ((paired == 0) & (candidates != anchors) & (candidates != ABSENT))
    logits = linear(vectors[:, 0] / temperature, vectors[:, 1:].reshape(-1, width))
    wanted = (1 - smoothing) * own + smoothing * allowed / allowed.sum(axis=1, keepdims=True)
    losses = mx.logsumexp(mx.where(allowed, logits, -mx.inf), axis=1) - (logits * wanted).sum(axis=1)
    return (losses * (anchors[:, 0] != ABSENT)).sum()
