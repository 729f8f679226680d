"""T5's objective: the decoder predicts the spans that were removed from the encoder's input."""

import math
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.packing import PADDING, PackedRows, Rows
from mlx_mlm.data.span_corruption import MEAN_SPAN, RATE, Tokens, corrupt, corrupted_lengths
from mlx_mlm.models.encoder_decoder import Pairs
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.t5 import T5
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.mlm import EVALUATION_SEED, gradients_for
from mlx_mlm.ops.compiling import compiles
from mlx_mlm.ops.layout import CrossLayout, Layout, Selection
from mlx_mlm.ops.masked_loss import Targets, masked_loss
from mlx_mlm.pretrained.tokenizer import Tokenizer, sentinel_ids

# Each document adds a closing token and at least one span, so a row of many has a longer target than a row of one.
_GROWTH = (1.0, 1.3, 2.0)


class Arrays(NamedTuple):
    """``in_spans`` marks the targets that are text, not sentinels or closing tokens. Only evaluation has it."""

    pairs: Pairs
    targets: Targets
    in_spans: mx.array | None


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


class SpanCorruption(Objective):
    """``rates`` are the first and the last of a run. Evaluation always removes 15%, in spans of 3 on average."""

    encoder: T5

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
        super().__init__(model)
        self.rates, self.mean_span, self.static_masks = rates, mean_span, static_masks
        self.label_smoothing, self.pad_id = label_smoothing, tokenizer.pad_id
        self.sentinels = sentinel_ids(tokenizer)
        self._special_ids = [*self.sentinels, *tokenizer.suffix]
        self.weights = {"written": 1.0}

    def corrupted(self, rows: Rows, draw: Draw | None) -> tuple[Tokens, Tokens]:
        if draw is None:
            return corrupt(rows, self.sentinels, EVALUATION_SEED)
        first, last = self.rates
        epochs = draw.epochs % min(self.static_masks, 2**31 - 1) if self.static_masks else draw.epochs
        rate = first + (last - first) * min(1.0, draw.progress)
        return corrupt(rows, self.sentinels, draw.seed, epochs, rate=rate, mean_span=self.mean_span)

    def _shapes(self, length: int) -> list[tuple[int, int]]:
        """Four (source, target) lengths for a row. The first fits one full document, and the last fits any row."""
        ends = (corrupted_lengths(max(2, length - 1), rate, self.mean_span) for rate in self.rates)
        source, target = (max(pair) for pair in zip(*ends, strict=True))
        shapes = [(_round_up(source + (length - source) * (g - 1)), _round_up(target * g)) for g in _GROWTH]
        # Spans and sentinels together are never more than a document's tokens.
        return [(min(length, s), min(length, t)) for s, t in shapes] + [(length, length)]

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        sides = self.corrupted(rows, draw)
        lengths = tuple(max(1, side.longest_row()) for side in sides)
        if draw is not None or compiles():  # A compiled pass needs few shapes.
            lengths = next(shape for shape in self._shapes(rows.ids.shape[1]) if np.all(np.less_equal(lengths, shape)))
        source, target = (side.in_rows(len(rows), n, self.pad_id) for side, n in zip(sides, lengths, strict=True))

        real = target.documents != PADDING
        follows = np.diff(target.documents, axis=1, prepend=PADDING) == 0
        decoder_ids = np.where(follows, np.roll(target.ids, 1, axis=1), self.encoder.config.start_id)
        # With two layouts for the encoder and one for the decoder, there are at most eight graphs.
        layout = Layout.of(source.documents)
        quarter = lengths[0] // 4
        encoder_layout = layout._replace(longest=quarter if layout.longest <= quarter else lengths[0], whole=False)
        decoder_layout = Layout.of(target.documents)._replace(longest=lengths[1], whole=False)
        noises = [draw and mx.array(draw.noise(side.keys, n).reshape(-1)) for n, side in enumerate((source, target))]
        pairs = Pairs(
            Inputs(mx.array(source.ids.reshape(-1)), encoder_layout, noise=noises[0]),
            # The selection puts the padding last, where the loss skips it.
            Inputs(
                mx.array(decoder_ids.reshape(-1)), decoder_layout, Selection.of(real, real.size, lengths[1]), noises[1]
            ),
            CrossLayout.of(target.documents, source.documents),
        )
        counts = {"written": len(sides[1].ids)}
        ids = np.pad(sides[1].ids, (0, real.size - counts["written"]))
        weights = (np.arange(real.size) < counts["written"]).astype(np.float32)
        in_spans = None
        if draw is None:
            text = weights * ~np.isin(ids, self._special_ids)
            counts["spans"] = int(np.count_nonzero(text))
            in_spans = mx.array(text)
        arrays = Arrays(pairs, Targets(mx.array(ids), mx.array(weights)), in_spans)
        return Batch(arrays, counts, int((rows.documents != PADDING).sum()))

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        model = self.encoder
        pairs, targets, in_spans = arrays
        gradients = gradients_for(model, training=training)
        scored = (model.decoded(pairs), *model.vocabulary())
        every = masked_loss(
            *scored, targets, label_smoothing=self.label_smoothing if training else 0.0, gradients=gradients
        )
        sums = {"written": every.loss, "correct": every.correct}
        if in_spans is not None:
            text = masked_loss(*scored, targets._replace(weights=in_spans), gradients="none")
            sums |= {"spans": text.loss, "spans_correct": text.correct}
        return sums

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        metrics = {"loss": sums["written"] / counts["written"], "accuracy": sums["correct"] / counts["written"]}
        if spans := counts.get("spans"):
            metrics |= {"span_loss": sums["spans"] / spans, "span_accuracy": sums["spans_correct"] / spans}
        return metrics

    def passes(self, arrays: Any) -> list[Pass]:
        model = self.encoder
        source, decoded, _ = arrays.pairs
        residual, hidden, mlp = model.saved_activations
        layers = len(model.decoder_layers)
        tokens = decoded.ids.size
        # The encoder's states and their gradient, and each decoder layer's keys and values of them.
        cross_attention = 4 * source.ids.size * 2 * (model.config.hidden_size + layers * model.config.attention_width)
        decoding = Pass(
            model.config, (residual + 1, -(-3 * hidden // 2), mlp), layers, tokens, tokens, tokens, cross_attention
        )
        return [Pass.of(model, source, predicted=0), decoding]
