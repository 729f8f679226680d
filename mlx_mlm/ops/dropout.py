"""Dropout as a pure function of each token's seed.

There is no generator and no stored mask. So compiling, recomputing, splitting a batch and resuming a run cannot
change what is dropped, and a token is treated alike whether or not its neighbours are computed.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import custom_function


def _uint32(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


def draw(seeds: mx.array, counter: mx.array) -> mx.array:
    """Uniform uint32 values from seeds and counters, which broadcast. ``draw`` in cpu/math.h is the same function.

    The constants are those of Chris Wellons's lowbias32 hash, after a golden-ratio step.
    """
    x = _mixed(seeds + _steps(counter))
    return x ^ (x >> 16)


def _steps(counter: mx.array) -> mx.array:
    return counter.astype(mx.uint32) * _uint32(0x9E3779B9)


def _mixed(x: mx.array) -> mx.array:
    x = (x ^ (x >> 16)) * _uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * _uint32(0x846CA68B)


class Dropout(NamedTuple):
    """Dropout at one ``site`` of a model; ``noise`` holds a uint32 for each token."""

    site: int
    rate: float
    noise: mx.array

    @classmethod
    def at(cls, site: int, rate: float, noise: mx.array | None) -> "Dropout | None":
        return None if noise is None or rate == 0 else cls(site, rate, noise)

    @property
    def threshold(self) -> int:
        return min(round(self.rate * 2**32), 2**32 - 1)

    @property
    def numbers(self) -> list[float]:
        """What a native kernel needs beside the noise."""
        return [self.site, self.threshold, 1 / (1 - self.rate)]

    def seeds(self) -> mx.array:
        return draw(self.noise, _uint32(self.site))

    def kept(self, seeds: mx.array, counter: mx.array, first: mx.array | None = None) -> mx.array:
        """Exactly ``draw(seeds, counter - first) >= threshold``, in few enough steps to compile to one kernel.

        The steps of the counter are taken before broadcasting. The last shift of ``draw`` matters only where a
        draw's upper half equals the threshold's, so the threshold's stands in for it.
        """
        x = _mixed((seeds if first is None else seeds - _steps(first)) + _steps(counter))
        return (x ^ _uint32(self.threshold >> 16)) >= _uint32(self.threshold)

    def apply(self, x: mx.array, kept: mx.array) -> mx.array:
        """What is dropped is multiplied by zero, so that it hides no NaN."""
        return mx.where(kept, (x.astype(mx.float32) * (1 / (1 - self.rate))).astype(x.dtype), x * 0)


def dropout(x: mx.array, drop: Dropout | None) -> mx.array:
    """Zero a share of ``x`` (tokens, width), and scale up the rest."""
    return x if drop is None else _op(x, drop)


def _reference(x: mx.array, drop: Dropout) -> mx.array:
    return drop.apply(x, drop.kept(drop.seeds()[:, None], mx.arange(x.shape[1])))


def _native(x: mx.array, drop: Dropout) -> mx.array:
    def apply(x: mx.array) -> mx.array:
        return native.run("dropout", [x, drop.noise], [x.shape], drop.numbers, overwrite=1)[0]

    forward = custom_function(apply)
    forward.vjp(lambda _x, dy, _output: apply(dy))
    return forward(*native.widened(x)).astype(x.dtype)


def _exercise(function: Any) -> list[mx.array]:
    return with_gradients(lambda x: function(x, Dropout(2, 0.3, mx.arange(5, dtype=mx.uint32))), sample(5, 19))


_op = Op("dropout", _reference, _exercise, native=_native)
