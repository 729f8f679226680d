"""Attention for writing text, in which a few new tokens attend to the cached keys and values of earlier ones.

Keys and values lie in slots: arrays of (slots, groups, width), which are allocated once and written in place. A group
is a prompt with all its beams or samples. A mask says which slots each query sees, so beams share slots, and nothing
is copied when one beam replaces another. With the slots first, Metal's attention kernel reads the arrays as they lie.
"""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.blocks import columns_of
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layout import Layout
from mlx_mlm.ops.matrices import product_dtype
from mlx_mlm.ops.rotary import Theta, rotate, rotation_table, token_rotations


def in_slots(rows: mx.array, index: np.ndarray) -> mx.array:
    """Keys or values in slots, from ``rows`` (tokens, width) and the (slots, groups) ``index`` of each slot's token."""
    flat = mx.array(index.reshape(-1).astype(np.int32))
    return gather(rows.astype(product_dtype(rows)), flat).reshape(*index.shape, -1)


def empty_slots(slots: int, like: mx.array) -> mx.array:
    return mx.zeros((slots, *like.shape[1:]), like.dtype)


def slot_mask(seen: mx.array, like: mx.array, heads: int, terms: mx.array | None = None) -> mx.array:
    """What is added to the scores, from a boolean (groups, queries, slots). Every query must see a slot.

    ``like`` is an array of keys. ``terms`` are (groups, heads, queries, slots).
    """
    mask = mx.where(seen[:, None], 0.0 if terms is None else terms, -mx.inf).astype(like.dtype)
    if len(seen) == 1 or _op.choice().path == "native":
        return mask
    # Otherwise Metal would make this copy in every layer.
    return mx.contiguous(mx.broadcast_to(mask, (len(seen), heads, *seen.shape[1:])))


def slot_attention(
    queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array, *, heads: int, scale: float | None
) -> mx.array:
    """Attention to slots that do not change, such as an encoder's. ``queries`` are (groups * queries, width)."""
    return _op([queries], keys, values, mask, None, None, heads, scale)[-1]


class KeyRecorder:
    """As a layout's ``cache``, it collects the keys and the values of each layer in turn, as (tokens, width)."""

    def __init__(self) -> None:
        self.arrays: list[mx.array] = []

    def attend(
        self, projections: Sequence[mx.array], layout: Layout, *, heads: int, theta: Theta | None, **_: Any
    ) -> None:
        keys, values = (each.sliced() for each in columns_of(projections)[1:])
        if theta is not None:
            keys = rotate(keys, token_rotations(layout, keys.shape[1] // heads, theta))
        self.arrays += keys, values


class KeyCache:
    """As a layout's ``cache``, it does one step's attention. Afterwards ``arrays`` hold the new tokens too.

    ``arrays`` has the keys and the values of each layer in turn. The tokens are numbered group by group, and those of
    each group are written to the slots ``places``. ``distances`` is (groups, queries, slots): the key's position minus
    the query's, and positive for any slot that the query must not see. All layers must have the same bias, or none.
    """

    def __init__(self, arrays: Sequence[mx.array], places: mx.array, distances: mx.array) -> None:
        self.arrays, self._places, self._distances = list(arrays), places, distances
        self._next = 0
        self._masks: dict[int | None, mx.array] = {}
        self._rotations: dict[Theta | None, mx.array | None] = {None: None}

    def layout(self, positions: mx.array, length: int) -> Layout:
        """For new tokens at these ``positions``, which are below ``length``. They need no bounds of documents."""
        return Layout(positions, positions, positions, 1, length, length, whole=False, cache=self)

    def _mask(self, heads: int, radius: int | None, bias: mx.array | None) -> mx.array:
        distances, terms = self._distances, None
        seen = distances <= 0 if radius is None else (distances <= 0) & (distances >= -radius)
        if bias is not None:
            reach = bias.shape[1] // 2
            terms = bias[mx.arange(heads)[:, None, None], mx.clip(distances, -reach, 0)[:, None] + reach]
        return slot_mask(seen, self.arrays[0], heads, terms)

    def attend(
        self,
        projections: Sequence[mx.array],
        layout: Layout,
        *,
        heads: int,
        radius: int | None,
        theta: Theta | None,
        scale: float | None,
        bias: mx.array | None,
    ) -> mx.array:
        if radius not in self._masks:
            self._masks[radius] = self._mask(heads, radius, bias)
        if theta is not None and theta not in self._rotations:
            table = rotation_table(layout.length, self.arrays[0].shape[2] // heads, theta)
            self._rotations[theta] = gather(table, layout.offsets)
        own = slice(self._next, self._next + 2)
        self._next += 2
        context = self._masks[radius], self._places, self._rotations[theta]
        *self.arrays[own], result = _op(projections, *self.arrays[own], *context, heads, scale)
        return result


def _reference(
    projections: Sequence[mx.array],
    keys: mx.array,
    values: mx.array,
    mask: mx.array,
    places: mx.array | None,
    rotations: mx.array | None,
    heads: int,
    scale: float | None,
) -> list[mx.array]:
    """With ``places``, the new keys and values; then the result."""
    (_, groups, width), queries, written = keys.shape, projections[0], []
    size = width // heads
    if places is not None:
        queries, new_keys, new_values = (each.sliced() for each in columns_of(projections))
        if rotations is not None:
            queries, new_keys = rotate(queries, rotations), rotate(new_keys, rotations)
        written = keys, values = [copy.copy(keys), copy.copy(values)]  # new names for the same memory
        for slots, new in zip(written, (new_keys, new_values), strict=True):
            slots[places] = new.reshape(groups, -1, width).swapaxes(0, 1)
    attended = mx.fast.scaled_dot_product_attention(
        queries.astype(keys.dtype).reshape(groups, -1, heads, size).swapaxes(1, 2),
        *(each.reshape(-1, groups, heads, size).transpose(1, 2, 0, 3) for each in (keys, values)),
        scale=size**-0.5 if scale is None else scale,
        mask=mask,
    )
    return [*written, attended.swapaxes(1, 2).reshape(-1, width).astype(queries.dtype)]


def _native(
    projections: Sequence[mx.array],
    keys: mx.array,
    values: mx.array,
    mask: mx.array,
    places: mx.array | None,
    rotations: mx.array | None,
    heads: int,
    scale: float | None,
) -> list[mx.array]:
    width, shapes = keys.shape[2], [] if places is None else [keys.shape, values.shape]
    *written, result = native.run(
        "cached_attention",
        [keys, values, mask, places, rotations, *native.as_float32(*projections)],
        [*shapes, (len(projections[0]), width)],
        [heads, (width // heads) ** -0.5 if scale is None else scale],
        overwrite=len(shapes),
    )
    return [*written, result.astype(projections[0].dtype)]


def _self_check(function: Any) -> list[mx.array]:
    seen = (mx.arange(2 * 9 * 11) % 4 > 0).reshape(2, 1, 9, 11)
    plain, biased = mx.where(seen, 0.0, -mx.inf), mx.where(seen, sample(2, 3, 9, 11), -mx.inf)
    slots, rotations = (sample(11, 2, 18), sample(2, 11, 18).reshape(11, 2, 18)), sample(18, 6)
    return [
        *function([sample(18, 18), sample(18, 36)], *slots, biased, mx.arange(1, 10), rotations, 3, None),
        *function([sample(18, 18)], *slots, plain, None, None, 3, 0.5),
    ]


_op = Op("cached_attention", _reference, _self_check, native=_native)
