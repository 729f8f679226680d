"""The mean and spread of held-out metrics over the runs of ``finetune --seeds``."""

import math
import statistics
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Spread:
    """One metric over the seeds. ``low`` and ``high`` bound a 95% interval for the mean, by Student's t."""

    values: list[float]
    mean: float
    std: float
    low: float
    high: float

    @classmethod
    def of(cls, values: list[float]) -> "Spread":
        mean, std = statistics.fmean(values), statistics.stdev(values)
        half = _t_quantile(len(values) - 1) * std / math.sqrt(len(values))
        return cls(values, mean, std, mean - half, mean + half)


def _t_quantile(freedom: int) -> float:
    """The 97.5% point of t. If t = sqrt(freedom) * tan(angle), the angle has a density of cos ** (freedom - 1)."""
    angles = np.linspace(0, math.pi / 2, 20_001)
    areas = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, areas / areas[-1], angles[1:]))


def spreads_of(metrics: list[dict[str, float]]) -> dict[str, Spread]:
    """``metrics`` has the held-out metrics of each seed."""
    names = [name for name in metrics[0] if all(name in each for each in metrics)]
    return {name: Spread.of([each[name] for each in metrics]) for name in names}
