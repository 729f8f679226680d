"""The loss that follows a fine-tuned teacher, whose outputs are stored with the examples (Hinton et al. 2015)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Example


class SoftTargets(NamedTuple):
    """A batch's part of the teacher's outputs. ``targets`` has the shape of the student's scores."""

    targets: mx.array
    weights: mx.array  # the teacher's share of each loss
    temperature: float

    @classmethod
    def of(cls, examples: Sequence[Example], filled: np.ndarray) -> "SoftTargets | None":
        """The rows of the examples' lessons go, in order, where ``filled`` is true. None if there is no teacher."""
        lessons = [example.lesson for example in examples if example.lesson]
        if not lessons:
            return None
        rows = np.concatenate([lesson.targets for lesson in lessons])
        targets = np.zeros((*filled.shape, rows.shape[1]), np.float32)
        weights = np.zeros(filled.shape, np.float32)
        targets[filled] = rows
        weights[filled] = np.repeat([lesson.weight for lesson in lessons], [len(each.targets) for each in lessons])
        return cls(mx.array(targets), mx.array(weights), lessons[0].temperature)

    def mixed(self, hard: mx.array, scores: mx.array, loss: Callable[[mx.array, mx.array], mx.array]) -> mx.array:
        """``hard`` has the losses against the labels, and ``loss(scores, targets)`` gives those against the teacher.

        The square of the temperature keeps the size of the gradient the same at every temperature.
        """
        soft = self.temperature**2 * loss(scores / self.temperature, self.targets)
        return (1 - self.weights) * hard + self.weights * soft
