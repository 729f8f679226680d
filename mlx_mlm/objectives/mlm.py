"""Masked language modelling."""

import math
from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking import Masked, TokenMasker
from mlx_mlm.data.rows import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw
from mlx_mlm.ops.layout import Layout, Selection
from mlx_mlm.ops.masked_loss import Gradients, Targets, masked_loss
from mlx_mlm.pretrained.tokenizer import Tokenizer

EVALUATION_RATE = 0.15
EVALUATION_SEED = 0x6D6C6D
_DROPOUT = 0x64726F70  # keeps dropout's seeds apart from the masks'


def _round_up(value: float) -> int:
    return 8 * math.ceil(value / 8)


def static_inputs(rows: Rows, masked: Masked, rate: float) -> tuple[Inputs, Targets]:
    """Inputs that select the targets, in one of a few shapes. No target is dropped, and spare slots weigh nothing.

    Nearly every batch fits the slots that ``rate`` predicts. The two larger sizes give up the layout's shortcuts,
    so that they add one compiled graph each.
    """
    (count, length), by_row = rows.ids.shape, masked.targets.sum(axis=1)
    layout = Layout.of(rows.documents)
    capacity = min(count * length, _round_up(rate * count * length + 4))
    width = min(length, _round_up(1.25 * rate * length + 4))
    for larger in ((min(count * length, 2 * capacity), min(length, 2 * width)), (count * length, length)):
        if by_row.sum() > capacity or by_row.max() > width:
            (capacity, width), layout = larger, layout._replace(span=length, whole=False)
    ids = np.zeros(capacity, np.int32)
    ids[: by_row.sum()] = rows.ids[masked.targets]
    targets = Targets(mx.array(ids), mx.array((np.arange(capacity) < by_row.sum()).astype(np.float32)))
    return Inputs(mx.array(masked.ids.reshape(-1)), layout, Selection.of(masked.targets, capacity, width)), targets


class MaskedLanguageModelling:
    """Predict the tokens that ``masker`` chooses, about ``rate`` of them. Evaluation always masks 15%, 80/10/10."""

    def __init__(
        self,
        model: MaskedLM,
        tokenizer: Tokenizer,
        masker: Callable[[Rows, int, np.ndarray], Masked] | None = None,
        *,
        rate: float = EVALUATION_RATE,
        label_smoothing: float = 0.0,
    ) -> None:
        self.model, self.rate, self.label_smoothing = model, rate, label_smoothing
        self.masker = masker or TokenMasker(tokenizer, rate=rate)
        self.evaluation_masker = TokenMasker(tokenizer, rate=EVALUATION_RATE)
        self.weights = {"mlm": 1.0}

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        if draw is None:
            masked = self.evaluation_masker(rows, EVALUATION_SEED)
            inputs, targets = static_inputs(rows, masked, EVALUATION_RATE)
        else:
            masked = self.masker(rows, draw.seed, draw.epochs[:, 0])
            inputs, targets = static_inputs(rows, masked, self.rate)
            noise = mix(_DROPOUT, draw.seed, draw.epochs, rows.keys).astype(np.uint32)
            inputs = inputs._replace(noise=mx.array(noise.reshape(-1)))
        return Batch((inputs, targets), {"mlm": int(masked.targets.sum())}, int((rows.documents != PADDING).sum()))

    def sums(self, arrays: tuple[Inputs, Targets], *, training: bool) -> dict[str, mx.array]:
        inputs, targets = arrays
        gradients: Gradients = "none"
        if training:
            gradients = "all" if self.model.decoder.trainable_parameters() else "hidden"
        sums = masked_loss(
            self.model.features(inputs),
            *self.model.vocabulary(),
            targets,
            label_smoothing=self.label_smoothing if training else 0.0,
            gradients=gradients,
        )
        return {"mlm": sums.loss, "correct": sums.correct}

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        return {"loss": sums["mlm"] / counts["mlm"], "accuracy": sums["correct"] / counts["mlm"]}
