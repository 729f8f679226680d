"""Tools for writing a backward pass by hand."""

from typing import Any

import mlx.core as mx

custom_function: Any = mx.custom_function  # MLX's type stubs say that calling one returns `object`.


def listed(arrays: Any) -> list[mx.array]:
    """MLX hands a vjp one array bare, and several in a sequence."""
    return [arrays] if isinstance(arrays, mx.array) else list(arrays)


def after(arrays: list[mx.array], earlier: list[mx.array]) -> list[mx.array]:
    """``arrays`` unchanged, but not available until ``earlier`` are computed."""
    return listed(mx.depends(arrays, earlier)) if earlier else arrays
