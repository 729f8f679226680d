"""Layer normalisation, and its simpler RMS form."""

import functools
from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import custom_function


def layer_norm(x: mx.array, weight: mx.array, bias: mx.array | None, eps: float) -> mx.array:
    """Normalise each row of ``x`` (rows, width). The arithmetic and the result are float32."""
    return _op(eps, *native.widened(x, weight, bias))


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """As :func:`layer_norm`, but the mean is not subtracted."""
    return _rms(eps, *native.widened(x, weight))


def _rms_reference(eps: float, x: mx.array, weight: mx.array) -> mx.array:
    return mx.fast.rms_norm(x, weight, eps)


def _reference(eps: float, x: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
    return mx.fast.layer_norm(x, weight, bias, eps)


def _native(eps: float, *arrays: mx.array, centred: bool = True) -> mx.array:
    @custom_function
    def forward(x: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        return native.run("layer_norm", [x, weight, bias[0] if bias else None], [x.shape], [eps, centred])[0]

    @forward.vjp
    def _(primals: Any, dy: mx.array, _output: mx.array) -> list[mx.array]:
        shapes = [array.shape for array in primals]
        return native.run("layer_norm_backward", [dy, *primals[:2]], shapes, [eps, centred], overwrite=1)

    return forward(*arrays)


def _exercise(function: Any) -> list[mx.array]:
    return with_gradients(lambda *arrays: function(1e-5, *arrays), sample(5, 19), sample(19), sample(19) * 0.5)


def _exercise_rms(function: Any) -> list[mx.array]:
    return with_gradients(lambda *arrays: function(1e-5, *arrays), sample(5, 19) + 1, sample(19))


_op = Op("layer_norm", _reference, _exercise, native=_native)
_rms = Op("rms_norm", _rms_reference, _exercise_rms, native=functools.partial(_native, centred=False))
