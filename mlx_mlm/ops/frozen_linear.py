"""A linear layer whose matrix is not trained: it may be quantised, and may have a low-rank update beside it."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import as_list, checkpoint, custom_function, delay_until
from mlx_mlm.ops.linear import plain_linear, product
from mlx_mlm.ops.matrices import BITS, Matrix, Quantized, dense, native_product, product_dtype, quantize


class LowRank(NamedTuple):
    """The update ``scale * b @ a``, with ``a`` (rank, inputs) and ``b`` (outputs, rank)."""

    a: mx.array
    b: mx.array
    scale: float


def frozen_linear(x: mx.array, matrix: Matrix, bias: mx.array | None = None, update: LowRank | None = None) -> mx.array:
    """``x`` (rows, inputs) times ``matrix + update`` transposed, plus ``bias``, in the dtype of ``x``.

    Everything but ``matrix`` has a gradient.
    """
    factors = [] if update is None else [update.a, update.b * update.scale]
    return _op(x, matrix, bias, *factors)


def _reference(x: mx.array, matrix: Matrix, bias: mx.array | None, *factors: mx.array) -> mx.array:
    dtype, x = x.dtype, x.astype(product_dtype(x))
    if isinstance(matrix, Quantized):
        y = _dequantizing_product(x, matrix) if dispatch.backend() == "native" else _quantized_product(x, matrix)
        y = y if bias is None else y + bias.astype(x.dtype)
    else:
        y = plain_linear(x, mx.stop_gradient(matrix), bias)
    if factors:
        a, b = (factor.astype(x.dtype) for factor in factors)
        y = mx.addmm(y, x @ a.T, b.T)
    return y.astype(dtype)


def _quantized_product(x: mx.array, matrix: Quantized) -> mx.array:
    scales, biases = matrix.scales.astype(x.dtype), matrix.biases.astype(x.dtype)
    return mx.quantized_matmul(x, matrix.words, scales, biases, group_size=matrix.group_size, bits=matrix.bits)


def _dequantizing_product(x: mx.array, matrix: Quantized) -> mx.array:
    """For a Linux CPU, where mx.quantized_matmul is slower than MLX's slowest BLAS."""

    def dequantize_and_multiply(_: Any, x: mx.array) -> mx.array:
        # Waiting for x, forward and backward, means that one dequantised matrix exists at a time.
        (words,) = delay_until([matrix.words], [mx.stop_gradient(x)])
        return x @ dense(matrix._replace(words=words), x.dtype).T

    return checkpoint(dequantize_and_multiply, [], x)


def _plus_product(c: mx.array, a: mx.array, b: mx.array, *, transposed: bool) -> mx.array:
    return native.run("add_product", [c, a, b], [c.shape], [transposed], overwrite=1)[0]


def _native(x: mx.array, matrix: Matrix, bias: mx.array | None, *factors: mx.array) -> mx.array:
    @custom_function
    def forward(x: mx.array, *rest: mx.array) -> mx.array:
        y = native_product(x, matrix, None if bias is None else rest[-1], transposed=True)
        return _plus_product(y, product(x, rest[0], False, True), rest[1], transposed=True) if factors else y

    @forward.vjp
    def _(primals: Any, dy: mx.array, _output: mx.array) -> list[mx.array]:
        x, *rest = as_list(primals)
        dx = native_product(dy, matrix, None, transposed=False)
        dbias = [] if bias is None else native.run("column_sums", [dy], [bias.shape])
        if not factors:
            return [dx, *dbias]
        a, b = rest[:2]
        dlow = product(dy, b, False, False)
        dfactors = [product(dlow, x, True, False), product(dy, product(x, a, False, True), True, False)]
        # As in linear: x and dy are released only once the factors' gradients are done.
        return [*delay_until([_plus_product(dx, dlow, a, transposed=False)], dfactors), *dfactors, *dbias]

    return forward(*native.as_float32(x, *factors, bias)).astype(x.dtype)


def _self_check(function: Any) -> list[mx.array]:
    def run(matrix: Matrix) -> list[mx.array]:
        arrays = sample(5, 32), sample(7), sample(2, 32), sample(7, 2)
        return with_gradients(lambda x, *rest: function(x, matrix, *rest), *arrays)

    matrices: list[Matrix] = [sample(7, 32), *(quantize(sample(7, 32), bits, 32) for bits in BITS)]
    with dispatch.forward_only():
        results = [function(sample(5, 32), matrix, sample(7)) for matrix in matrices]
    return [*results, *(result for matrix in matrices for result in run(matrix))]


_op = Op("frozen_linear", _reference, _self_check, native=_native)
