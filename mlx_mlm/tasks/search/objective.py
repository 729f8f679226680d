"""The loss of ``finetune search``, and its held-out metrics."""

from base64 import b64decode
from collections.abc import Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Taken
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Pass
from mlx_mlm.objectives.metrics import retrieval
from mlx_mlm.objectives.pooling import Vectors, noise_of, unit
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.retrieval.metrics import Collection, JudgedQuery, mean_metrics
from mlx_mlm.retrieval.ranking import dense_rankings, unit_length
from mlx_mlm.tasks.embed.task import Embedding

TEMPERATURE = 0.05  # of the held-out loss


class Arrays(NamedTuple):
    vectors: Vectors
    targets: mx.array  # (queries, width), with zeros for padding


class QueryTargets(Embedding):
    """One less the cosine between a query's vector and its row of ``targets``.

    A held-out example is a query and its passage, which it must find among all held-out passages.
    """

    selection_metrics = ("ndcg_at_10",)

    def __init__(self, model: MaskedLM, recipe: Recipe, targets: np.ndarray, *, by_cosine: bool) -> None:
        super().__init__(model, recipe, 2, TEMPERATURE)
        self.targets, self.by_cosine = targets, by_cosine

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        if draw is None:
            return super().batch(rows, None)
        count = len(rows.examples)
        targets = np.zeros((rows.size, self.targets.shape[1]), np.float32)
        targets[:count] = self.targets[[example.target.texts[0] for example in rows.examples]]
        skipped = np.array([example.target.skipped[0] for example in rows.examples], int)
        vectors = Vectors.of(self.encoder, rows.row, self.recipe, skipped, rows.size, noise_of(rows, draw))
        return Batch(Arrays(vectors, mx.array(targets)), {"examples": count}, rows.row.tokens)

    def sums(self, arrays: Arrays, *, training: bool) -> dict[str, mx.array]:
        cosines = (unit(arrays.vectors(self.encoder, self.recipe)) * arrays.targets).sum(axis=1)
        return {"examples": ((1 - cosines) * arrays.targets.any(axis=1)).sum()}

    def passes(self, arrays: Any) -> list[Pass]:
        return [Pass.of(self.encoder, arrays.vectors.inputs)]

    def held_out_vectors(self, vectors: Vectors) -> mx.array:
        return super().held_out_vectors(vectors) if self.by_cosine else vectors(self.encoder, self.recipe)

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float]:
        # The machines' shares are put in order again, because ties are broken by number.
        found = sorted((target[0], encoded) for tally in tallies for target, encoded in tally)
        vectors = np.frombuffer(b"".join(b64decode(encoded) for _, encoded in found), np.float32)
        vectors = vectors.reshape(2 * len(found), -1)
        loss = retrieval([numbers for numbers, _ in found], unit_length(vectors), self.temperature)["loss"]
        if not np.isfinite(loss):
            return {"loss": loss}
        ids = [str(number) for number in range(len(found))]
        collection = Collection(ids, [], [JudgedQuery(name, "", {name: 1}) for name in ids])
        return {"loss": loss, **mean_metrics(dense_rankings(vectors[::2], vectors[1::2], 100), collection)}
