"""A run's curves, in memory that does not grow with its length."""

import math
from collections import defaultdict
from dataclasses import dataclass

from mlx_mlm.training.run_folder import Record

MOST_POINTS = 400

Point = tuple[float, float]  # a step and a value


@dataclass(slots=True)
class _Bucket:
    count: int = 0
    steps: float = 0.0
    total: float = 0.0
    weight: float = 0.0

    def absorb(self, other: "_Bucket") -> "_Bucket":
        self.count += other.count
        self.steps += other.steps
        self.total += other.total
        self.weight += other.weight
        return self


class Series:
    """Weighted means of ``width`` values in a row. The width doubles whenever there would be too many."""

    def __init__(self) -> None:
        self.buckets: list[_Bucket] = []
        self.width = 1

    def add(self, step: int, value: float, weight: float = 1.0) -> None:
        buckets = self.buckets
        if len(buckets) == MOST_POINTS and buckets[-1].count == self.width:
            buckets[:] = [left.absorb(right) for left, right in zip(buckets[::2], buckets[1::2], strict=True)]
            self.width *= 2
        if not buckets or buckets[-1].count == self.width:
            buckets.append(_Bucket())
        buckets[-1].absorb(_Bucket(1, step, value * weight, weight))

    def points(self, smoothing: int = 0) -> list[Point]:
        """Each point is the mean of its bucket and up to ``smoothing`` on either side."""
        points = []
        for index, bucket in enumerate(self.buckets):
            near = self.buckets[max(0, index - smoothing) : index + smoothing + 1]
            points.append((bucket.steps / bucket.count, sum(b.total for b in near) / sum(b.weight for b in near)))
        return points


class History:
    """``series`` has the columns of metrics.jsonl by name, and ``speed`` in tokens a second."""

    def __init__(self) -> None:
        self.series: defaultdict[str, Series] = defaultdict(Series)
        self.skipped = 0
        self.peak_memory = 0
        self._tokens, self._seconds = 0, 0.0

    def add(self, entry: Record) -> None:
        step = entry["step"]
        self.skipped += bool(entry.get("skipped"))
        self.peak_memory = max(self.peak_memory, entry.get("peak_memory", 0))
        for name, value in entry.items():
            drawn = name in ("loss", "learning_rate", "peak_memory") or name.startswith("eval_")
            if drawn and isinstance(value, int | float) and math.isfinite(value):
                self.series[name].add(step, value)
        if (seconds := entry.get("seconds", 0) - self._seconds) > 0:
            self.series["speed"].add(step, (entry["tokens"] - self._tokens) / seconds, seconds)
            self._tokens, self._seconds = entry["tokens"], entry["seconds"]
