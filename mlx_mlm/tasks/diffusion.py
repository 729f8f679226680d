"""Masked diffusion: masked language modelling at every rate, weighted so that the loss bounds the likelihood."""

import math
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking.lexicon import ordinary_ids
from mlx_mlm.data.masking.sampling import LENGTH, changes, choose_tokens, lengths
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.mlm import EVALUATION_SEED, MaskedLanguageModelling, coarse, in_slots
from mlx_mlm.ops.layout import Layout, Selection
from mlx_mlm.ops.masked_loss import Targets
from mlx_mlm.pretrained.generation_kind import DIFFUSION, GenerationKind
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings

SLOT_SHARES = (9 / 16, 3 / 4, 1)  # of a batch's tokens. On average, a little under half of them are targets.


def target_weights(documents: np.ndarray, candidates: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """Choose k of each piece's n ``candidates``, with k uniform from 1 to n. They get the weight n / k, and others 0.

    All arrays are (rows, length). The weighted loss is then, on average, the loss of writing the piece in a random
    order. Masking each token with a uniform probability has the same mean, but its weights have no upper limit.
    """
    starts = np.flatnonzero(changes(documents))
    available = np.maximum(1, np.add.reduceat(candidates.ravel(), starts, dtype=np.int64))
    counts = 1 + (uniform(mix(LENGTH, noise.ravel()[starts])) * available).astype(np.int64)
    chosen = choose_tokens(documents, candidates, noise, counts / available)
    return chosen * np.repeat(available / counts, lengths(starts, documents.size)).reshape(documents.shape)


class Diffusion(MaskedLanguageModelling):
    """The loss is divided by all the tokens that could be masked, not by those that are."""

    def __init__(
        self, model: MaskedLM, tokenizer: Tokenizer, *, static_masks: int | None = None, label_smoothing: float = 0.0
    ) -> None:
        super().__init__(model, tokenizer, label_smoothing=label_smoothing)
        self.static_masks = static_masks
        self._is_ordinary = ordinary_ids(tokenizer)

    def _noise(self, rows: Rows, draw: Draw | None) -> np.ndarray:
        if draw is None:
            return mix(EVALUATION_SEED, rows.keys)
        epochs = draw.epochs % min(self.static_masks, 2**31 - 1) if self.static_masks else draw.epochs
        return mix(draw.seed, epochs, rows.keys)

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        is_real = rows.documents != PADDING
        candidates = self._is_ordinary.take(rows.ids) & is_real
        weights = target_weights(rows.documents, candidates, self._noise(rows, draw))
        is_target = weights > 0
        capacities = [math.ceil(share * is_target.size) for share in SLOT_SHARES]
        capacity = next(capacity for capacity in capacities if capacity >= is_target.sum())
        (layout,) = coarse(Layout.of(rows.documents))
        if capacity == is_target.size:  # This is rare, so it gets one graph.
            layout = layout._replace(longest=layout.length, whole=False)
        inputs = Inputs(
            mx.array(np.where(is_target, self.tokenizer.mask_id, rows.ids).astype(np.int32).reshape(-1)),
            layout,
            Selection.of(is_target, capacity, layout.length),
            None if draw is None else mx.array(draw.noise(rows.keys).reshape(-1)),
        )
        targets = Targets(
            in_slots(rows.ids[is_target], capacity), in_slots(weights[is_target].astype(np.float32), capacity)
        )
        return Batch((inputs, targets), {"mlm": int(candidates.sum())}, int(is_real.sum()))

    def passes(self, arrays: Any) -> list[Pass]:
        """Any batch may have every token masked."""
        return [Pass.of(self.encoder, arrays[0].whole())]


class DiffusionTask(MaskedLMTask):
    wording = MaskedLMTask.wording._replace(
        name="masked diffusion",
        command="mlx-mlm generate --model {} 'The start of a text'",
        held_out=", with the same tokens masked",
        no_targets="No step had a token to predict. Give more text.",
    )

    def __init__(self, settings: TrainSettings, masker: object = None) -> None:
        if masker is not None or settings.mask_rate is not None:
            given = "--mask-rate" if masker is None else "masker="
            raise MlxMlmError(f"--objective diffusion masks at every rate, so it takes no {given}. Leave it out.")
        super().__init__(settings)

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        return self.settings

    def generation_kind(self, pretrained: Pretrained) -> GenerationKind:
        return GenerationKind(DIFFUSION)

    def objective(self, pretrained: Pretrained, data: Corpus) -> Objective:
        settings = self.settings
        return Diffusion(
            pretrained.model,
            pretrained.tokenizer,
            static_masks=settings.static_masks,
            label_smoothing=settings.label_smoothing,
        )

    def describe(self) -> str:
        return "masking from one token to all of each document"
