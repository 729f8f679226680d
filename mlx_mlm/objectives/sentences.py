"""Masked language modelling with BERT's next-sentence prediction, or ALBERT's sentence-order prediction."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.data.rows import PADDING
from mlx_mlm.data.segment_pairs import Undrawn
from mlx_mlm.models.classifier import Classifier
from mlx_mlm.models.config import ClassifierConfig
from mlx_mlm.models.layers import MaskedLM, initialize
from mlx_mlm.objectives.base import Batch, Draw, Pass
from mlx_mlm.objectives.mlm import EVALUATION_SEED
from mlx_mlm.objectives.second_loss import WithSecondLoss, in_slots, selecting
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.masked_loss import Targets
from mlx_mlm.pretrained.tokenizer import Tokenizer


class SentenceTask(WithSecondLoss):
    """A pair's first token is classified by the model's own ``classifier``, or by a new one that is not exported."""

    def __init__(self, model: MaskedLM, tokenizer: Tokenizer, task: str, *, seed: int = 0, **masking: Any) -> None:
        config, new = model.config, None
        if "classifier" not in model:
            new = Classifier(ClassifierConfig(activation="tanh"), config.hidden_size, 2, config.initializer_range)
            initialize(new, seed + 2)
        super().__init__(model, tokenizer, second=task, extras=new, **masking)
        self.classifier = model.classifier if new is None else new

    def batch(self, rows: Undrawn, draw: Draw | None) -> Batch:  # type: ignore[override]
        pairs = rows.drawn(EVALUATION_SEED, 0) if draw is None else rows.drawn(draw.seed, draw.epochs)
        masked = self.mask(pairs.rows, draw)
        inputs, targets = self.in_slots(pairs.rows, masked, draw)
        types, labels = (np.resize(array, masked.ids.shape) for array in (pairs.types, pairs.labels))
        labelled, in_row = labels >= 0, max(1, rows.source.most_in_row)

        assert inputs.selection
        capacity, width, in_all = targets.ids.size, inputs.selection.grid.shape[1], len(labels) * in_row
        inputs, slots = selecting(inputs, masked.targets | labelled, capacity + in_all, width + in_row)
        arrays = (
            inputs._replace(types=mx.array(types.reshape(-1))),
            in_slots(slots[masked.targets.ravel()], capacity),
            targets,
            in_slots(slots[labelled.ravel()], in_all),
            Targets(in_slots(labels[labelled], in_all), in_slots(labelled[labelled], in_all)),
        )
        counts = {"mlm": int(masked.targets.sum()), self.second: int(labelled.sum())}
        return Batch(arrays, counts, int((pairs.rows.documents != PADDING).sum()))

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        (inputs, target_slots, targets, pair_slots, labels), model = arrays, self.encoder
        states, noise = model(inputs), inputs.selected_noise
        features = model.head(gather(states, target_slots)).astype(model.dtype)
        tokens = self.token_loss(model, features, targets, training=training)
        scores = self.classifier(gather(states, pair_slots), None if noise is None else noise[pair_slots])
        wrong_by = (scores[:, 0] - scores[:, 1]) * (2 * labels.ids - 1)
        return {
            "mlm": tokens.loss,
            "correct": tokens.correct,
            self.second: (mx.logaddexp(wrong_by, 0) * labels.weights).sum(),
            "second correct": ((wrong_by < 0) * labels.weights).sum(),
        }

    def passes(self, arrays: Any) -> list[Pass]:
        return [Pass.of(self.encoder, arrays[0], arrays[1].size)]
