"""The matrix product of a linear layer."""

from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import blas, native
from mlx_mlm.ops.dispatch import Op, forward_only, is_forward_only, rounded_products, sample, warn_once, with_gradients
from mlx_mlm.ops.gradients import custom_function, delay_until
from mlx_mlm.ops.matrices import native_product, product_dtype


def linear(x: mx.array, weight: mx.array, bias: mx.array | None = None, *, frozen: bool = False) -> mx.array:
    """``x`` (rows, inputs) times ``weight`` (outputs, inputs) transposed, plus ``bias``, in the dtype of ``x``.

    ``frozen`` says that the weight's gradient is not wanted, so that nothing waits for it.
    """
    if _op.choice().path == "reference" and blas.problem:
        warn_once(blas.problem)
    return _op(x, weight, bias, frozen)


def weighted_sums(weights: mx.array, x: mx.array) -> mx.array:
    """``weights @ x``. In inference the native kernel does it, since OpenBLAS's own threads would go on spinning."""
    if is_forward_only() and weights.dtype == x.dtype == mx.float32 and _op.choice().path == "native":
        with rounded_products(False):
            return product(weights, x, False, False)
    return weights @ x


def plain_linear(x: mx.array, weight: mx.array, bias: mx.array | None, frozen: bool = False) -> mx.array:
    """The reference."""
    dtype = product_dtype(x)
    wide, weight = x.astype(dtype), weight.astype(dtype).T
    return (wide @ weight if bias is None else mx.addmm(bias.astype(dtype), wide, weight)).astype(x.dtype)


def product(a: mx.array, b: mx.array, transpose_a: bool, transpose_b: bool) -> mx.array:
    """The native kernel's product of two float32 matrices, either of which may be transposed."""
    shape = (a.shape[transpose_a], b.shape[not transpose_b])
    return native.run("product", [a, b, None], [shape], [transpose_a, transpose_b])[0]


def _native(x: mx.array, weight: mx.array, bias: mx.array | None, frozen: bool) -> mx.array:
    @custom_function
    def forward(x: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        return native_product(x, weight, bias[0] if bias else None, transposed=True)

    @forward.vjp
    def _(primals: Any, dy: mx.array, _output: mx.array) -> list[mx.array]:
        x, weight, *bias = primals
        grads = [product(dy, x, True, False).astype(weight.dtype)]
        grads += [native.run("column_sums", [dy], [b.shape])[0] for b in bias]
        # Otherwise MLX delays the weights' gradients, and so keeps every x and dy in memory.
        return [*delay_until([native_product(dy, weight, None, transposed=False)], [] if frozen else grads), *grads]

    return forward(x.astype(mx.float32), weight, *native.as_float32(bias)).astype(x.dtype)


def _self_check(function: Any) -> list[mx.array]:
    results = with_gradients(lambda *arrays: function(*arrays, False), sample(5, 19), sample(7, 19), sample(7))
    with rounded_products():  # Small whole numbers are exact in bfloat16.
        results.append(function(sample(7, 19).round(), sample(21, 19).round(), sample(21), False))
    halves = (sample(7, 20).astype(dtype) for dtype in (mx.float16, mx.bfloat16))
    with forward_only():
        results.append(function(sample(7, 19), sample(66, 19), sample(66), False))
    return [*results, *(function(sample(5, 20), weight, None, False) for weight in halves)]


_op = Op("linear", plain_linear, _self_check, native=_native)
