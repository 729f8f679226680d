"""The matrix product of a linear layer."""

from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import blas, native
from mlx_mlm.ops.dispatch import Op, sample, warn_once, with_gradients
from mlx_mlm.ops.gradients import after, custom_function


def linear(x: mx.array, weight: mx.array, bias: mx.array | None = None, *, frozen: bool = False) -> mx.array:
    """``x`` (rows, inputs) times ``weight`` (outputs, inputs) transposed, plus ``bias``, in the dtype of ``x``.

    ``frozen`` says that the weight's gradient is not wanted, so that nothing waits for it.
    """
    if _op.choice().path == "reference" and blas.problem:
        warn_once(blas.problem)
    return _op(x, weight, bias, frozen)


def _reference(x: mx.array, weight: mx.array, bias: mx.array | None, frozen: bool) -> mx.array:
    weight = weight.astype(x.dtype).T
    return x @ weight if bias is None else mx.addmm(bias.astype(x.dtype), x, weight)


def _product(a: mx.array, b: mx.array, bias: mx.array | None, turn_a: bool, turn_b: bool) -> mx.array:
    shape = (a.shape[turn_a], b.shape[not turn_b])
    return native.run("product", [a, b, bias], [shape], [turn_a, turn_b])[0]


def _native(x: mx.array, weight: mx.array, bias: mx.array | None, frozen: bool) -> mx.array:
    @custom_function
    def forward(x: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        return _product(x, weight, bias[0] if bias else None, False, True)

    @forward.vjp
    def _(primals: Any, dy: mx.array, _output: mx.array) -> list[mx.array]:
        x, weight, *bias = primals
        own = [_product(dy, x, None, True, False), *(native.run("column_sums", [dy], [b.shape])[0] for b in bias)]
        # Left to itself, MLX puts off the weights' gradients, and with them the release of every x and dy.
        return [*after([_product(dy, weight, None, False, False)], [] if frozen else own), *own]

    return forward(*native.widened(x, weight, bias)).astype(x.dtype)


def _exercise(function: Any) -> list[mx.array]:
    return with_gradients(lambda *arrays: function(*arrays, False), sample(5, 19), sample(7, 19), sample(7))


_op = Op("linear", _reference, _exercise, native=_native)
