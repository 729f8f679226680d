"""What the training loop and evaluation ask of a training signal."""

from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.data.rows import Rows


class Draw(NamedTuple):
    """All that a batch's randomness may depend on, beside the rows themselves."""

    seed: int
    epochs: np.ndarray  # (rows, 1): how often each row has been seen before
    progress: float = 0.0  # through the run, from 0 to 1


class Batch(NamedTuple):
    """``arrays`` is a tree for :meth:`Objective.sums`, of a few fixed shapes. ``counts`` are each loss's terms."""

    arrays: Any
    counts: dict[str, int]
    tokens: int  # not counting padding


class Objective(Protocol):
    weights: dict[str, float]  # the loss is the sum of each weight times the mean of the loss of that name

    @property
    def model(self) -> nn.Module:
        """Everything that is trained."""
        ...

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        """A training batch; or, with no ``draw``, one for evaluation, which is the same every time."""
        ...

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        """Each loss summed over the batch, and any other sums that :meth:`metrics` reads."""
        ...

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        """What to report for totals over many batches. It includes ``loss``."""
        ...
