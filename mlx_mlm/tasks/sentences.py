"""Masked language modelling with BERT's next-sentence prediction, or ALBERT's sentence-order prediction."""

import logging
from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.packing import PADDING
from mlx_mlm.data.segment_pairs import DeferredPairs, PairedRows
from mlx_mlm.models.classifier import Classifier
from mlx_mlm.models.config import ClassifierConfig, EncoderConfig
from mlx_mlm.models.layers import MaskedLM, initialize
from mlx_mlm.objectives.base import Batch, Draw, Pass
from mlx_mlm.objectives.mlm import EVALUATION_SEED, WithSecondLoss, in_slots, selecting
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.masked_loss import Targets
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import MASKED_LM, SENTENCES
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings

logger = logging.getLogger(__name__)


class SentencePrediction(WithSecondLoss):
    """A pair's first token is classified by the model's own ``classifier``, or by a new one that is not exported."""

    def __init__(self, model: MaskedLM, tokenizer: Tokenizer, task: str, *, seed: int = 0, **masking: Any) -> None:
        config, new = model.config, None
        if "classifier" not in model:
            new = Classifier(ClassifierConfig(activation="tanh"), config.hidden_size, 2, config.initializer_range)
            initialize(new, seed + 2)
        super().__init__(model, tokenizer, second=task, extras=new, **masking)
        self.classifier = model.classifier if new is None else new

    def batch(self, rows: DeferredPairs, draw: Draw | None) -> Batch:  # type: ignore[override]
        pairs = rows.drawn(EVALUATION_SEED, 0) if draw is None else rows.drawn(draw.seed, draw.epochs)
        masked = self.mask(pairs.rows, draw)
        inputs, targets = self.in_slots(pairs.rows, masked, draw)
        types, labels = (np.resize(array, masked.ids.shape) for array in (pairs.types, pairs.labels))
        labelled = labels >= 0
        per_row = max(1, rows.source.max_pairs_per_row)

        assert inputs.selection
        capacity = targets.ids.size
        width = inputs.selection.grid.shape[1]
        per_batch = len(labels) * per_row
        inputs, slots = selecting(inputs, masked.targets | labelled, capacity + per_batch, width + per_row)
        arrays = (
            inputs._replace(types=mx.array(types.reshape(-1))),
            in_slots(slots[masked.targets.ravel()], capacity),
            targets,
            in_slots(slots[labelled.ravel()], per_batch),
            Targets(in_slots(labels[labelled], per_batch), in_slots(labelled[labelled], per_batch)),
        )
        counts = {"mlm": int(masked.targets.sum()), self.second: int(labelled.sum())}
        return Batch(arrays, counts, int((pairs.rows.documents != PADDING).sum()))

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, target_slots, targets, pair_slots, labels = arrays
        model = self.encoder
        states = model(inputs)
        noise = inputs.selected_noise
        features = model.head(gather(states, target_slots)).astype(model.dtype)
        tokens = self.token_loss(model, features, targets, training=training)
        scores = self.classifier(gather(states, pair_slots), None if noise is None else noise[pair_slots])
        wrong_margin = (scores[:, 0] - scores[:, 1]) * (2 * labels.ids - 1)
        return {
            "mlm": tokens.loss,
            "correct": tokens.correct,
            self.second: (mx.logaddexp(wrong_margin, 0) * labels.weights).sum(),
            "second correct": ((wrong_margin < 0) * labels.weights).sum(),
        }

    def passes(self, arrays: Any) -> list[Pass]:
        return [Pass.of(self.encoder, arrays[0], arrays[1].size)]


NAMES = {"nsp": "next-sentence prediction", "sop": "sentence-order prediction"}
FEW_PAIRS = 0.25  # warn if a smaller share of the pieces are pairs


class SentencesTask(MaskedLMTask):
    def __init__(self, settings: TrainSettings, masker: object = None) -> None:
        super().__init__(settings, masker)
        self.task = str(settings.sentence_task)
        self.wording = self.wording._replace(
            name=f"masked language modelling and {NAMES[self.task]}",
            held_out=", with the same pairs and the same 15% masked. The loss is the sum of both tasks' losses",
        )

    def head_options(self, config: EncoderConfig) -> Mapping[str, Any]:
        return {"task": SENTENCES if SENTENCES in FAMILIES[config.model_type].heads else MASKED_LM}

    def rows(self, pretrained: Pretrained, texts: Documents, *, training: bool) -> PairedRows:
        length = self.settings.max_seq_length
        share = self.settings.packing == "documents" or not training
        assert length
        rows = PairedRows(texts, pretrained.tokenizer, length, self.task, share=share)
        cause = (
            f"a pair is two or more sentences of one document, within {length} tokens. If each line is a sentence, "
            "use --split-by paragraph or --split-by file; if sentences are long, raise --max-seq-length"
        )
        if self.task == "nsp" and (texts.hashes == texts.hashes[0]).all():
            cause = "it is one document, and a wrong next sentence comes from another. Add text, or use sop"
        if training and not rows.pairs:
            raise MlxMlmError(f"The training text gives no pairs for --sentence-task {self.task}: {cause}.")
        if training and rows.pairs < FEW_PAIRS * rows.pieces:
            logger.warning("Only %s of %s pieces of text are pairs: %s.", f"{rows.pairs:,}", f"{rows.pieces:,}", cause)
        elif not rows.pairs:
            logger.warning("The held-out text gives no pairs, so %s is not evaluated: %s.", self.task, cause)
        return rows

    def objective(self, pretrained: Pretrained, data: Corpus) -> SentencePrediction:
        masking = self.masking(pretrained.tokenizer, data)
        return SentencePrediction(pretrained.model, pretrained.tokenizer, self.task, seed=self.settings.seed, **masking)

    def describe(self) -> str:
        return f"{super().describe()}, with {NAMES[self.task]}"
