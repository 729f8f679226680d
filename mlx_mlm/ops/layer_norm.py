"""Layer normalisation, and its simpler RMS form."""

import functools
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Kernel, Op, Trial, has_backward, sample, trial_of, with_gradients, worth_a_kernel
from mlx_mlm.ops.gradients import custom_function
from mlx_mlm.ops.metal import layer_norm as metal


def layer_norm(
    x: mx.array, weight: mx.array, bias: mx.array | None, eps: float, dtype: mx.Dtype = mx.float32
) -> mx.array:
    """Normalise each row of ``x`` (rows, width). The arithmetic is float32, and the result is rounded to ``dtype``."""
    return _op(eps, dtype, *native.as_float32(x, weight, bias))


def rms_norm(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    """As :func:`layer_norm`, but the mean is not subtracted."""
    return _rms(eps, *native.as_float32(x, weight))


def _rms_reference(eps: float, x: mx.array, weight: mx.array) -> mx.array:
    return mx.fast.rms_norm(x, weight, eps)


def _reference(eps: float, dtype: mx.Dtype, x: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
    return mx.fast.layer_norm(x, weight, bias, eps).astype(dtype)


def _native(eps: float, *arrays: mx.array, centred: bool = True) -> mx.array:
    @custom_function
    def forward(x: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        return native.run("layer_norm", [x, weight, bias[0] if bias else None], [x.shape], [eps, centred])[0]

    @forward.vjp
    def _(primals: Any, dy: mx.array, _output: mx.array) -> list[mx.array]:
        shapes = [array.shape for array in primals]
        return native.run("layer_norm_backward", [dy, *primals[:2]], shapes, [eps, centred], overwrite=1)

    return forward(*arrays)


def _native_layer_norm(eps: float, dtype: mx.Dtype, *arrays: mx.array) -> mx.array:
    return _native(eps, *arrays).astype(dtype)


def _self_check(function: Any) -> list[mx.array]:
    return with_gradients(
        lambda *arrays: function(1e-5, mx.float32, *arrays), sample(5, 19), sample(19), sample(19) * 0.5
    )


def _self_check_rms(function: Any) -> list[mx.array]:
    return with_gradients(lambda *arrays: function(1e-5, *arrays), sample(5, 19) + 1, sample(19))


class _Class(NamedTuple):
    dtype: mx.Dtype
    width: int
    biased: bool
    backward: bool


def _classify(_eps: float, dtype: mx.Dtype, x: mx.array, _weight: mx.array, *bias: mx.array) -> _Class | None:
    supported = x.ndim == 2 and x.size and 8 <= x.shape[1] <= metal.MAX_WIDTH and worth_a_kernel(len(x))
    return _Class(dtype, x.shape[1], bool(bias), has_backward()) if supported else None


def _trial(kind: _Class, full_size: bool) -> Trial:
    rows = 4096 if full_size else 37
    arrays = [sample(rows, kind.width) + 1, sample(kind.width), sample(1, kind.width)[0]][: 2 + kind.biased]
    cotangent = sample(rows * kind.width, dtype=kind.dtype).reshape(rows, -1) if kind.backward else None
    return trial_of(lambda function, *arrays: function(1e-2, kind.dtype, *arrays), arrays, cotangent)


def _default_classes(dtype: mx.Dtype) -> list[_Class]:
    return [_Class(dtype, 768, False, True), _Class(mx.float32, 768, True, True)]


_kernel = Kernel(metal.layer_norm, _trial, _default_classes, _classify)
_op = Op("layer_norm", _reference, _self_check, native=_native_layer_norm, metal=_kernel)
_rms = Op("rms_norm", _rms_reference, _self_check_rms, native=functools.partial(_native, centred=False))
