"""The two passes of an optimizer step: one for the norm of the gradients, one for the update."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample


def global_norm(gradients: Sequence[mx.array]) -> mx.array:
    """The L2 norm of all the float32 gradients together."""
    return _norm(gradients)


def adamw_factors(
    *, step: int, learning_rate: float, betas: tuple[float, float], eps: float, weight_decay: float, scale: float
) -> mx.array:
    """Every number that changes between steps, in one array, so that no step compiles a new graph.

    ``step`` counts from 1. ``scale`` multiplies the gradients, so normalising and clipping need no extra pass.
    """
    first, second = betas
    step_size, correction = learning_rate / (1 - first**step), (1 - second**step) ** -0.5
    return mx.array([scale, 1 - first, 1 - second, step_size, correction, eps, 1 - learning_rate * weight_decay])


def adamw(weight: mx.array, mean: mx.array, square: mx.array, gradient: mx.array, factors: mx.array) -> list[mx.array]:
    """The new weight and its two moments, as PyTorch's AdamW computes them. Everything is float32."""
    return _update(weight, mean, square, gradient, factors)


def _reference_norm(gradients: Sequence[mx.array]) -> mx.array:
    # An inner product reads a gradient once, where squaring it first would write a copy and read that too.
    return mx.sqrt(mx.stack([mx.inner(g.reshape(-1), g.reshape(-1)) for g in gradients]).sum())


def _native_norm(gradients: Sequence[mx.array]) -> mx.array:
    return native.run("global_norm", gradients, [()])[0]


def _reference_update(
    weight: mx.array, mean: mx.array, square: mx.array, gradient: mx.array, factors: mx.array
) -> list[mx.array]:
    scale, first, second, step_size, correction, eps, shrink = (factors[i] for i in range(7))
    gradient = gradient * scale
    mean = mean + first * (gradient - mean)
    square = square + second * (gradient * gradient - square)
    return [weight * shrink - step_size * mean / (mx.sqrt(square) * correction + eps), mean, square]


def _native_update(*arrays: mx.array) -> list[mx.array]:
    return native.run("adamw", arrays, [arrays[0].shape] * 3, overwrite=3)


def _self_check_update(function: Any) -> list[mx.array]:
    factors = adamw_factors(step=3, learning_rate=0.5, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2, scale=0.7)
    return function(sample(37), sample(1, 37)[0], sample(37, 1)[:, 0].square(), sample(1, 1, 37)[0, 0], factors)


_norm = Op("global_norm", _reference_norm, lambda norm: [norm([sample(5, 19), sample(3)])], native=_native_norm)
_update = Op("adamw", _reference_update, _self_check_update, native=_native_update)


_MIN_DENOMINATOR = 1e-37  # A tiny epsilon's square would be zero in float32.


def stable_adamw(
    weight: mx.array, mean: mx.array, square: mx.array, gradient: mx.array, factors: mx.array
) -> list[mx.array]:
    """As :func:`adamw`, with the learning rate divided by max(1, sqrt(mean(g² / max(v, ε²)))) in step and decay."""
    return adamw(weight, mean, square, gradient, _stable_factors(square, gradient, factors))


def _reference_stable(square: mx.array, gradient: mx.array, factors: mx.array) -> mx.array:
    scale, first, second, step_size, correction, eps, shrink = (factors[i] for i in range(7))
    squared = mx.square(gradient * scale)
    expected = (square + second * (squared - square)) * correction * correction
    divisor = mx.maximum(1, mx.sqrt(mx.mean(squared / mx.maximum(expected, mx.maximum(eps * eps, _MIN_DENOMINATOR)))))
    return mx.stack([scale, first, second, step_size / divisor, correction, eps, 1 - (1 - shrink) / divisor])


def _native_stable(square: mx.array, gradient: mx.array, factors: mx.array) -> mx.array:
    return native.run("stable_adamw", [square, gradient, factors], [factors.shape], [_MIN_DENOMINATOR])[0]


def _self_check_stable(function: Any) -> list[mx.array]:
    factors = adamw_factors(step=30, learning_rate=0.5, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2, scale=0.7)
    return [function(size * sample(37, 1)[:, 0].square(), sample(37), factors) for size in (0.01, 100)]


_stable_factors = Op("stable_adamw", _reference_stable, _self_check_stable, native=_native_stable)
