"""T5's objective: the decoder predicts the spans that were removed from the encoder's input."""

import math

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.packing import PackedRows, Rows
from mlx_mlm.data.span_corruption import MEAN_SPAN, RATE, Tokens, corrupt, corrupted_lengths
from mlx_mlm.models.t5 import T5
from mlx_mlm.objectives.base import Draw
from mlx_mlm.objectives.denoising import Denoising
from mlx_mlm.objectives.mlm import EVALUATION_SEED
from mlx_mlm.pretrained.tokenizer import Tokenizer, sentinel_ids

# Each document adds a closing token and at least one span, so a row of many has a longer target than a row of one.
_GROWTH = (1.0, 1.3, 2.0)


def _round_up(value: float) -> int:
    return 4 * math.ceil(value / 4)


def check_rows(rows: PackedRows, what: str) -> None:
    """Refuse text in which no document is long enough to have a span removed."""
    taken = (rows.take(np.arange(first, min(first + 64, len(rows)))) for first in range(0, len(rows), 64))
    if not any(len(corrupt(some, [0], 0)[1].ids) for some in taken):
        raise MlxMlmError(
            f"Every document of {what} is a single token, and span corruption needs two or more. "
            "Give longer text, or join its lines with --split-by file."
        )


class SpanCorruption(Denoising):
    """Evaluation always removes 15%, in spans of 3 on average."""

    def __init__(
        self,
        model: T5,
        tokenizer: Tokenizer,
        *,
        rates: tuple[float, float] = (RATE, RATE),
        mean_span: float = MEAN_SPAN,
        static_masks: int | None = None,
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(model, tokenizer, rates, mean_span, static_masks, label_smoothing)
        self.sentinels = sentinel_ids(tokenizer)
        self._special_ids = [*self.sentinels, *tokenizer.suffix]

    def corrupted(self, rows: Rows, draw: Draw | None) -> tuple[Tokens, Tokens]:
        if draw is None:
            return corrupt(rows, self.sentinels, EVALUATION_SEED)
        epochs, rate = self.epochs(draw), self.rate(draw)
        return corrupt(rows, self.sentinels, draw.seed, epochs, rate=rate, mean_span=self.mean_span)

    def in_spans(self, rows: Rows, target: Tokens) -> np.ndarray:
        return ~np.isin(target.ids, self._special_ids)

    def shapes(self, length: int) -> list[tuple[int, int]]:
        """The first fits one full document."""
        ends = (corrupted_lengths(max(2, length - 1), rate, self.mean_span) for rate in self.rates)
        source, target = (max(pair) for pair in zip(*ends, strict=True))
        shapes = [(_round_up(source + (length - source) * (g - 1)), _round_up(target * g)) for g in _GROWTH]
        # Spans and sentinels together are never more than a document's tokens.
        return [(min(length, s), min(length, t)) for s, t in shapes] + [(length, length)]
