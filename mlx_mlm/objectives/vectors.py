"""A vector for each piece of a row, by any of sentence-transformers' poolings."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.pieces import Row
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.pooled import Pooled, row_inputs
from mlx_mlm.ops.compiling import compiles, rounded
from mlx_mlm.pretrained.settings import Recipe


def unit(vectors: mx.array) -> mx.array:
    """Scaled to length 1 along the last axis. A vector of zeros stays so, and has a finite gradient."""
    return vectors * mx.rsqrt(mx.maximum(mx.square(vectors).sum(axis=-1, keepdims=True), 1e-24))


def slots_for(row: Row) -> int:
    """Room for a result for each piece. Where passes are compiled, it mostly follows from the row's length."""
    return rounded(max(len(row.starts), row.ids.size // 32, 8), 1) if compiles() else len(row.starts)


class Vectors(NamedTuple):
    """``parts`` has an array for each pooling: weights (slots, tokens), or for the maximum each token's slot.

    It is empty if the inputs select the vectors themselves.
    """

    inputs: Inputs
    parts: list[mx.array]
    slots: int

    @classmethod
    def of(
        cls,
        model: MaskedLM,
        row: Row,
        recipe: Recipe,
        skipped: int | np.ndarray = 0,
        slots: int | None = None,
        noise: np.ndarray | None = None,
    ) -> "Vectors":
        """The pooling leaves out each piece's first ``skipped`` tokens. Spare slots hold finite numbers."""
        slots = slots or len(row.starts)
        if recipe.pooling == ["cls"] and recipe.include_prompt:
            return cls(Pooled.of(model, row, "cls", slots, noise).inputs, [], slots)
        firsts, owners = np.minimum(skipped, row.lengths - 1), row.owners[0, : row.tokens]
        places = np.arange(row.tokens) - row.starts[owners]
        tokens = np.flatnonzero(places >= firsts[owners])
        owners, places = owners[tokens], places[tokens]
        counts = (row.lengths - firsts)[owners]
        weights = {
            "cls": places == firsts[owners],
            "lasttoken": places == row.lengths[owners] - 1,
            "mean": 1 / counts,
            "mean_sqrt_len_tokens": counts**-0.5,
            "weightedmean": (places + 1) / np.bincount(owners, places + 1)[owners],
        }
        parts = []
        for mode in recipe.pooling:
            if mode == "max":
                part = np.full(row.ids.size, slots, np.int32)
                part[tokens] = owners
            else:
                part = np.zeros((slots, row.ids.size), np.float32)
                part[owners, tokens] = weights[mode]
            parts.append(mx.array(part))
        return cls(row_inputs(model, row, noise), parts, slots)

    def __call__(self, model: MaskedLM, recipe: Recipe) -> mx.array:
        """float32 (slots, width)."""
        states = model(self.inputs).astype(mx.float32)
        pooled = [part @ states if part.ndim == 2 else self._maxima(states, part) for part in self.parts]
        vectors = mx.concatenate(pooled, axis=1) if pooled else states
        return (unit(vectors) if recipe.normalize else vectors)[:, : recipe.truncate_dim]

    def _maxima(self, states: mx.array, owners: mx.array) -> mx.array:
        """One more slot takes the tokens that do not count."""
        maxima = mx.full((self.slots + 1, states.shape[1]), -mx.inf).at[owners].maximum(states)[:-1]
        maxima = mx.where(mx.isneginf(maxima), 0, maxima)
        # A scattered maximum may pass over NaN, which would hide an overflow.
        return mx.where(mx.isnan(states).any(), mx.nan, maxima)
