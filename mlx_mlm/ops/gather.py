"""Rows of a table."""

from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import custom_function


def gather(table: mx.array, index: mx.array) -> mx.array:
    """``table[index]``, for a (rows, width) table and a flat int32 index.

    The gradient is summed in the table's dtype, so a table that is trained must be float32.
    """
    return _op(table, index)


def _reference(table: mx.array, index: mx.array) -> mx.array:
    return table[index]


def _native(table: mx.array, index: mx.array) -> mx.array:
    if table.dtype != mx.float32:  # Casting the whole table would cost more than the kernel saves.
        return table[index]

    @custom_function
    def forward(table: mx.array) -> mx.array:
        return native.run("gather", [table, index], [(index.size, table.shape[1])])[0]

    @forward.vjp
    def _(table: mx.array, dy: mx.array, _output: mx.array) -> mx.array:
        return native.run("gather_backward", [dy, index], [table.shape])[0]

    return forward(table)


def _self_check(function: Any) -> list[mx.array]:
    return with_gradients(lambda table: function(table, mx.array([3, 0, 3, 4])), sample(6, 19))


_op = Op("gather", _reference, _self_check, native=_native)
