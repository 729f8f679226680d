"""From a block's queries and keys to its weights: the mask, the softmax and dropout, forward and backward."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.blocks import Spans
from mlx_mlm.ops.dispatch import Function, Kernel, Op, Trial, has_backward, on_gpu, sample, worth_a_kernel
from mlx_mlm.ops.dropout import Dropout, random_bits
from mlx_mlm.ops.functions import softmax
from mlx_mlm.ops.matrices import matmul, product_dtype
from mlx_mlm.ops.metal.softmax_rows import softmax_rows

FUSED_HEAD_SIZES = (64, 80, 96, 128)
MAX_UNFUSED_QUERIES = 8  # For this many queries or fewer, MLX uses a different kernel, which has other limits.


class BlockInfo(NamedTuple):
    """A block's mask, scale and dropout. The arrays are (spans, queries), and the bounds are token indices."""

    keys: Spans
    low: mx.array  # the first key that each query attends to
    high: mx.array  # one past the last such key
    masked: bool  # whether these bounds exclude any key of the block
    scale: float
    start: mx.array  # the first token of the query's document; dropout counts keys from it
    seeds: mx.array
    dropout: Dropout | None

    def visible(self) -> mx.array | None:
        """(spans, 1, queries, keys); or None if every query sees every key."""
        if not self.masked:
            return None
        keys = self.keys.numbers()[:, None, None, :]
        return (keys >= self.low[:, None, :, None]) & (keys < self.high[:, None, :, None])


class WeightGrad(NamedTuple):
    """The gradient of the weights; and its mean under the softmax, (spans, heads, queries, 1) in float32."""

    weights: mx.array
    mean: mx.array


def weights_for(dtype: mx.Dtype, tokens: int, keys: int, dropout: bool) -> Function:
    """The fastest function like :func:`_reference`, for this number of ``tokens``, and of ``keys`` in a block."""
    shape_class = _WeightsClass(dtype, key_class(keys), dropout, has_backward())
    return _weights.choice(shape_class if worth_a_kernel(tokens) else None).function


def fused_for(dtype: mx.Dtype, keys: int, head_size: int, masked: bool) -> Function | None:
    """MLX's fused attention as ``f(q, k, v, info)``; None if it does not apply or is slower. It has no dropout."""
    if head_size not in FUSED_HEAD_SIZES or not on_gpu():
        return None
    if not has_backward():  # Then MLX takes the kernel by itself.
        return _fused_by_mlx
    choice = _fused.choice(_FusedClass(dtype, key_class(keys), head_size, masked))
    return choice.function if choice.path == "metal" else None


def key_class(keys: int) -> int:
    """Round to one of the three numbers of keys that kernels are raced on."""
    return 192 if keys <= 320 else 512 if keys <= 1024 else 2048


def _scores(q: mx.array, k: mx.array, scale: float, added: mx.array | None) -> mx.array:
    """``scale * q @ k.T + added``, in one product."""
    dtype = product_dtype(q)
    added = mx.zeros((), dtype) if added is None else added.astype(dtype)
    return mx.addmm(added, q.astype(dtype), k.astype(dtype).swapaxes(2, 3), alpha=scale).astype(q.dtype)


def _reference(
    q: mx.array, k: mx.array, info: BlockInfo, added: mx.array | None, grad: WeightGrad | None
) -> list[mx.array]:
    """The weights after dropout, (spans, heads, queries, keys); and given ``grad``, the gradient of ``q @ k.T``.

    ``q`` and ``k`` are (spans, heads, tokens, head size), and ``added`` is added to the scaled scores.
    """
    if (visible := info.visible()) is not None:
        added = mx.where(visible, mx.zeros((), q.dtype) if added is None else added, -mx.inf)
    weights = dropped = softmax(_scores(q, k, info.scale, added))
    if drop := info.dropout:
        seeds = random_bits(info.seeds[:, None, :, None], mx.arange(q.shape[1])[:, None, None])
        kept = drop.kept(seeds, info.keys.numbers()[:, None, None, :], info.start[:, None, :, None])
        dropped = drop.apply(weights, kept)
    if grad is None:
        return [dropped]
    dweights = grad.weights.astype(mx.float32)
    dweights = drop.apply(dweights, kept) if drop else dweights
    # If the weights were cast to float32 here too, the compiler would share that cast and write it to memory.
    return [dropped, weights * ((dweights - grad.mean) * info.scale).astype(q.dtype)]


def _metal(
    q: mx.array, k: mx.array, info: BlockInfo, added: mx.array | None, grad: WeightGrad | None
) -> list[mx.array]:
    return softmax_rows(_scores(q, k, info.scale, added), info, None if grad is None else grad.weights)


