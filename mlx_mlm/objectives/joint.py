"""Losses that compare the rows of a step with each other."""

import abc
from typing import Any

import mlx.core as mx

from mlx_mlm.objectives.base import Objective


class Joint(Objective):
    """The loss is not a sum over rows, but a function of a few features of all of them.

    When a step is split, its features are computed first, then the loss's gradient for each, and then each part again
    with its backward pass (gradient caching, Gao et al. 2021). Dropout follows the batch's noise, so the passes agree.
    """

    @abc.abstractmethod
    def features(self, arrays: Any) -> tuple[mx.array, mx.array]:
        """Values that depend on the weights, and labels that do not. The first axis of each counts the rows."""

    @abc.abstractmethod
    def joint_sums(self, values: mx.array, labels: mx.array) -> dict[str, mx.array]:
        """From the features of all of a step's rows, in any order and with any padding. It uses no weights."""

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        return self.joint_sums(*self.features(arrays))
