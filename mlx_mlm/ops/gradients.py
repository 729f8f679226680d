"""Tools for writing a backward pass by hand, and for recomputing activations in it."""

import functools
from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from mlx_mlm.ops.dispatch import has_backward, is_forward_only, with_backward


class _WithoutGradient(functools.partial[Any]):
    def vjp(self, _function: Callable[..., Any]) -> None:
        """No gradient will be taken."""


def custom_function(function: Callable[..., Any]) -> Any:
    """``mx.custom_function``, which costs more than a small kernel does, unless no gradient will be taken."""
    return _WithoutGradient(function) if is_forward_only() else mx.custom_function(function)


def as_list(arrays: Any) -> list[mx.array]:
    """MLX passes a vjp function a single array as it is, and several arrays as a sequence."""
    return [arrays] if isinstance(arrays, mx.array) else list(arrays)


def delay_until(arrays: list[mx.array], earlier: list[mx.array]) -> list[mx.array]:
    """``arrays`` unchanged, but not available until ``earlier`` are computed."""
    return as_list(mx.depends(arrays, earlier)) if earlier else arrays


def checkpoint(function: Callable[..., Any], parameters: Any, *arrays: mx.array) -> Any:
    """``function(parameters, *arrays)``, an array or a list of them, computed again when its gradient is needed.

    Unlike ``mx.checkpoint``, this also fixes the order of work: nothing is computed again before its cotangent
    exists, and the parameters' gradients are finished before the pass moves on. Otherwise the scheduler is free to
    keep every layer's arrays alive together. The function must draw no random numbers; this project's dropout
    is a pure function of its inputs.
    """
    leaves = list(dict(tree_flatten(parameters)).values())
    count, backward = len(leaves), has_backward()

    def flat(*primals: mx.array) -> Any:
        values = iter(primals[:count])
        return function(tree_map(lambda _: next(values), parameters), *primals[count:])

    wrapped = custom_function(flat)

    @wrapped.vjp
    def _(primals: Any, cotangents: Any, _outputs: Any) -> list[mx.array]:
        primals, cotangents = as_list(primals), as_list(cotangents)
        with with_backward(backward):  # The same paths as in the forward pass.
            gradients = mx.vjp(flat, [*primals[:count], *delay_until(primals[count:], cotangents)], cotangents)[1]
        return [*gradients[:count], *delay_until(gradients[count:], gradients[:count])]

    return wrapped(*leaves, *arrays)