def _unfused(q: mx.array, k: mx.array, v: mx.array, info: BlockInfo) -> mx.array:
    return matmul(weights_for(q.dtype, len(k) * k.shape[2], k.shape[2], False)(q, k, info, None, None)[0], v)


def _fused_by_mlx(q: mx.array, k: mx.array, v: mx.array, info: BlockInfo, *, force: bool = False) -> mx.array:
    wide = [array.astype(product_dtype(q)) for array in (q, k, v)]
    result = mx.fast.scaled_dot_product_attention(*wide, scale=info.scale, mask=info.visible(), force_fused=force)
    return result.astype(q.dtype)


def _force_fused(q: mx.array, k: mx.array, v: mx.array, info: BlockInfo) -> mx.array:
    # While a gradient is traced, MLX takes a mask only if it need not prepare for its own backward kernel.
    with mx.config.scoped_update(MLX_SDPA_VJP_FALLBACK=1):
        return _fused_by_mlx(q, k, v, info, force=True)


class _WeightsClass(NamedTuple):
    dtype: mx.Dtype
    keys: int
    dropout: bool
    backward: bool


class _FusedClass(NamedTuple):
    dtype: mx.Dtype
    keys: int
    head: int
    masked: bool
    backward: bool = True


def _case(kind: Any, head_size: int, full_size: bool) -> tuple[list[mx.array], BlockInfo]:
    """Queries, keys, values, and a mask that lets each query attend to half of the keys."""
    spans, heads, queries, keys = (4096 // kind.keys, 12, 128, kind.keys) if full_size else (2, 2, 13, 70)
    arrays = [sample(spans, heads, count, head_size, dtype=kind.dtype) for count in (queries, keys, keys)]
    low = 3 + mx.arange(spans)[:, None] * keys + mx.arange(queries) * keys // (2 * queries)
    seeds = mx.arange(spans * queries, dtype=mx.uint32).reshape(spans, queries)
    info = BlockInfo(Spans(3, keys, keys, spans), low, low + keys // 2, True, head_size**-0.5, low - 2, seeds, None)
    return [arrays[0], arrays[1], -arrays[2][:, :, :, ::-1]], info


def _weights_trial(kind: _WeightsClass, full_size: bool) -> Trial:
    (q, k, v), info = _case(kind, 64, full_size)
    dweights = matmul(q, v.swapaxes(2, 3))
    info = info._replace(dropout=Dropout(1, 0.1, info.seeds) if kind.dropout else None)
    mean = (_reference(q, k, info, None, None)[0].astype(mx.float32) * dweights).sum(axis=3, keepdims=True)

    def call(function: Function, q: mx.array, k: mx.array, q_copy: mx.array, *grad: mx.array) -> list[mx.array]:
        # With the same array of queries, the compiler would let the two passes share their scores.
        results = function(q, k, info, None, None)
        if kind.backward:
            results += function(q_copy, k, info, None, WeightGrad(*grad))
        # The self-check's tolerance is for values of about unit size, and these are far smaller.
        return results if full_size else [each * 16 for each in results]

    return Trial(call, [q, k, q * 1, dweights, mean])


def _fused_trial(kind: _FusedClass, full_size: bool) -> Trial:
    arrays, info = _case(kind, kind.head, full_size)
    if not kind.masked:
        first = info.keys.numbers()[:, :1] + mx.zeros_like(info.low)
        info = info._replace(low=first, high=first + info.keys.size, masked=False)

    def call(function: Function, *arrays: mx.array) -> list[mx.array]:
        def forward(*arrays: mx.array) -> mx.array:
            return mx.stop_gradient(function(*arrays, info))

        # Only the forward pass is MLX's, but what it builds depends on whether a gradient is being traced.
        return mx.vjp(forward, list(arrays), [arrays[0]])[0]

    return Trial(call, arrays)


def _default_weights_classes(dtype: mx.Dtype) -> list[_WeightsClass]:
    return [_WeightsClass(dtype, keys, dropout, True) for keys, dropout in ((512, False), (192, False), (512, True))]


def _default_fused_classes(dtype: mx.Dtype) -> list[_FusedClass]:
    return [_FusedClass(dtype, keys, 64, True) for keys in (512, 192)]


_weights = Op("attention_weights", _reference, metal=Kernel(_metal, _weights_trial, _default_weights_classes))
_fused = Op("fused_attention", _unfused, metal=Kernel(_force_fused, _fused_trial, _default_fused_classes))
