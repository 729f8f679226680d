"""StableAdamW: AdamW with each tensor's step cut by how far its gradient exceeds what the second moment expects."""

from typing import Any

import mlx.core as mx

from mlx_mlm.ops.adamw import adamw, adamw_factors
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample

_SMALLEST = 1e-37  # A tiny epsilon's square would be zero in float32.


def stable_adamw(
    weight: mx.array, mean: mx.array, square: mx.array, gradient: mx.array, factors: mx.array
) -> list[mx.array]:
    """As :func:`adamw`, with the learning rate divided by max(1, sqrt(mean(g² / max(v, ε²)))) in step and decay."""
    return adamw(weight, mean, square, gradient, _cut(square, gradient, factors))


def _reference(square: mx.array, gradient: mx.array, factors: mx.array) -> mx.array:
    scale, first, second, step_size, correction, eps, shrink = (factors[i] for i in range(7))
    squared = mx.square(gradient * scale)
    expected = (square + second * (squared - square)) * correction * correction
    cut = mx.maximum(1, mx.sqrt(mx.mean(squared / mx.maximum(expected, mx.maximum(eps * eps, _SMALLEST)))))
    return mx.stack([scale, first, second, step_size / cut, correction, eps, 1 - (1 - shrink) / cut])


def _native(square: mx.array, gradient: mx.array, factors: mx.array) -> mx.array:
    return native.run("stable_adamw", [square, gradient, factors], [factors.shape], [_SMALLEST])[0]


def _exercise(function: Any) -> list[mx.array]:
    factors = adamw_factors(step=30, learning_rate=0.5, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2, scale=0.7)
    return [function(size * sample(37, 1)[:, 0].square(), sample(37), factors) for size in (0.01, 100)]


_cut = Op("stable_adamw", _reference, _exercise, native=_native)
