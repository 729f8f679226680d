"""What objectives share that add a loss of their own to masked language modelling."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.mlm import MaskedLanguageModelling
from mlx_mlm.ops.layout import Selection


def in_slots(values: np.ndarray, capacity: int) -> mx.array:
    """Whole numbers as int32 and anything else as float32, followed by zeros up to ``capacity``."""
    dtype = np.int32 if values.dtype.kind in "iu" else np.float32
    return mx.array(np.pad(values, (0, capacity - len(values))).astype(dtype))


def selecting(inputs: Inputs, wanted: np.ndarray, capacity: int, width: int) -> tuple[Inputs, np.ndarray]:
    """Inputs that select ``wanted`` (rows, length) instead, and (tokens,) the slot of each wanted token."""
    selection = Selection.of(wanted, min(capacity, wanted.size), min(width, wanted.shape[1]))
    return inputs._replace(selection=selection), np.cumsum(wanted) - 1


class WithSecondLoss(MaskedLanguageModelling):
    """The sums are "mlm" and "correct", and ``second`` and "second correct". Both losses weigh the same."""

    def __init__(self, *arguments: Any, second: str, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.second = second
        self.weights = {"mlm": 1.0, second: 1.0}

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        metrics = {"loss": 0.0}
        for name, hits, prefix in (("mlm", "correct", ""), (self.second, "second correct", f"{self.second}_")):
            if count := counts.get(name):
                metrics["loss"] += sums[name] / count
                metrics |= {f"{name}_loss": sums[name] / count, f"{prefix}accuracy": sums[hits] / count}
        return metrics
