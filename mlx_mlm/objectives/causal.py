"""Causal language modelling with an encoder: output i predicts token i + 1, and sees no later token."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.base import Batch, Draw
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.ops.layout import Layout
from mlx_mlm.ops.masked_loss import Targets


def causal_batch(rows: Rows, draw: Draw | None) -> Batch:
    """Every token is a target, except the first of each document. So there is no selection."""
    is_real = rows.documents != PADDING
    has_next = is_real & (rows.documents == np.roll(rows.documents, -1, axis=1))
    has_next[:, -1] = False
    places = np.indices(rows.ids.shape)[1]
    layout = Layout.of(rows.documents).with_ranks(places, places)._replace(whole=False)  # It has a mask in any case.
    noise = None if draw is None else mx.array(draw.noise(rows.keys).reshape(-1))
    next_ids = np.roll(rows.ids, -1, axis=1).reshape(-1)
    targets = Targets(mx.array(next_ids), mx.array(has_next.reshape(-1).astype(np.float32)))
    inputs = Inputs(mx.array(rows.ids.reshape(-1)), layout, noise=noise)
    return Batch((inputs, targets), {"mlm": int(has_next.sum())}, int(is_real.sum()))


class CausalLanguageModelling(MaskedLanguageModelling):
    """The head and the loss are those of masked language modelling. Only the batches differ."""

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        return causal_batch(rows, draw)


class CausalThenMasked(MaskedLanguageModelling):
    """Causal for the first ``share`` of a run, and masked after it. Evaluation is always masked."""

    first_phase = "causal"

    def __init__(self, *arguments: Any, share: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.share = share

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        if draw is None:
            return super().batch(rows, None)
        if draw.progress >= self.share:  # A schedule of the mask rate spans the masked phase.
            return super().batch(rows, draw._replace(progress=(draw.progress - self.share) / (1 - self.share)))
        batch = causal_batch(rows, draw)
        return batch._replace(counts=batch.counts | {"causal": batch.counts["mlm"]})

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        metrics = super().metrics(sums, counts)
        return metrics | {"causal_loss": metrics["loss"]} if "causal" in counts else metrics
