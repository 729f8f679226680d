"""SpanBERT (Joshi et al. 2020): a span's tokens are also predicted from the two states just outside it."""

from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.masking import SpanMasker
from mlx_mlm.data.masking.sampling import changes
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.layers import Embedding, LayerNorm, Linear, MaskedLM, initialize
from mlx_mlm.objectives.base import Batch, Draw, Pass
from mlx_mlm.objectives.mlm import EVALUATION_RATE, WithSecondLoss, in_slots, selecting
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.masked_loss import Targets
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.mlm import MaskedLMTask

MAX_SPAN_TOKENS = 15  # The boundary loss covers this many tokens at the start of a span.
POSITION_WIDTH = 200


class Spans(NamedTuple):
    """For each target: its slot, the slots before and after its span, its position in the span, and its weight."""

    own: mx.array
    before: mx.array
    after: mx.array
    places: mx.array
    weights: mx.array


class BoundaryHead(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, std = config.hidden_size, config.initializer_range
        sizes = [(2 * width + POSITION_WIDTH, width), (width, config.output_width)]
        self.places = Embedding(MAX_SPAN_TOKENS, POSITION_WIDTH, std=std)
        self.dense = [Linear(inputs, outputs, bias=True, std=std) for inputs, outputs in sizes]
        self.norms = [LayerNorm(outputs, eps=1e-12) for _, outputs in sizes]

    def __call__(self, states: mx.array, spans: Spans) -> mx.array:
        """(targets, output width), from the selected tokens' ``states``."""
        x = mx.concatenate([gather(states, spans.before), gather(states, spans.after), self.places(spans.places)], 1)
        for dense, norm in zip(self.dense, self.norms, strict=True):
            x = norm(activate(dense(x), "gelu"))
        return x


def neighbours(targets: np.ndarray, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each target: the tokens before and after its run of targets, and whether both are of its document.

    Both arguments are (rows, length), and tokens are numbered row by row.
    """
    opens_document = np.append(changes(documents), True)
    runs = np.append(changes(targets), True) | opens_document
    bounds = np.flatnonzero(runs)
    run = np.cumsum(runs)[np.flatnonzero(targets)]
    first = bounds[run - 1]
    after = bounds[run]
    return first - 1, after, ~(opens_document[first] | opens_document[after])


class SpanBert(WithSecondLoss):
    """Evaluation always masks 15% of the tokens in spans."""

    extras: BoundaryHead

    def __init__(self, model: MaskedLM, tokenizer: Tokenizer, *, seed: int = 0, **masking: Any) -> None:
        super().__init__(model, tokenizer, second="boundary", extras=BoundaryHead(model.config), **masking)
        initialize(self.extras, seed + 2)
        self.evaluation_masker = SpanMasker(tokenizer, rate=EVALUATION_RATE)

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        masked = self.mask(rows, draw)
        inputs, targets = self.in_slots(rows, masked, draw)
        target_places = np.flatnonzero(masked.targets)
        before, after, enclosed = neighbours(masked.targets, np.resize(rows.documents, masked.ids.shape))
        places = target_places - before - 1
        counted = enclosed & (places < MAX_SPAN_TOKENS)
        before = np.where(counted, before, target_places)
        after = np.where(counted, after, target_places)
        wanted = masked.targets.copy()
        wanted.put(np.concatenate([before, after]), True)

        # Each target adds at most two boundary tokens. With span masking, it adds less than one on average.
        assert inputs.selection
        capacity = targets.ids.size
        width = inputs.selection.grid.shape[1]
        few = wanted.sum() <= 2 * capacity and wanted.sum(axis=1).max() <= 2 * width
        factor = 2 if few and isinstance(self.masker, SpanMasker) else 3
        inputs, slots = selecting(inputs, wanted, factor * capacity, factor * width)
        columns = (slots[target_places], slots[before], slots[after], places * counted, counted)
        spans = Spans(*(in_slots(column, capacity) for column in columns))
        counts = {"mlm": len(target_places), "boundary": int(counted.sum())}
        return Batch((inputs, targets, spans), counts, int((rows.documents != PADDING).sum()))

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, targets, spans = arrays
        model = self.encoder
        states = model(inputs)
        features = model.head(gather(states, spans.own)).astype(model.dtype)
        inside = self.token_loss(model, features, targets, training=training)
        features = self.extras(states, spans).astype(model.dtype)
        outside = self.token_loss(model, features, Targets(targets.ids, spans.weights), training=training)
        return {
            "mlm": inside.loss,
            "correct": inside.correct,
            "boundary": outside.loss,
            "second correct": outside.correct,
        }

    def passes(self, arrays: Any) -> list[Pass]:
        count = arrays[1].ids.size
        config = self.encoder.config
        head = 4 * count * (8 * config.hidden_size + POSITION_WIDTH)
        return [Pass.of(self.encoder, arrays[0], count)._replace(extra=head, tables=2)]


class SpanBertTask(MaskedLMTask):
    wording = MaskedLMTask.wording._replace(
        name="masked language modelling with SpanBERT's span boundary objective",
        held_out=", with the same 15% masked in spans. The loss is the sum of the masked-LM and the boundary loss",
    )

    def objective(self, pretrained: Pretrained, data: Corpus) -> SpanBert:
        masking = self.masking(pretrained.tokenizer, data)
        return SpanBert(pretrained.model, pretrained.tokenizer, seed=self.settings.seed, **masking)

    def describe(self) -> str:
        return f"{super().describe()}, also predicted from their boundaries"
