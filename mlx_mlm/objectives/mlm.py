"""Masked language modelling, and the parts that its variants share."""

import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.data.masking import Masked, Masker, TokenMasker
from mlx_mlm.data.masking.lexicon import ordinary_ids
from mlx_mlm.data.masking.masker import CheckedMasker
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Batch, Draw, Objective
from mlx_mlm.ops.layout import BLOCK, Layout, Selection
from mlx_mlm.ops.masked_loss import LossSums, Targets, masked_loss
from mlx_mlm.ops.vocabulary_loss import Gradients
from mlx_mlm.pretrained.tokenizer import Tokenizer


def _round_up(value: float) -> int:
    return 8 * math.ceil(value / 8)


def _slots(count: int, length: int, rate: float, spread: float) -> tuple[int, int]:
    """The number of target slots in a batch, and in one row."""
    per_batch = rate * count * length
    per_row = rate * length
    return (
        min(count * length, _round_up(per_batch + max(4, spread * math.sqrt(per_batch)))),
        min(length, _round_up(1.25 * per_row + 4 + spread * math.sqrt(per_row))),
    )


def coarse(*layouts: Layout) -> list[Layout]:
    """The layouts with only two possible values of ``longest``, so that a run compiles fewer graphs."""
    short = all(each.length > 4 * BLOCK and each.longest <= each.length // 8 for each in layouts)
    return [each._replace(longest=each.length // 8 if short else each.length) for each in layouts]


def static_inputs(
    rows: Rows, masked: Masked, rate: float | tuple[float, float], spread: float = 0.0
) -> tuple[Inputs, Targets]:
    """Inputs that select the targets, padded to one of a few shapes so that few graphs are compiled.

    A slot holds one target. No target is dropped, and unused slots have weight 0. With a constant ``rate`` there is one
    number of slots, which nearly every batch fits. A schedule has three (two for long rows), and uses fewer layouts.
    Two larger sizes serve the other batches. Each has only the most general layout, so it adds one graph.
    """
    count, length = masked.ids.shape
    by_row = masked.targets.sum(axis=1)
    copies = count // len(rows)
    total = int(by_row.sum())
    layout = Layout.of(np.tile(rows.documents, (copies, 1)))
    low, high = sorted(rate) if isinstance(rate, tuple) else (rate, rate)
    steps = 1
    if low < high:
        steps = 2 if length > 4 * BLOCK else 3
        (layout,) = coarse(layout)
    sizes = [_slots(count, length, high - (high - low) * step / steps, spread) for step in reversed(range(steps))]
    sizes += [(min(count * length, 2 * sizes[-1][0]), min(length, 2 * sizes[-1][1])), (count * length, length)]
    tier = next(tier for tier, (capacity, width) in enumerate(sizes) if total <= capacity and by_row.max() <= width)
    if tier >= steps:
        layout = layout._replace(longest=length, whole=False)
    capacity, width = sizes[tier]
    ids = np.zeros(capacity, np.int32)
    ids[:total] = np.tile(rows.ids, (copies, 1))[masked.targets]
    targets = Targets(mx.array(ids), mx.array((np.arange(capacity) < total).astype(np.float32)))
    return Inputs(mx.array(masked.ids.reshape(-1)), layout, Selection.of(masked.targets, capacity, width)), targets


EVALUATION_RATE = 0.15
EVALUATION_SEED = 0x6D6C6D


def gradients_for(model: MaskedLM, *, training: bool) -> Gradients:
    """The gradients that a loss over the vocabulary of ``model`` must compute."""
    if not training:
        return "none"
    return "all" if any(part.trainable_parameters() for part in model.output_parts) else "hidden"


class MaskedLanguageModelling(Objective):
    """Predict the tokens that ``masker`` chooses. Evaluation always masks 15% of the tokens, 80/10/10.

    A :class:`Masker` knows its rate. For any other function, give ``rate``: one rate, or a schedule's two ends.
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


def in_slots(values: np.ndarray, capacity: int) -> mx.array:
    """Whole numbers as int32 and anything else as float32, followed by zeros up to ``capacity``."""
    dtype = np.int32 if values.dtype.kind in "iu" else np.float32
    return mx.array(np.pad(values, (0, capacity - len(values))).astype(dtype))


def selecting(inputs: Inputs, wanted: np.ndarray, capacity: int, width: int) -> tuple[Inputs, np.ndarray]:
    """Change ``inputs`` to select ``wanted`` (rows, length). Also return each wanted token's slot, as (tokens,)."""
    selection = Selection.of(wanted, min(capacity, wanted.size), min(width, wanted.shape[1]))
    return inputs._replace(selection=selection), np.cumsum(wanted) - 1


class WithSecondLoss(MaskedLanguageModelling):
    """The sums are "mlm" and "correct", and ``second`` and "second correct". Both losses weigh the same."""

    def __init__(self, *arguments: Any, second: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.second = second
        self.weights = {"mlm": 1.0, second: 1.0}

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        metrics = {"loss": 0.0}
        for name, hits, prefix in (("mlm", "correct", ""), (self.second, "second correct", f"{self.second}_")):
            if count := counts.get(name):
                metrics["loss"] += sums[name] / count
                metrics |= {f"{name}_loss": sums[name] / count, f"{prefix}accuracy": sums[hits] / count}
        return metrics


def repeat_tokens(
    rows: Rows, masked: Masked, repeats: np.ndarray, length: int, draw: Draw | None, *, max_repeats: int = 1
) -> tuple[Inputs, np.ndarray]:
    """Build rows of ``length`` in which each token of ``masked`` occurs ``repeats`` times, from 0 to ``max_repeats``.

    Also return (rows, length): each token's index in the flattened original rows, or -1 for padding.
    """
    shape = masked.ids.shape
    documents = np.resize(rows.documents, shape)
    repeats = np.where(documents == PADDING, 0, repeats)
    real = np.arange(length) < repeats.sum(axis=1)[:, None]
    flat = repeats.ravel()
    sources = np.full(real.shape, PADDING)
    copies = np.zeros(real.shape, int)
    sources[real] = np.repeat(np.arange(flat.size), flat)
    copies[real] = np.arange(flat.sum()) - np.repeat(np.cumsum(flat) - flat, flat)

    def moved(values: np.ndarray, padding: int = 0) -> np.ndarray:
        return np.where(real, values.take(sources), values.dtype.type(padding))

    places = moved(np.array(Layout.of(documents).offsets))
    layout = Layout.of(moved(documents, PADDING)).with_positions(
        places, copies if max_repeats > 1 else None, limit=shape[1] - 1
    )
    # These are constant, because each new value would compile another graph.
    layout = layout._replace(whole=False, repeats=max_repeats)
    noise = None
    if draw is not None:
        streams = np.arange(shape[0] // len(rows) * max_repeats).reshape(-1, max_repeats, 1, 1)
        seeds = draw.noise(rows.keys, streams).swapaxes(0, 1).reshape(max_repeats, -1)
        noise = mx.array(seeds[copies, sources].reshape(-1))
    return Inputs(mx.array(moved(masked.ids).reshape(-1)), layout, noise=noise), sources
