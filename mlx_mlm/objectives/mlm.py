"""Masked language modelling."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.data.masking import Masked, Masker, TokenMasker
from mlx_mlm.data.masking.checked import CheckedMasker
from mlx_mlm.data.masking.lexicon import ordinary_ids
from mlx_mlm.data.rows import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.objectives.slots import static_inputs
from mlx_mlm.ops.masked_loss import Gradients, LossSums, Targets, masked_loss
from mlx_mlm.pretrained.tokenizer import Tokenizer

EVALUATION_RATE = 0.15
EVALUATION_SEED = 0x6D6C6D


def gradients_for(model: MaskedLM, *, training: bool) -> Gradients:
    """Those that a loss over the vocabulary of ``model`` must make."""
    if not training:
        return "none"
    return "all" if model.decoder.trainable_parameters() else "hidden"


class MaskedLanguageModelling(Objective):
    """Predict the tokens that ``masker`` chooses. Evaluation always masks 15% of the tokens, 80/10/10.

    A :class:`Masker` knows its rate. Of any other function, about ``rate`` is expected: one, or a first and a last.
    """

    def __init__(
        self,
        model: MaskedLM,
        tokenizer: Tokenizer,
        masker: Callable[..., Masked] | None = None,
        *,
        rate: float | tuple[float, float] = EVALUATION_RATE,
        label_smoothing: float = 0.0,
        extras: nn.Module | None = None,
    ) -> None:
        super().__init__(model, extras)
        self.tokenizer, self.rate, self.label_smoothing = tokenizer, rate, label_smoothing
        self.masker = TokenMasker(tokenizer, rate=rate) if masker is None else masker
        self.spread = Masker.spread
        if isinstance(self.masker, Masker):
            self.rate, self.spread = self.masker.target_rates, self.masker.spread
        self._checked = CheckedMasker(self.masker, len(ordinary_ids(tokenizer)))
        self.evaluation_masker: Masker = TokenMasker(tokenizer, rate=EVALUATION_RATE)
        self.weights = {"mlm": 1.0}

    def mask(self, rows: Rows, draw: Draw | None) -> Masked:
        if draw is None:
            return self.evaluation_masker(rows, EVALUATION_SEED)
        return self._checked(rows, draw.seed, draw.epochs[:, 0], draw.progress)

    def in_slots(self, rows: Rows, masked: Masked, draw: Draw | None) -> tuple[Inputs, Targets]:
        if draw is None:
            return static_inputs(rows, masked, EVALUATION_RATE)
        inputs, targets = static_inputs(rows, masked, self.rate, self.spread)
        copies = np.arange(len(masked.ids) // len(rows)).reshape(-1, 1, 1)
        return inputs._replace(noise=mx.array(draw.noise(rows.keys, copies).reshape(-1))), targets

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        masked = self.mask(rows, draw)
        counts = {"mlm": int(masked.targets.sum())}
        return Batch(self.in_slots(rows, masked, draw), counts, int((rows.documents != PADDING).sum()))

    def token_loss(self, model: MaskedLM, features: mx.array, targets: Targets, *, training: bool) -> LossSums:
        """The fused loss of ``features`` against the vocabulary of ``model``."""
        gradients = gradients_for(model, training=training)
        smoothing = self.label_smoothing if training else 0.0
        return masked_loss(features, *model.vocabulary(), targets, label_smoothing=smoothing, gradients=gradients)

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, targets = arrays
        sums = self.token_loss(self.encoder, self.encoder.features(inputs), targets, training=training)
        return {"mlm": sums.loss, "correct": sums.correct}

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        return {"loss": sums["mlm"] / counts["mlm"], "accuracy": sums["correct"] / counts["mlm"]}
