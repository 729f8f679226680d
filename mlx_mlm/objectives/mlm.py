"""Masked language modelling."""

from collections.abc import Callable

import mlx.core as mx
import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking import Masked, Masker, TokenMasker
from mlx_mlm.data.masking.checked import CheckedMasker
from mlx_mlm.data.masking.lexicon import ordinary_ids
from mlx_mlm.data.rows import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw
from mlx_mlm.objectives.slots import static_inputs
from mlx_mlm.ops.masked_loss import Gradients, Targets, masked_loss
from mlx_mlm.pretrained.tokenizer import Tokenizer

EVALUATION_RATE = 0.15
EVALUATION_SEED = 0x6D6C6D
_DROPOUT = 0x64726F70  # keeps dropout's seeds apart from the masks'


class MaskedLanguageModelling:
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
    ) -> None:
        self.model, self.rate, self.label_smoothing = model, rate, label_smoothing
        self.masker = TokenMasker(tokenizer, rate=rate) if masker is None else masker
        self.spread = Masker.spread
        if isinstance(self.masker, Masker):
            self.rate, self.spread = self.masker.target_rates, self.masker.spread
        self._checked = CheckedMasker(self.masker, len(ordinary_ids(tokenizer)))
        self.evaluation_masker = TokenMasker(tokenizer, rate=EVALUATION_RATE)
        self.weights = {"mlm": 1.0}

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        if draw is None:
            masked = self.evaluation_masker(rows, EVALUATION_SEED)
            inputs, targets = static_inputs(rows, masked, EVALUATION_RATE)
        else:
            masked = self._checked(rows, draw.seed, draw.epochs[:, 0], draw.progress)
            inputs, targets = static_inputs(rows, masked, self.rate, self.spread)
            copies = np.arange(len(masked.ids) // len(rows)).reshape(-1, 1, 1)
            noise = mix(_DROPOUT + (copies << 32), draw.seed, draw.epochs, rows.keys).astype(np.uint32)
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
