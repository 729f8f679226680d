"""Layer normalisation."""

from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import custom_function


def layer_norm(x: mx.array, weight: mx.array, bias: mx.array | None, eps: float) -> mx.array:
    """Normalise each row of ``x`` (rows, width). The arithmetic and the result are float32."""
    return _op(eps, *native.widened(x, weight, bias))


def _reference(eps: float, x: mx.array, weight: mx.array, bias: mx.array | None = None) -> mx.array:
    return mx.fast.layer_norm(x, weight, bias, eps)


def _native(eps: float, *arrays: mx.array) -> mx.array:
    @custom_function
    def forward(x: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        return native.run("layer_norm", [x, weight, bias[0] if bias else None], [x.shape], [eps])[0]

    @forward.vjp
    def _(primals: Any, dy: mx.array, _output: mx.array) -> list[mx.array]:
        shapes = [array.shape for array in primals]
        return native.run("layer_norm_backward", [dy, *primals[:2]], shapes, [eps], overwrite=1)

    return forward(*arrays)


def _exercise(function: Any) -> list[mx.array]:
    return with_gradients(lambda *arrays: function(1e-5, *arrays), sample(5, 19), sample(19), sample(19) * 0.5)


_op = Op("layer_norm", _reference, _exercise, native=_native)
