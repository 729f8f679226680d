"""From a row of pieces to the encoder's inputs, and from its states to one vector for each piece."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Taken
from mlx_mlm.data.labelled.pieces import Row
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Draw
from mlx_mlm.ops.layout import Layout, Selection


def row_inputs(model: MaskedLM, row: Row, noise: np.ndarray | None = None) -> Inputs:
    """Their shape depends only on the row's length and its ``longest``."""
    length = row.ids.size
    layout = Layout.of(row.owners.copy())._replace(longest=min(length, row.longest), whole=False)
    types = mx.array(row.types[0]) if getattr(model.config, "type_vocab_size", 0) > 1 else None
    return Inputs(mx.array(row.ids[0]), layout, None, None if noise is None else mx.array(noise), types)


def noise_of(taken: Taken, draw: Draw | None) -> np.ndarray | None:
    """Dropout's seeds for the tokens of ``taken.row``."""
    return None if draw is None else draw._replace(epochs=draw.epochs[taken.places, 0]).noise(taken.keys)


class Pooled(NamedTuple):
    """Inputs whose result is a vector in each of some slots: a piece's first state, or the mean of its states."""

    inputs: Inputs
    firsts: mx.array  # (slots,)
    shares: mx.array | None  # (slots, tokens), for the mean

    @classmethod
    def of(
        cls, model: MaskedLM, row: Row, pooling: str, slots: int | None = None, noise: np.ndarray | None = None
    ) -> "Pooled":
        """``pooling`` is "cls" or "mean". By default there is a slot for each piece; spare ones hold finite numbers."""
        inputs, count = row_inputs(model, row, noise), len(row.starts)
        slots = slots or count
        firsts = mx.array(np.pad(row.starts, (0, slots - count)).astype(np.int32))
        if pooling == "mean":
            shares = np.zeros((slots, row.ids.size), np.float32)
            owners = row.owners[0, : row.tokens]
            shares[owners, np.arange(row.tokens)] = 1 / row.lengths[owners]
            return cls(inputs, firsts, mx.array(shares))
        selected = np.zeros(row.ids.shape, bool)
        selected[0, row.starts] = True
        return cls(inputs._replace(selection=Selection.of(selected, slots, slots)), firsts, None)

    def vectors(self, model: MaskedLM) -> mx.array:
        """(slots, width). For first states, the last layer computes no others."""
        states = model(self.inputs)
        return states if self.shares is None else self.shares @ states

    def scores(self, model: MaskedLM) -> mx.array:
        """The classifier's outputs, (slots, labels)."""
        noise = self.inputs.noise
        return model.classifier(self.vectors(model), None if noise is None else noise[self.firsts])
