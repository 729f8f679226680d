"""Matrices as they are stored: in 16-bit or 32-bit floats, or quantised in MLX's affine format."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample

BITS = (4, 8)
GROUP_SIZES = (32, 64, 128)
_HALF_CODES = {mx.float16: 16, mx.bfloat16: 17}  # as in narrow.h; a quantised matrix's code is its bits
_FLOAT32_CODE = 32


class Quantized(NamedTuple):
    """Each group of a row's values is ``level * scale + bias``.

    ``words`` is uint32 (rows, columns * bits / 32), and ``scales`` and ``biases`` are (rows, groups).
    """

    words: mx.array
    scales: mx.array
    biases: mx.array
    bits: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.words.shape[0], self.words.shape[1] * 32 // self.bits

    @property
    def dtype(self) -> mx.Dtype:
        return self.scales.dtype

    @property
    def group_size(self) -> int:
        return self.shape[1] // self.scales.shape[1]


Matrix = mx.array | Quantized


def quantize(matrix: mx.array, bits: int, group_size: int) -> Quantized:
    """The levels are chosen in float32; the scales and biases take the dtype of ``matrix``."""
    words, scales, biases = mx.quantize(matrix.astype(mx.float32), group_size, bits)
    return Quantized(words, scales.astype(matrix.dtype), biases.astype(matrix.dtype), bits)


def rows_of(matrix: Matrix, index: slice | mx.array) -> Matrix:
    if isinstance(matrix, Quantized):
        return Quantized(matrix.words[index], matrix.scales[index], matrix.biases[index], matrix.bits)
    return matrix[index]


def dense(matrix: Matrix, dtype: mx.Dtype) -> mx.array:
    """The matrix's values. Only a float32 one is sure to have a gradient."""
    if isinstance(matrix, Quantized) or (dtype == mx.float32 and _packs_in_pairs(matrix)):
        return _op(matrix, dtype)
    return matrix.astype(dtype)


def product_dtype(x: mx.array) -> mx.Dtype:
    """The dtype for products with ``x``. On a Linux CPU only float32 uses BLAS; other dtypes are 30 times slower."""
    return mx.float32 if dispatch.on_linux_cpu() else x.dtype


def matmul(a: mx.array, b: mx.array) -> mx.array:
    """``a @ b`` in the dtype of ``a``."""
    dtype = product_dtype(a)
    return (a.astype(dtype) @ b.astype(dtype)).astype(a.dtype)


def native_product(x: mx.array, matrix: Matrix, bias: mx.array | None, *, transposed: bool) -> mx.array:
    """``x`` times ``matrix``, transposed if ``transposed``, plus ``bias``; no float32 copy of the matrix is kept."""
    if x.shape[1] != matrix.shape[transposed]:  # A kernel would read beyond an array.
        raise ValueError(f"Cannot multiply {x.shape[1]} columns by a matrix of shape {matrix.shape}.")
    shape = (x.shape[0], matrix.shape[not transposed])
    arrays, code = for_kernels(matrix)
    if transposed and dispatch.is_forward_only() and not dispatch.rounds_products():
        return native.run("panel_product", [*arrays, x, bias], [shape], [code])[0]
    if code != _FLOAT32_CODE:
        return native.run("narrow_product", [*arrays, x, bias], [shape], [code, transposed])[0]
    return native.run("product", [x, arrays[0], bias], [shape], [False, transposed])[0]


def _packs_in_pairs(matrix: mx.array) -> bool:
    """The kernels take only 32-bit arrays, so 16-bit values are passed in pairs."""
    return matrix.dtype in _HALF_CODES and matrix.shape[1] % 2 == 0


def for_kernels(matrix: Matrix) -> tuple[list[mx.array | None], int]:
    """The words, scales and biases that a native kernel reads, and the code of their format."""
    if isinstance(matrix, Quantized):
        if matrix.scales.shape != matrix.biases.shape or len(matrix.scales) != len(matrix.words):
            raise ValueError(f"Expected scales and biases for {len(matrix.words)} rows, got {matrix.scales.shape}.")
        return [matrix.words, *native.as_float32(matrix.scales, matrix.biases)], matrix.bits
    if _packs_in_pairs(matrix):
        return [matrix.view(mx.uint32), None, None], _HALF_CODES[matrix.dtype]
    return [matrix.astype(mx.float32), None, None], _FLOAT32_CODE


def _reference(matrix: Matrix, dtype: mx.Dtype) -> mx.array:
    if not isinstance(matrix, Quantized):
        return matrix.astype(dtype)
    scales, biases = native.as_float32(matrix.scales, matrix.biases)
    if dispatch.backend() != "native":
        return mx.dequantize(matrix.words, scales, biases, matrix.group_size, matrix.bits).astype(dtype)
    # On a Linux CPU this takes a third of the time of mx.dequantize.
    levels = matrix.words.view(mx.uint8)
    if matrix.bits == 4:
        pairs = levels.astype(mx.uint16)
        levels = ((pairs | (pairs * 16)) & 0x0F0F).view(mx.uint8)
    groups = levels.reshape(*scales.shape, matrix.group_size).astype(mx.float32)
    return (groups * scales[..., None] + biases[..., None]).reshape(matrix.shape).astype(dtype)


def _native(matrix: Matrix, dtype: mx.Dtype) -> mx.array:
    arrays, code = for_kernels(matrix)
    return native.run("widen", arrays, [matrix.shape], [code])[0].astype(dtype)


def _self_check(function: Any) -> list[mx.array]:
    matrices = [*(quantize(sample(3, 128), bits, 64) for bits in BITS), *map(sample(3, 20).astype, _HALF_CODES)]
    return [function(matrix, mx.float32) for matrix in matrices]


_op = Op("widen", _reference, _self_check, native=_native)
