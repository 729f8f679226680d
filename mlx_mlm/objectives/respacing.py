"""Rows in which tokens are left out or repeated, and keep the places that they had."""

import mlx.core as mx
import numpy as np

from mlx_mlm.data.masking import Masked
from mlx_mlm.data.rows import PADDING, Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.base import Draw
from mlx_mlm.ops.layout import Layout


def respaced(
    rows: Rows, masked: Masked, repeats: np.ndarray, length: int, draw: Draw | None, *, most: int = 1
) -> tuple[Inputs, np.ndarray]:
    """Rows of ``length`` that have each token of ``masked`` as often as ``repeats`` says, which is up to ``most``.

    Also gives (rows, length): where each token came from, counted row by row, or -1 for padding.
    """
    shape = masked.ids.shape
    documents = np.resize(rows.documents, shape)
    repeats = np.where(documents == PADDING, 0, repeats)
    real, flat = np.arange(length) < repeats.sum(axis=1)[:, None], repeats.ravel()
    sources, copies = np.full(real.shape, PADDING), np.zeros(real.shape, int)
    sources[real] = np.repeat(np.arange(flat.size), flat)
    copies[real] = np.arange(flat.sum()) - np.repeat(np.cumsum(flat) - flat, flat)

    def moved(values: np.ndarray, padding: int = 0) -> np.ndarray:
        return np.where(real, values.take(sources), values.dtype.type(padding))

    places = moved(np.array(Layout.of(documents).offsets))
    layout = Layout.of(moved(documents, PADDING)).placed(places, copies if most > 1 else None, limit=shape[1] - 1)
    # Left to vary with the batch, each of these would compile more graphs.
    layout = layout._replace(whole=False, repeats=most)
    noise = None
    if draw is not None:
        streams = np.arange(shape[0] // len(rows) * most).reshape(-1, most, 1, 1)
        seeds = draw.noise(rows.keys, streams).swapaxes(0, 1).reshape(most, -1)
        noise = mx.array(seeds[copies, sources].reshape(-1))
    return Inputs(mx.array(moved(masked.ids).reshape(-1)), layout, noise=noise), sources
