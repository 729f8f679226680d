"""Rotary positions."""

import functools

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.layout import Layout

COPY_BASE = 10000.0


@functools.lru_cache(maxsize=16)
def rotations(length: int, size: int, theta: float) -> mx.array:
    """(length, size): cosines, then sines. The angles are rounded to float32 as in the reference models."""
    frequencies = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    angles = np.arange(length, dtype=np.float32)[:, None] * frequencies
    return mx.array(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))


def token_rotations(layout: Layout, size: int, theta: float) -> mx.array:
    """The same for each token, by its place. A copy's number turns the slower half of the pairs further."""
    turns = rotations(layout.farthest + 1, size, theta)[layout.offsets]
    if layout.copies is None:
        return turns
    fast = size // 4
    slow = size // 2 - fast
    frequencies = np.concatenate([np.zeros(fast), COPY_BASE ** (-np.arange(slow) / slow)]).astype(np.float32)
    angles = layout.copies[:, None] * mx.array(frequencies)
    return _turned(turns, mx.cos(angles), mx.sin(angles))


def _turned(x: mx.array, cosines: mx.array, sines: mx.array) -> mx.array:
    a, b = mx.split(x, 2, axis=-1)
    return mx.concatenate([a * cosines - b * sines, b * cosines + a * sines], axis=-1)


def rotate_by(x: mx.array, turns: mx.array) -> mx.array:
    """``x`` (rows, heads, tokens, size), turned by each token's rotations, (rows, tokens, size)."""
    return _turned(x, *mx.split(turns[:, None], 2, axis=-1)).astype(x.dtype)


def rotate(x: mx.array, theta: float, positions: mx.array | None) -> mx.array:
    """Rotary positions are relative, so packed documents can count from the start of their row."""
    rows, heads, count, size = x.shape
    if positions is None:
        return mx.fast.rope(x, size, traditional=False, base=theta, scale=1.0, offset=0)
    alone = x.swapaxes(1, 2).reshape(rows * count, heads, 1, size)
    alone = mx.fast.rope(alone, size, traditional=False, base=theta, scale=1.0, offset=positions.reshape(-1))
    return alone.reshape(rows, count, heads, size).swapaxes(1, 2)
