"""The inputs of an encoder."""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.layout import Layout, Selection


class Inputs(NamedTuple):
    """Rows of packed documents. Tokens are numbered row by row, and every array here is flat.

    With a ``selection``, the encoder returns the states of those tokens alone. Dropout is on exactly when there is
    ``noise``, one uint32 seed for each token. ``types`` marks the two texts of a pair; by default all are 0.
    """

    ids: mx.array
    layout: Layout
    selection: Selection | None = None
    noise: mx.array | None = None
    types: mx.array | None = None

    @classmethod
    def of(cls, ids: np.ndarray, documents: np.ndarray | None = None, selected: np.ndarray | None = None) -> "Inputs":
        """Inputs without dropout, from three arrays of shape (rows, length).

        A run of equal numbers in ``documents`` is one document, and -1 is padding; by default each row is one
        document. ``selected`` is boolean. MLX does not check indices, so the caller must have checked that the ids
        are in the vocabulary and that no document is longer than the model allows.
        """
        layout = Layout.of(np.zeros_like(ids) if documents is None else documents)
        selection = None if selected is None else Selection.of(selected)
        return cls(mx.array(ids.reshape(-1).astype(np.int32)), layout, selection)

    def whole(self) -> "Inputs":
        """The same rows, with every token selected."""
        return self._replace(selection=None)

    @property
    def selected_noise(self) -> mx.array | None:
        if self.noise is None or self.selection is None:
            return self.noise
        return self.noise[self.selection.index]
