"""Self-attention within each document of packed rows, and cross-attention to the documents of other rows."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.attention_weights import key_class
from mlx_mlm.ops.block_attention import ScoreOptions, block_attention, block_cross_attention
from mlx_mlm.ops.blocks import columns_of
from mlx_mlm.ops.cached_attention import slot_attention
from mlx_mlm.ops.dispatch import Kernel, Op, Trial, has_backward, sample, trial_of, with_backward, with_gradients
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.layout import CrossLayout, Layout, Selection
from mlx_mlm.ops.metal.flash import HEAD_SIZE, flash_attention
from mlx_mlm.ops.native_attention import native_attention, native_cross_attention
from mlx_mlm.ops.rotary import Theta

_received: ContextVar[list[mx.array] | None] = ContextVar("received", default=None)


def attention(
    projections: Sequence[mx.array],
    layout: Layout,
    *,
    heads: int,
    selection: Selection | None = None,
    radius: int | None = None,
    theta: Theta | None = None,
    dropout: Dropout | None = None,
    scale: float | None = None,
    causal: bool = False,
    bias: mx.array | None = None,
) -> mx.array:
    """Self-attention within each document. The result is (queries, width).

    ``projections`` are one to three arrays whose columns, side by side, are queries, keys and values; a fused
    projection need not be split. Each has one row per token. With a ``selection``, the queries are a separate array
    with one row per slot, and ``dropout`` has one seed per slot. A query attends to keys at most ``radius`` positions
    away and, if ``causal``, to no later key. ``theta`` is the base of rotary positions. ``scale`` replaces
    1 / sqrt(head size). ``bias`` is (heads, 2 * reach + 1). Its entry ``reach + distance`` is added to the score,
    where the distance is the key's position minus the query's, clipped to the reach. The layout's pattern
    (:meth:`Layout.with_ranks`) hides further keys.
    """
    if bias is not None and (bias.ndim != 2 or bias.shape[0] != heads or bias.shape[1] % 2 == 0):
        raise ValueError(f"The bias must have shape ({heads}, 2 * reach + 1), not {bias.shape}")
    if layout.cache is not None:
        cached = layout.cache.attend(
            projections, layout, heads=heads, radius=radius, theta=theta, scale=scale, bias=bias
        )
        if cached is not None:
            return cached
    if causal and scale is None and bias is None and layout.key_ends is None:
        # As a pattern, it can go to the flash kernels.
        layout, causal = layout._replace(key_ends=mx.arange(1, layout.starts.size + 1)), False
    table = None if bias is None else bias.astype(mx.float32)
    scoring = ScoreOptions(scale, causal, None if bias is None else _bias, table)
    if layout.key_ends is not None and radius is None and theta is None and bias is None:
        layout = layout._replace(limit=None)  # Nothing here reads given positions, so the flash kernels can serve.

    def attend(projections: Sequence[mx.array]) -> mx.array:
        if scale is None and not causal and bias is None and layout.limit is None:
            return _op(projections, layout, heads, selection, radius, theta, dropout)
        return _general(projections, layout, heads, selection, radius, theta, dropout, scoring)

    return maybe_record(attend, projections, heads, selection)


def cross_attention(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    cross_layout: CrossLayout | mx.array,
    *,
    heads: int,
    scale: float | None = None,
    dropout: Dropout | None = None,
) -> mx.array:
    """Attention from each query to its source document. The result is (queries, width), with zeros for padding.

    While text is written, the keys and values lie in slots, and a ``slot_mask`` takes the place of the layout.
    """
    if isinstance(cross_layout, mx.array):
        return slot_attention(queries, keys, values, cross_layout, heads=heads, scale=scale)
    return _cross([queries, keys, values], cross_layout, heads, scale, dropout)


@contextmanager
def attention_received() -> Iterator[list[mx.array]]:
    """Collect an array (tokens,) from each self-attention: each key's weight, summed over queries, mean over heads.

    For inference, without a selection and outside ``mx.compile``.
    """
    layers: list[mx.array] = []
    previous = _received.set(layers)
    try:
        yield layers
    finally:
        _received.reset(previous)


def maybe_record(
    attend: Callable[[Sequence[mx.array]], mx.array],
    projections: Sequence[mx.array],
    heads: int,
    selection: Selection | None,
) -> mx.array:
    """``attend(projections)``, a self-attention. Inside :func:`attention_received`, its weights are recorded."""
    if (layers := _received.get()) is None:
        return attend(projections)
    if selection is not None:
        raise ValueError("The attention that tokens receive needs every query, and so no selection")
    # The weight that a key receives is the gradient of the results' sum with respect to its value.
    q, k, v = (each.sliced().astype(mx.float32) for each in columns_of(projections))
    with with_backward():
        (result,), (weights,) = mx.vjp(lambda v: attend([q, k, v]), [v], [mx.ones_like(q)])
    layers.append(weights[:, :: v.shape[1] // heads].mean(axis=1))
    return result.astype(projections[0].dtype)


def _bias(_q: mx.array, _k: mx.array, table: mx.array, distances: mx.array) -> mx.array:
    reach = table.shape[1] // 2
    return table.T[mx.clip(distances, -reach, reach) + reach].transpose(0, 3, 1, 2)


def small_case() -> tuple[Layout, Selection, Dropout]:
    """24 tokens and 8 queries, for self-checks."""
    layout = Layout.of(np.array([[0] * 7 + [1] * 4 + [-1], [0] * 12]))
    selection = Selection.of(np.arange(24).reshape(2, 12) % 3 == 1)
    return layout, selection, Dropout(1, 0.2, mx.arange(8, dtype=mx.uint32))


def _causal(layout: Layout) -> Layout:
    places = np.array(layout.offsets).reshape(layout.rows, layout.length)
    return layout.with_ranks(places, places)


def _shuffled(layout: Layout) -> Layout:
    """A pattern that needs ranks. Some queries do not see themselves, and all see their document's first token."""
    places = np.array(layout.offsets).reshape(layout.rows, layout.length)
    return layout.with_ranks(places * 5 % 7, places * 5 % 7 + places % 2)


