"""The report's line charts: series of bounded length, their axes, and the SVG."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jinja2

MAX_POINTS = 400
MAX_DOTS = 30
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 10, 10, 22  # a chart's margins

Point = tuple[float, float]  # a step and a value


@dataclass(slots=True)
class _Bucket:
    count: int = 0
    steps: float = 0.0
    total: float = 0.0
    weight: float = 0.0

    def merge(self, other: "_Bucket") -> "_Bucket":
        self.count += other.count
        self.steps += other.steps
        self.total += other.total
        self.weight += other.weight
        return self


class Series:
    """Weighted means of ``width`` consecutive values. The width doubles whenever there would be too many points."""

    def __init__(self) -> None:
        self.buckets: list[_Bucket] = []
        self.width = 1

    def add(self, step: int, value: float, weight: float = 1.0) -> None:
        buckets = self.buckets
        if len(buckets) == MAX_POINTS and buckets[-1].count == self.width:
            buckets[:] = [left.merge(right) for left, right in zip(buckets[::2], buckets[1::2], strict=True)]
            self.width *= 2
        if not buckets or buckets[-1].count == self.width:
            buckets.append(_Bucket())
        buckets[-1].merge(_Bucket(1, step, value * weight, weight))

    def points(self, smoothing: int = 0) -> list[Point]:
        """Each point is the mean of its bucket and up to ``smoothing`` on either side."""
        points = []
        for index, bucket in enumerate(self.buckets):
            near = self.buckets[max(0, index - smoothing) : index + smoothing + 1]
            points.append((bucket.steps / bucket.count, sum(b.total for b in near) / sum(b.weight for b in near)))
        return points


class Line(NamedTuple):
    points: Sequence[Point]
    style: str  # a class of the style sheet
    dots: bool = False
    area: bool = False


def ticks(low: float, high: float, most: int, smallest: float = 0.0) -> list[float]:
    """Round numbers, evenly spaced and at least ``smallest`` apart, from ``low`` or below to ``high`` or above."""
    span = max(high - low, abs(high) / 100) or 1.0
    power = 10.0 ** math.floor(math.log10(span / most))
    stride = max(smallest, next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * most >= span))
    first = math.floor(low / stride + 1e-9)
    return [number * stride for number in range(first, max(first + 1, math.ceil(high / stride - 1e-9)) + 1)]


def compact(value: float) -> str:
    """A number short enough for an axis."""
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.1e}".replace(".0e", "e").replace("e-0", "e-") if 0 < abs(value) < 0.01 else f"{value:.4g}"


def chart(
    title: str,
    lines: Sequence[Line],
    last_step: float,
    size: tuple[int, int],
    label: Callable[[float], str] = compact,
) -> str:
    """A line chart as SVG, for steps from 0 to ``last_step``. With a filled area, the axis starts at zero."""
    template = template_environment().get_template("chart.html")
    lines = [line for line in lines if line.points]
    if not lines:
        return template.render(lines=lines)
    width, height = size
    values = [value for line in lines for _, value in line.points]
    levels = ticks(0 if any(line.area for line in lines) else min(values), max(values), max(3, height // 32))
    last_step = max(1, last_step)

    def x(step: float) -> str:
        return f"{_LEFT + step / last_step * (width - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (levels[-1] - value) / (levels[-1] - levels[0]) * (height - _TOP - _BOTTOM):.1f}"

    steps = [step for step in ticks(0, last_step, width // 70, smallest=1) if step <= last_step]
    frame = {"width": width, "height": height, "left": _LEFT, "right": width - _RIGHT, "max_dots": MAX_DOTS}
    return template.render(frame, title=title, lines=lines, levels=levels, steps=steps, x=x, y=y, label=label)


@functools.cache
def template_environment() -> jinja2.Environment:
    """For the templates in this package's folder."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        auto_reload=False,
    )
    environment.globals["compact"] = compact
    environment.filters["thousands"] = "{:,.0f}".format
    return environment
