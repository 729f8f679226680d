"""Builds the encoder's inputs from a row of pieces, and pools its hidden states into one vector for each piece."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Row, Taken
from mlx_mlm.models.bart import Bart
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Draw, Pass
from mlx_mlm.ops.compiling import compiles, rounded
from mlx_mlm.ops.layout import Layout, Selection
from mlx_mlm.ops.linear import weighted_sums
from mlx_mlm.pretrained.settings import Recipe


def row_inputs(model: MaskedLM, row: Row, noise: np.ndarray | None = None) -> Inputs:
    """The encoder's inputs for ``row``. Their shape depends only on the row's length and its ``longest``."""
    length = row.ids.size
    layout = Layout.of(row.owners.copy())._replace(longest=min(length, row.longest), whole=False)
    types = mx.array(row.types[0]) if getattr(model.config, "type_vocab_size", 0) > 1 else None
    return Inputs(mx.array(row.ids[0]), layout, None, None if noise is None else mx.array(noise), types)


def noise_of(taken: Taken, draw: Draw | None) -> np.ndarray | None:
    """Dropout's seeds for the tokens of ``taken.row``."""
    return None if draw is None else draw._replace(epochs=draw.epochs[taken.places, 0]).noise(taken.keys)


class Pooled(NamedTuple):
    """Inputs that give one vector for each piece: its first hidden state, its last, or the mean of its states."""

    inputs: Inputs
    firsts: mx.array  # (slots,)
    shares: mx.array | None  # (slots, tokens), for the mean

    @classmethod
    def of(
        cls, model: MaskedLM, row: Row, pooling: str, slots: int | None = None, noise: np.ndarray | None = None
    ) -> "Pooled":
        """``pooling`` is a classifier's. By default there is a slot for each piece; spare ones hold finite numbers."""
        inputs = row_inputs(model, row, noise)
        count = len(row.starts)
        slots = slots or count
        firsts = mx.array(np.pad(row.starts, (0, slots - count)).astype(np.int32))
        if pooling == "mean":
            shares = np.zeros((slots, row.ids.size), np.float32)
            owners = row.owners[0, : row.tokens]
            shares[owners, np.arange(row.tokens)] = 1 / row.lengths[owners]
            return cls(inputs, firsts, mx.array(shares))
        selected = np.zeros(row.ids.shape, bool)
        selected[0, row.starts if pooling == "cls" else row.starts + row.lengths - 1] = True
        return cls(inputs._replace(selection=Selection.of(selected, slots, slots)), firsts, None)

    def vectors(self, model: MaskedLM) -> mx.array:
        """(slots, width). Except for the mean, the last layer computes only one token of each piece."""
        states = model.reread(self.inputs) if isinstance(model, Bart) else model(self.inputs)
        return states if self.shares is None else weighted_sums(self.shares, states)

    def passes(self, model: MaskedLM) -> list[Pass]:
        """For the memory plan."""
        if not isinstance(model, Bart):
            return [Pass.of(model, self.inputs)]
        return Pass.of_both_halves(model, self.inputs.whole(), self.inputs, predicted=0)

    def scores(self, model: MaskedLM) -> mx.array:
        """The classifier's outputs, (slots, labels)."""
        noise = self.inputs.noise
        return model.classifier(self.vectors(model), None if noise is None else noise[self.firsts])


def unit(vectors: mx.array) -> mx.array:
    """Scaled to length 1 along the last axis. A vector of zeros stays so, and has a finite gradient."""
    return vectors * mx.rsqrt(mx.maximum(mx.square(vectors).sum(axis=-1, keepdims=True), 1e-24))


def slots_for(row: Row) -> int:
    """The number of output slots, at least one for each piece. It is rounded up if passes are compiled."""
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
        firsts = np.minimum(skipped, row.lengths - 1)
        owners = row.owners[0, : row.tokens]
        places = np.arange(row.tokens) - row.starts[owners]
        tokens = np.flatnonzero(places >= firsts[owners])
        owners = owners[tokens]
        places = places[tokens]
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
        pooled = [weighted_sums(part, states) if part.ndim == 2 else self._maxima(states, part) for part in self.parts]
        vectors = mx.concatenate(pooled, axis=1) if pooled else states
        for module in model.dense if recipe.dense else ():
            vectors = module(vectors)
        vectors = (unit(vectors) if recipe.normalize else vectors)[:, : recipe.truncate_dim]
        return unit(vectors) if recipe.normalize_cut else vectors

    def _maxima(self, states: mx.array, owners: mx.array) -> mx.array:
        """Max pooling. Tokens that are not pooled go to an extra slot, which is dropped."""
        maxima = mx.full((self.slots + 1, states.shape[1]), -mx.inf).at[owners].maximum(states)[:-1]
        maxima = mx.where(mx.isneginf(maxima), 0, maxima)
        # A scattered maximum may ignore NaN, which would hide an overflow.
        return mx.where(mx.isnan(states).any(), mx.nan, maxima)
