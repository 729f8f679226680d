"""Rotary positions."""

import functools
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlx_mlm.ops.layout import Layout

COPY_BASE = 10000.0


@dataclass(frozen=True)
class Scaled:
    """A base of rotary positions with linear scaling: every angle is divided by ``factor``."""

    base: float
    factor: float = 1.0


Theta = float | Scaled


@functools.lru_cache(maxsize=16)
def rotation_table(length: int, size: int, theta: Theta) -> mx.array:
    """(length, size): cosines, then sines. The angles are rounded to float32 as in the reference models."""
    scaled = theta if isinstance(theta, Scaled) else Scaled(theta)
    frequencies = 1 / np.float32(scaled.base) ** (np.arange(0, size, 2, dtype=np.float32) / np.float32(size))
    angles = np.arange(length, dtype=np.float32)[:, None] * (frequencies / np.float32(scaled.factor))
    return mx.array(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))


def token_rotations(layout: Layout, size: int, theta: Theta) -> mx.array:
    """One row for each token, by its position. ``layout.copies`` adds a rotation to the low-frequency pairs."""
    rotations = rotation_table(layout.max_distance + 1, size, theta)[layout.offsets]
    if layout.copies is None:
        return rotations
    fast = size // 4
    slow = size // 2 - fast
    frequencies = np.concatenate([np.zeros(fast), COPY_BASE ** (-np.arange(slow) / slow)]).astype(np.float32)
    angles = layout.copies[:, None] * mx.array(frequencies)
    return rotate(rotations, mx.concatenate([mx.cos(angles), mx.sin(angles)], axis=1))


def rotate(x: mx.array, rotations: mx.array, *, back: bool = False) -> mx.array:
    """Rotate ``x`` (tokens, heads * size) by ``rotations`` (tokens or row length, size). ``back`` inverts it.

    Both halves of a head come from one expression, which compiles to one kernel that does not copy ``x``.
    """
    cosines, sines = mx.split(rotations[:, None, None], 2, axis=-1)
    sines = -sines if back else sines
    halves = x.reshape(-1, len(rotations), x.shape[1] // rotations.shape[1], 2, rotations.shape[1] // 2)
    first, second = halves[:, :, :, :1], halves[:, :, :, 1:]
    rotated = first * mx.concatenate([cosines, sines], axis=2) + second * mx.concatenate([-sines, cosines], axis=2)
    return rotated.astype(x.dtype).reshape(x.shape)
