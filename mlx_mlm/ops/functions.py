"""The exponential, the softmax and the normal distribution, in plain MLX.

A GPU takes MLX's own functions. On a Linux CPU those run one element at a time, so there each is plain arithmetic,
which the compiler vectorises and which is right to 1e-6. On a GPU that would be too long for one fused kernel.
"""

import math

import mlx.core as mx

from mlx_mlm.ops import dispatch


def _as_arithmetic() -> bool:
    return dispatch.on_linux_cpu() and not dispatch.on_gpu()


def exp_minus(x: mx.array) -> mx.array:
    """``exp(-x)``, for float32 ``x`` of at least zero."""
    if not _as_arithmetic():
        return mx.exp(-x)
    # The first eight terms of the series of exp(x / 8), in pairs. They are all positive, so infinity gives zero.
    square = x * x
    a, b, c, d = ((8.0**-n / math.factorial(n)) + x * (8.0 ** -(n + 1) / math.factorial(n + 1)) for n in (0, 2, 4, 6))
    eighth_root = (a + square * b) + (square * square) * (c + square * d)
    return 1 / eighth_root.square().square().square()


def softmax(scores: mx.array) -> mx.array:
    """Along the last axis, with float32 arithmetic."""
    if not _as_arithmetic():
        return mx.softmax(scores, axis=-1, precise=True)
    powers = exp_minus(scores.max(axis=-1, keepdims=True).astype(mx.float32) - scores)
    totals = powers.reshape(-1, powers.shape[-1]) @ mx.ones(powers.shape[-1])  # BLAS adds faster than MLX does.
    return (powers * (1 / totals).reshape(*powers.shape[:-1], 1)).astype(scores.dtype)


def normal_cdf(x: mx.array) -> mx.array:
    if not _as_arithmetic():
        return 0.5 + 0.5 * mx.erf(x * math.sqrt(0.5))
    # Formula 26.2.19 of Abramowitz and Stegun.
    square = x * x
    even = 0.0211410061 + square * (0.0000380036 + square * 0.0000053830)
    odd = 0.0498673470 + square * (0.0032776263 + square * 0.0000488906)
    tail = 0.5 / (1 + (mx.abs(x) * odd + square * even)).square().square().square().square()
    return mx.where(x < 0, tail, 1 - tail)
