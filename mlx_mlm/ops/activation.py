"""Activation functions, plain and gated."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Kernel, Op, Trial, sample, trial_of, with_gradients
from mlx_mlm.ops.functions import exp_minus, normal_cdf
from mlx_mlm.ops.gradients import custom_function, delay_until
from mlx_mlm.ops.metal import activation as metal


class _Activation(NamedTuple):
    value: Callable[[mx.array], mx.array]
    derivative: Callable[[mx.array], mx.array]


def _sigmoid_activation(linear: float, cubic: float) -> _Activation:
    """``x * sigmoid(linear * x + cubic * x ** 3)``."""

    def factor(x: mx.array) -> mx.array:
        return mx.sigmoid(x * (linear + cubic * (x * x)) if cubic else x * linear)

    def derivative(x: mx.array) -> mx.array:
        sigmoid = factor(x)
        return sigmoid + (sigmoid * (1 - sigmoid)) * (x * (linear + 3 * cubic * (x * x)))

    return _Activation(lambda x: x * factor(x), derivative)


# In the order of the switches in cpu/activation.cpp and metal/activation.h.
_FUNCTIONS = {
    "gelu": _Activation(
        lambda x: x * normal_cdf(x), lambda x: normal_cdf(x) + (x * (2 * math.pi) ** -0.5) * exp_minus(0.5 * x * x)
    ),
    "gelu_new": _sigmoid_activation(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi)),
    "relu": _Activation(lambda x: mx.maximum(x, 0), lambda x: (x > 0).astype(x.dtype)),
    "silu": _sigmoid_activation(1, 0),
}
SYNONYMS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}


def activate(x: mx.array, name: str, *, gated: bool = False) -> mx.array:
    """Apply an activation, by its Hugging Face name, to ``x`` (rows, width).

    If ``gated``, apply it to the first half of each row and multiply by the second half.
    """
    return _op(x, SYNONYMS.get(name, name), gated)


def _reference(x: mx.array, name: str, gated: bool) -> mx.array:
    value, derivative = _FUNCTIONS[name]

    def halves(x: mx.array) -> list[mx.array]:
        # In float16 the cube overflows. Under mx.compile the casts are fused away.
        return [half.astype(mx.float32) for half in (mx.split(x, 2, axis=-1) if gated else [x])]

    @custom_function
    def forward(x: mx.array) -> mx.array:
        first, *gate = halves(x)
        return (value(first) * gate[0] if gated else value(first)).astype(x.dtype)

    @forward.vjp
    def _(x: mx.array, dy: mx.array, _output: mx.array) -> mx.array:
        # If the compiler shares these steps with the forward pass, it writes their float32 results to memory.
        # Recomputing them is faster on a GPU, and slower on a CPU.
        if dispatch.on_gpu():
            (x,) = delay_until([x], [dy])
        if not gated:
            return (dy * derivative(*halves(x))).astype(x.dtype)
        if not dispatch.on_gpu():
            first, gate = halves(x)
            return mx.concatenate([dy * gate * derivative(first), dy * value(first)], axis=1).astype(x.dtype)
        # Each half of the gradient is one branch, so that one kernel writes both and nothing is concatenated.
        first, gate = halves(x[:, None])
        derivatives = mx.where(mx.array([[True], [False]]), gate * derivative(first), value(first))
        return (dy[:, None] * derivatives).astype(x.dtype).reshape(x.shape)

    return forward(x)


def _native(x: mx.array, name: str, gated: bool) -> mx.array:
    numbers = [list(_FUNCTIONS).index(name), gated]

    @custom_function
    def forward(x: mx.array) -> mx.array:
        return native.run("activation", [x], [(x.shape[0], x.shape[1] // (1 + gated))], numbers, overwrite=1)[0]

    @forward.vjp
    def _(x: mx.array, dy: mx.array, _output: mx.array) -> mx.array:
        return native.run("activation_backward", [x, dy], [x.shape], numbers, overwrite=1)[0]

    return forward(*native.as_float32(x)).astype(x.dtype)


def _self_check(function: Any) -> list[mx.array]:
    def every_activation(x: mx.array) -> mx.array:
        return mx.concatenate([function(x, name, gated) for name in _FUNCTIONS for gated in (False, True)], axis=1)

    return with_gradients(every_activation, sample(2, 38) * 2)


def _metal(x: mx.array, name: str, gated: bool) -> mx.array:
    return metal.activation(x, list(_FUNCTIONS).index(name), gated)


class _Class(NamedTuple):
    dtype: mx.Dtype
    name: str
    gated: bool
    backward: bool


def _classify(x: mx.array, name: str, gated: bool) -> _Class | None:
    supported = x.ndim == 2 and x.size >= 8 and x.shape[1] % (2 * metal.RUN) == 0 and dispatch.worth_a_kernel(len(x))
    return _Class(x.dtype, name, gated, dispatch.has_backward()) if supported else None


def _trial(kind: _Class, full_size: bool) -> Trial:
    rows, width = (4096, 2304) if full_size else (5, 280)
    cotangent = sample(rows, width // 2 if kind.gated else width, dtype=kind.dtype) if kind.backward else None
    x = sample(rows, width, dtype=kind.dtype) * 3
    return trial_of(lambda function, x: function(x, kind.name, kind.gated), [x], cotangent)


def _default_classes(dtype: mx.Dtype) -> list[_Class]:
    return [_Class(dtype, "gelu", gated, True) for gated in (True, False)]


_kernel = Kernel(_metal, _trial, _default_classes, _classify)
_op = Op("activation", _reference, _self_check, native=_native, metal=_kernel)
