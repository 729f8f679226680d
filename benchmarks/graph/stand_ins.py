"""Stand-ins for the functions of ``mx.fast``, which on a CPU build another graph than on Metal."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import mlx.core as mx

from .graph import Arrays, StandIn, add_node
from .kernel_flops import FLOPS

FUSED_HEAD_SIZES = (64, 72, 80, 96, 128, 192, 256)
ATTENTION_TILE = 32  # queries that share their range of keys

_unfused_attention = mx.fast.scaled_dot_product_attention
_gradient_depth = 0


def _norm(primitive: str, eps: float, *arrays: mx.array | None) -> mx.array:
    def gradient(inputs: Arrays, cotangents: Arrays, _outputs: Arrays) -> Arrays:
        return add_node(StandIn(f"{primitive}VJP"), [*inputs, *cotangents], inputs, f"{eps}")

    present = [array for array in arrays if array is not None]
    dtype = functools.reduce(mx.add, present).dtype
    inputs = [array.astype(dtype) for array in present]
    return add_node(StandIn(primitive, gradient=gradient), inputs, inputs[:1], f"{eps}")[0]


def layer_norm(x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float) -> mx.array:
    return _norm("LayerNorm", eps, x, weight, bias)


def rms_norm(x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
    return _norm("RMSNorm", eps, x, weight)


def rope(x: mx.array, dims: int, **options: Any) -> mx.array:
    """Its gradient is the same kernel, turning the other way."""
    numbers = {name: value for name, value in options.items() if not isinstance(value, mx.array)}

    def turn(inputs: Arrays, *, forward: bool) -> Arrays:
        def gradient(inputs: Arrays, cotangents: Arrays, _outputs: Arrays) -> Arrays:
            return [*turn([*cotangents, *inputs[1:]], forward=not forward), *map(mx.zeros_like, inputs[1:])]

        return add_node(StandIn("RoPE", gradient=gradient), inputs, inputs[:1], f"{dims}, {numbers}, {forward}")

    return turn([x, *(value for name, value in options.items() if name not in numbers)], forward=True)[0]


def _blocked_gradient(inputs: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    """Metal's backward pass for attention with no mask: five ordinary products, and three small kernels."""
    (q, k, v), slopes = inputs, cotangents[0]
    totals = add_node(StandIn("Sum", "row totals for attention"), [slopes, outputs[0]], [outputs[1]])[0]
    scores = q @ k.swapaxes(-1, -2)
    weights = add_node(StandIn("AttentionWeights"), [scores, outputs[1]], [scores])[0]
    score_slopes = add_node(StandIn("AttentionSlopes"), [weights, slopes @ v.swapaxes(-1, -2), totals], [scores])[0]
    return [score_slopes @ k, score_slopes.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ slopes]


def scaled_dot_product_attention(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    *,
    scale: float,
    mask: str | mx.array | None = None,
    window_size: int = -1,
    force_fused: bool = False,
) -> mx.array:
    """Under a gradient, an array mask or a window is fused only by force, and its gradient is then the unfused one."""
    masks = [mask] if isinstance(mask, mx.array) else []
    causal, restricted = isinstance(mask, str), bool(masks) or window_size > 0
    fusable = q.shape[-1] == v.shape[-1] and q.shape[-1] in FUSED_HEAD_SIZES

    def unfused(q: mx.array, k: mx.array, v: mx.array) -> mx.array:
        return _unfused_attention(q, k, v, scale=scale, mask=mask, window_size=window_size)

    def unfused_gradient(inputs: Arrays, cotangents: Arrays, _outputs: Arrays) -> Arrays:
        return [*mx.vjp(unfused, inputs[:3], cotangents)[1], *map(mx.zeros_like, inputs[3:])]

    def flops(inputs: Arrays) -> float:
        """An array mask skips no tile."""
        keys: float = inputs[1].shape[2]
        if window_size > 0:
            keys = min(keys, 2 * (window_size - 1) + ATTENTION_TILE)
        return 4 * math.prod(inputs[0].shape) * (keys / 2 if causal else keys)

    if force_fused and not fusable:
        raise ValueError(f"Metal has no fused attention for heads of {q.shape[-1]}.")
    if not fusable or (_gradient_depth and restricted and not force_fused):
        return unfused(q, k, v)
    masks = [each if each.dtype == mx.bool_ else each.astype(q.dtype) for each in masks]
    inputs = [q, k, v, *(mx.broadcast_to(each, (*q.shape[:3], k.shape[2])) for each in masks)]
    like = [q, mx.zeros((*q.shape[:3], 1))] if _gradient_depth and not restricted else [q]  # with the log-sum-exp
    stand_in = StandIn("ScaledDotProductAttention", "", flops, unfused_gradient if restricted else _blocked_gradient)
    return add_node(stand_in, inputs, like, f"{scale}, {causal}, {window_size}, {len(masks)}, {len(like)}")[0]


def metal_kernel(
    name: str, input_names: Sequence[str], *_source: Any, ensure_row_contiguous: bool = True, **_options: Any
) -> Callable[..., Arrays]:
    def launch(
        *,
        inputs: Sequence[Any],
        output_shapes: Sequence[Sequence[int]],
        output_dtypes: Sequence[mx.Dtype],
        template: Sequence[tuple[str, Any]] | None = None,
        init_value: float | None = None,
        **_grid: Any,
    ) -> Arrays:
        def flops(arrays: Arrays) -> float:
            if name not in FLOPS:
                return 0
            return FLOPS[name](dict(zip(input_names, arrays, strict=True)), dict(template or ()))

        stand_in = StandIn("CustomKernel", name, flops, None, not ensure_row_contiguous, init_value is not None)
        arrays = [each if isinstance(each, mx.array) else mx.array(each) for each in inputs]
        like = [mx.zeros(shape, dtype) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)]
        return add_node(stand_in, arrays, like)

    return launch


def _under_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    def counted(*arguments: Any, **options: Any) -> Any:
        global _gradient_depth
        _gradient_depth += 1
        try:
            return function(*arguments, **options)
        finally:
            _gradient_depth -= 1

    return counted


def _making_gradients(transform: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arguments, **options: _under_gradient(transform(*arguments, **options))


@contextmanager
def metal_primitives() -> Iterator[None]:
    """Within this, ``mx.fast`` adds the nodes that it would add on Metal. They can be counted, but not evaluated."""
    with ExitStack() as stack:
        for function in (layer_norm, rms_norm, rope, scaled_dot_product_attention, metal_kernel):
            stack.enter_context(patch.object(mx.fast, function.__name__, function))
        # Attention must know whether a gradient is being traced, which MLX does not tell.
        stack.enter_context(patch.object(mx, "vjp", _under_gradient(mx.vjp)))
        for name in ("grad", "value_and_grad"):
            stack.enter_context(patch.object(mx, name, _making_gradients(getattr(mx, name))))
        yield
