"""Activation functions, plain and gated."""

import math
from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import custom_function

# In the order of the switch in cpu/activation.cpp.
_FUNCTIONS = {
    "gelu": lambda x: x * (1 + mx.erf(x * math.sqrt(0.5))) * 0.5,
    "gelu_new": lambda x: x * mx.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x * x * x)),
    "relu": lambda x: mx.maximum(x, 0),
    "silu": lambda x: x * mx.sigmoid(x),
}
_SYNONYMS = {"gelu_pytorch_tanh": "gelu_new", "gelu_fast": "gelu_new", "swish": "silu"}


def activate(x: mx.array, name: str, *, gated: bool = False) -> mx.array:
    """Apply an activation, by its Hugging Face name, to ``x`` (rows, width).

    If ``gated``, apply it to the first half of each row and multiply by the second half.
    """
    return _op(x, _SYNONYMS.get(name, name), gated)


def _reference(x: mx.array, name: str, gated: bool) -> mx.array:
    # In float16 the cube overflows. Under mx.compile the casts are fused away.
    first, *gate = mx.split(x, 2, axis=-1) if gated else [x]
    y = _FUNCTIONS[name](first.astype(mx.float32))
    return (y * gate[0] if gated else y).astype(x.dtype)


def _native(x: mx.array, name: str, gated: bool) -> mx.array:
    numbers = [list(_FUNCTIONS).index(name), gated]

    @custom_function
    def forward(x: mx.array) -> mx.array:
        return native.run("activation", [x], [(x.shape[0], x.shape[1] // (1 + gated))], numbers, overwrite=1)[0]

    @forward.vjp
    def _(x: mx.array, dy: mx.array, _output: mx.array) -> mx.array:
        return native.run("activation_backward", [x, dy], [x.shape], numbers, overwrite=1)[0]

    return forward(*native.widened(x)).astype(x.dtype)


def _exercise(function: Any) -> list[mx.array]:
    def every_kind(x: mx.array) -> mx.array:
        return mx.concatenate([function(x, name, gated) for name in _FUNCTIONS for gated in (False, True)], axis=1)

    return with_gradients(every_kind, sample(2, 38) * 2)


_op = Op("activation", _reference, _exercise, native=_native)
