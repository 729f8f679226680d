"""Permutation language modelling with two streams of attention (Yang et al. 2019)."""

import math

import mlx.core as mx
import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking import Masked
from mlx_mlm.data.masking.sampling import changes
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.base import Draw
from mlx_mlm.objectives.mlm import (
    EVALUATION_RATE,
    EVALUATION_SEED,
    MaskedLanguageModelling,
    coarse,
    repeat_tokens,
    static_inputs,
)
from mlx_mlm.ops.layout import Selection
from mlx_mlm.ops.masked_loss import Targets

_ORDER = 0x6F726472  # makes the order's random stream independent of masking's


def two_streams(
    rows: Rows, order: np.ndarray, mask_id: int, length: int, draw: Draw | None = None, slots: tuple[int, ...] = ()
) -> Inputs:
    """Rows of ``length`` in which each target has a query token before it, at the same position.

    ``order`` has a row for each copy of ``rows``: 0 for a token of the context, and distinct higher numbers for the
    targets. The context sees only itself. A target also sees itself and the earlier targets. Its query is a mask
    that sees the context and the earlier targets, and that nothing sees. The queries are selected, and ``slots``
    are the sizes of that selection.
    """
    ids, targets = np.resize(rows.ids, order.shape), order > 0
    inputs, sources = repeat_tokens(rows, Masked(ids, targets), 1 + targets, length, draw, max_repeats=2)
    real = sources != PADDING
    is_query = real & targets.take(sources) & changes(sources)
    ranks = np.where(real, order.take(sources), 0)
    (layout,) = coarse(inputs.layout._replace(copies=None))  # A query is rotated as its target is.
    return inputs._replace(
        ids=mx.array(np.where(is_query | ~real, mask_id, ids.take(sources)).astype(np.int32).reshape(-1)),
        layout=layout.with_ranks(ranks - is_query, np.where(is_query, order.max() + 1, ranks)),
        selection=Selection.of(is_query, *slots),
    )


class PermutationLanguageModelling(MaskedLanguageModelling):
    """The masker only chooses the targets. They are predicted one after another, in a random order."""

    def mask(self, rows: Rows, draw: Draw | None) -> Masked:
        """A query must see something, so a piece that is all targets keeps its first token as context."""
        targets = super().mask(rows, draw).targets.copy()
        starts = np.flatnonzero(changes(np.resize(rows.documents, targets.shape)))
        targets.put(starts[np.logical_and.reduceat(targets.ravel(), starts)], False)
        return Masked(np.resize(rows.ids, targets.shape), targets)

    def order(self, rows: Rows, targets: np.ndarray, draw: Draw | None) -> np.ndarray:
        """As :func:`two_streams` takes it. The order within a document does not depend on its neighbours."""
        seed, epochs = (EVALUATION_SEED, 0) if draw is None else (draw.seed, draw.epochs)
        noise = np.resize(mix(_ORDER, seed, epochs, rows.keys), targets.shape)
        return np.where(targets, 1 + noise.argsort(axis=1).argsort(axis=1), 0)

    def in_slots(self, rows: Rows, masked: Masked, draw: Draw | None) -> tuple[Inputs, Targets]:
        rate, spread = (EVALUATION_RATE, 0.0) if draw is None else (self.rate, self.spread)
        plain, targets = static_inputs(rows, masked, rate, spread)
        assert plain.selection is not None
        capacity, width = plain.selection.index.size, plain.selection.grid.shape[1]
        # A spare token costs far more than a spare slot, so rows first get less room for queries than for slots.
        length = masked.ids.shape[1]
        mean = np.max(rate) * length
        usual = min(width, 8 * math.ceil((mean + max(1.0, spread) * math.sqrt(mean)) / 8))
        extra = usual if masked.targets.sum(axis=1).max() <= usual else width
        order = self.order(rows, masked.targets, draw)
        return two_streams(rows, order, self.tokenizer.mask_id, length + extra, draw, (capacity, extra)), targets