def _self_check(function: Any) -> list[mx.array]:
    layout, selection, drop = small_case()
    arrays = sample(8, 16), sample(24, 32)
    layouts = layout, _causal(layout), _shuffled(layout)

    def attend(drop: Dropout | None, *arrays: mx.array) -> mx.array:
        return mx.concatenate([function(arrays, each, 2, selection, 3, 100.0, drop) for each in layouts])

    with dispatch.forward_only():
        inferred = attend(None, *arrays)
    return [inferred, *with_gradients(functools.partial(attend, drop), *arrays)]


def _self_check_general(function: Any) -> list[mx.array]:
    layout, selection, drop = small_case()
    steps = np.arange(24).reshape(2, 12) % 3
    spaced = _shuffled(layout).with_positions(steps.cumsum(axis=1), (steps == 0).astype(int))

    def both(q: mx.array, kv: mx.array, bias: mx.array) -> mx.array:
        causal = function([q, kv], layout, 2, selection, None, None, drop, ScoreOptions(0.5, True, _bias, bias))
        return causal + function([q, kv], spaced, 2, selection, 3, 100.0, drop, ScoreOptions(None, False, _bias, bias))

    return with_gradients(both, sample(8, 16), sample(24, 32), sample(2, 5))


def _self_check_cross(function: Any) -> list[mx.array]:
    layout = CrossLayout.of(np.array([[0, 1, 1, -1], [0] * 4]), np.array([[0, 0, 0, 1, 1, -1], [0] * 4 + [1] * 2]))
    drop = Dropout(1, 0.2, mx.arange(8, dtype=mx.uint32))
    return with_gradients(
        lambda *arrays: function(arrays, layout, 2, 0.5, drop), sample(8, 16), sample(12, 16), sample(12, 16)[::-1]
    )


