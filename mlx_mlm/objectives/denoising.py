"""What the objectives of T5 and BART share: the encoder reads corrupted documents, and the decoder repairs them."""

import abc
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.data.span_corruption import Tokens
from mlx_mlm.models.encoder_decoder import EncoderDecoder, Pairs
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.mlm import gradients_for
from mlx_mlm.ops.compiling import compiles
from mlx_mlm.ops.layout import CrossLayout, Layout, Selection
from mlx_mlm.ops.masked_loss import Targets, masked_loss
from mlx_mlm.pretrained.tokenizer import Tokenizer


class Arrays(NamedTuple):
    """``in_spans`` marks the targets that are text which the source lacks. Only evaluation has it."""

    pairs: Pairs
    targets: Targets
    in_spans: mx.array | None


class Denoising(Objective):
    """``rates`` are the first and the last of a run."""

    encoder: EncoderDecoder

    def __init__(
        self,
        model: EncoderDecoder,
        tokenizer: Tokenizer,
        rates: tuple[float, float],
        mean_span: float,
        static_masks: int | None,
        label_smoothing: float,
    ) -> None:
        super().__init__(model)
        self.rates, self.mean_span, self.static_masks = rates, mean_span, static_masks
        self.label_smoothing, self.pad_id = label_smoothing, tokenizer.pad_id
        self.weights = {"written": 1.0}

    @abc.abstractmethod
    def corrupted(self, rows: Rows, draw: Draw | None) -> tuple[Tokens, Tokens]:
        """The source and the target of each document."""

    @abc.abstractmethod
    def in_spans(self, rows: Rows, target: Tokens) -> np.ndarray:
        """For each token of an evaluation's ``target``, whether it is text that the source lacks."""

    @abc.abstractmethod
    def shapes(self, length: int) -> list[tuple[int, int]]:
        """Four (source, target) lengths for a row of ``length``, the smallest first. The last fits any row."""

    def rate(self, draw: Draw) -> float:
        first, last = self.rates
        return first + (last - first) * min(1.0, draw.progress)

    def epochs(self, draw: Draw) -> np.ndarray:
        """The numbers of the rows' masks."""
        return draw.epochs % min(self.static_masks, 2**31 - 1) if self.static_masks else draw.epochs

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        sides = self.corrupted(rows, draw)
        lengths = tuple(max(1, side.longest_row()) for side in sides)
        if draw is not None or compiles():  # A compiled pass needs few shapes.
            lengths = next(shape for shape in self.shapes(rows.ids.shape[1]) if np.all(np.less_equal(lengths, shape)))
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
            text = np.pad(self.in_spans(rows, sides[1]), (0, real.size - counts["written"])).astype(np.float32)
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
        source, target, _ = arrays.pairs
        return Pass.of_both_halves(self.encoder, source, target, target.ids.size)
