"""Linear layers in 8 bits for inference. On a Linux CPU the input is rounded too, and the products are of integers."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample
from mlx_mlm.ops.frozen_linear import frozen_linear
from mlx_mlm.ops.matrices import GROUP_SIZES, Quantized, for_kernels, quantize

Layer = tuple[Quantized, mx.array | None]  # a matrix of 8 bits, and a bias


def integer_linear(x: mx.array, layers: Sequence[Layer]) -> list[mx.array]:
    """``x`` (rows, inputs) times each matrix transposed, plus its bias. There is no gradient.

    Each row is rounded on its own, in the matrices' groups, so that an outlier coarsens only its own group.
    """
    if any((matrix.bits, matrix.shape[1]) != (8, x.shape[1]) for matrix, _ in layers):
        raise ValueError(f"Expected matrices of 8 bits, with {x.shape[1]} columns")
    if len({matrix.group_size for matrix, _ in layers}) > 1:  # The kernel rounds x only once.
        return [_op(x, [layer])[0] for layer in layers]
    return _op(x, layers)


def _reference(x: mx.array, layers: Sequence[Layer]) -> list[mx.array]:
    return [frozen_linear(x, matrix, bias) for matrix, bias in layers]


def _native(x: mx.array, layers: Sequence[Layer]) -> list[mx.array]:
    inputs: list[mx.array | None] = [x.astype(mx.float32)]
    for matrix, bias in layers:
        inputs += [*for_kernels(matrix)[0], None if bias is None else bias.astype(mx.float32)]
    shapes = [(len(x), len(matrix.words)) for matrix, _ in layers]
    return [y.astype(x.dtype) for y in native.run("integer_product", inputs, shapes)]


def _self_check(function: Any) -> list[mx.array]:
    """Every group of x spans exactly 254 steps, so rounding leaves it as it is."""
    levels = np.round(np.array(sample(7, 128)) * 70)
    levels[:, 0::32], levels[:, 1::32] = -127, 127
    x = mx.array(levels.astype(np.float32) / 64 + 0.5)
    layers = [[(quantize(sample(rows, 128), 8, size), sample(rows)) for rows in (3, 66)] for size in GROUP_SIZES]
    return [y for each in layers for y in function(x, each)]


_op = Op("integer_linear", _reference, _self_check, native=_native)