class _Class(NamedTuple):
    dtype: mx.Dtype
    keys: int  # about how many keys a block of the reference reads
    window: bool
    rotary: bool
    dropout: bool
    backward: bool
    pattern: bool = False
    ranks: bool = False  # the pattern needs them


def _classify(
    projections: Sequence[mx.array],
    layout: Layout,
    heads: int,
    _selection: Selection | None,
    radius: int | None,
    theta: Theta | None,
    dropout: Dropout | None,
) -> _Class | None:
    # With under 8 queries, MLX would build a variant of the kernel that was not checked.
    if columns_of(projections)[0].width != heads * HEAD_SIZE or min(map(len, projections)) < 8:
        return None
    if not dispatch.worth_a_kernel(len(projections[-1])):
        return None
    window = radius is not None and radius < layout.longest - 1
    keys = key_class(2 * radius if radius is not None and window else layout.longest)
    kind = _Class(projections[0].dtype, keys, window, theta is not None, dropout is not None, has_backward())
    return kind._replace(pattern=layout.key_ends is not None, ranks=layout.ranks is not None)


def _trial(kind: _Class, full_size: bool) -> Trial:
    if full_size:  # Rows of 2,048 tokens in all. Windows slide over one document; other rows hold two.
        length, heads, radius = 2048 if kind.window else 256 if kind.keys < 256 else kind.keys, 12, kind.keys // 3
        documents = np.tile(np.arange(length) > (length if kind.window else 0.7 * length), (2048 // length, 1))
    else:
        heads, radius, documents = 2, 21, np.array([[0] * 41 + [1] * 3 + [-1], [0] * 45])
    layout, width = Layout.of(documents.astype(int)), heads * HEAD_SIZE
    if kind.pattern:
        layout = _shuffled(layout) if kind.ranks else _causal(layout)
    selection = None if full_size else Selection.of(np.arange(documents.size).reshape(documents.shape) % 7 > 3)
    noise = mx.arange(documents.size, dtype=mx.uint32)

    def attend(function: Any, projections: list[mx.array], selection: Selection | None) -> mx.array:
        drop = Dropout(1, 0.1, noise if selection is None else noise[selection.index]) if kind.dropout else None
        theta = 1e4 if kind.rotary else None
        return function(projections, layout, heads, selection, radius if kind.window else None, theta, drop)

    def apply(function: Any, qkv: mx.array, *separate: mx.array) -> mx.array:
        result = attend(function, [qkv], None)
        return result if selection is None else mx.concatenate([result, attend(function, list(separate), selection)])

    shapes, queries = [(documents.size, 3 * width)], documents.size
    if selection is not None:
        shapes += [(selection.index.size, width), (documents.size, 2 * width)]
        queries += selection.index.size
    cotangent = sample(queries, width, dtype=kind.dtype) if kind.backward else None
    return trial_of(apply, [sample(*shape, dtype=kind.dtype) for shape in shapes], cotangent)


def _default_classes(dtype: mx.Dtype) -> list[_Class]:
    """ModernBERT's global and sliding layers, and BERT's."""
    rotary = _Class(dtype, 512, window=False, rotary=True, dropout=False, backward=True)
    return [rotary, rotary._replace(keys=192, window=True), rotary._replace(rotary=False, dropout=True)]


_flash = Kernel(flash_attention, _trial, _default_classes, _classify)
# One native kernel serves all three, but as separate ops, a model runs only the self-checks that it needs.
_op = Op("attention", block_attention, _self_check, native=native_attention, metal=_flash)
_general = Op("general_attention", block_attention, _self_check_general, native=native_attention)
_cross = Op("cross_attention", block_cross_attention, _self_check_cross, native=native_cross_attention)
