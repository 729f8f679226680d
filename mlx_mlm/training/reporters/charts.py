"""Line charts as inline SVG. Their colours come from the page's style sheet."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

from mlx_mlm.training.reporters.history import Point

MOST_DOTS = 30
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 10, 10, 22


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
    """Steps run from 0 to ``last_step``. A chart with an area starts at zero, since the area would mislead if not."""
    lines = [line for line in lines if line.points]
    if not lines:
        return '<p class="empty">Nothing measured yet.</p>'
    (width, height), values = size, [value for line in lines for _, value in line.points]
    levels = ticks(0 if any(line.area for line in lines) else min(values), max(values), max(3, height // 32))
    last_step = max(1, last_step)

    def x(step: float) -> str:
        return f"{_LEFT + step / last_step * (width - _LEFT - _RIGHT):.1f}"

    def y(value: float) -> str:
        return f"{_TOP + (levels[-1] - value) / (levels[-1] - levels[0]) * (height - _TOP - _BOTTOM):.1f}"

    parts = [f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(title)}, by step">']
    for level in levels:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(level)}H{width - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 8}" y="{y(level)}" dy="4" text-anchor="end">{label(level)}</text>')
    for step in ticks(0, last_step, width // 70, smallest=1):
        if step <= last_step:
            parts.append(f'<text x="{x(step)}" y="{height - 4}" text-anchor="middle">{compact(step)}</text>')
    for points, style, dots, area in lines:
        path = " ".join(f"{x(step)},{y(value)}" for step, value in points)
        parts.append(f'<g class="{style}">')
        if area:
            parts.append(f'<polygon points="{x(points[0][0])},{y(0)} {path} {x(points[-1][0])},{y(0)}"/>')
        parts.append(f'<polyline points="{path}"/>')
        if len(points) <= (MOST_DOTS if dots else 1):
            for step, value in points:
                tip = f"<title>Step {step:,.0f}: {label(value)}</title>"
                parts.append(f'<circle cx="{x(step)}" cy="{y(value)}" r="3.5">{tip}</circle>')
        parts.append("</g>")
    return "".join(parts) + "</svg>"
