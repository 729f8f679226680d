"""The sum of a residual connection."""

from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, is_forward_only, sample


def add(x: mx.array, y: mx.array) -> mx.array:
    """``x`` (rows, width) plus ``y``, which has the same shape or is one row."""
    return _op(x, y) if is_forward_only() and x.dtype == y.dtype == mx.float32 else x + y


def _native(x: mx.array, y: mx.array) -> mx.array:
    return native.run("add", [x, y], [x.shape], overwrite=1)[0]


def _self_check(function: Any) -> list[mx.array]:
    return [function(sample(5, 19), sample(rows, 19) * 2) for rows in (1, 5)]


_op = Op("add", mx.add, _self_check, native=_native)
