"""BART's objective: the decoder writes out a document of which the encoder has read a corrupted copy."""

import math
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.infilling import MEAN_SPAN, RATE, Infiller
from mlx_mlm.data.packing import Rows
from mlx_mlm.data.span_corruption import Tokens
from mlx_mlm.models.encoder_decoder import EncoderDecoder
from mlx_mlm.objectives.base import Draw, Pass
from mlx_mlm.objectives.denoising import Denoising
from mlx_mlm.objectives.mlm import EVALUATION_SEED
from mlx_mlm.pretrained.tokenizer import Tokenizer


def check_end_token(tokenizer: Tokenizer, name: str) -> None:
    if not tokenizer.suffix:
        raise MlxMlmError(
            f"The tokenizer of {name} puts no special token at the end of a text, and a decoder needs one to stop. "
            "Choose another tokenizer, such as BART's or RoBERTa's."
        )


class Infilling(Denoising):
    """Evaluation always hides 30% of the words, in spans of 3 on average."""

    def __init__(
        self,
        model: EncoderDecoder,
        tokenizer: Tokenizer,
        *,
        rates: tuple[float, float] = (RATE, RATE),
        mean_span: float = MEAN_SPAN,
        static_masks: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(model, tokenizer, rates, mean_span, static_masks, label_smoothing)
        self._infill = Infiller(tokenizer)

    def corrupted(self, rows: Rows, draw: Draw | None) -> tuple[Tokens, Tokens]:
        if draw is None:
            return self._infill(rows, EVALUATION_SEED)[:2]
        return self._infill(rows, draw.seed, self.epochs(draw), rate=self.rate(draw), mean_span=self.mean_span)[:2]

    def in_spans(self, rows: Rows, target: Tokens) -> np.ndarray:
        return self._infill(rows, EVALUATION_SEED).hidden

    def shapes(self, length: int) -> list[tuple[int, int]]:
        """The target is the whole row. The source is shorter, by at most what the spans remove on average."""
        removed = length * min(self.rates) * (1 - 1 / self.mean_span)
        return [(min(length, 4 * math.ceil((length - removed * thirds / 3) / 4)), length) for thirds in (3, 2, 1, 0)]

    def passes(self, arrays: Any) -> list[Pass]:
        """In some steps the source is as long as the target, so that is planned for."""
        target = arrays.pairs.target
        return Pass.of_both_halves(self.encoder, target.whole(), target, target.ids.size)
