"""Dropout as a pure function of each token's seed.

There is no generator and no stored mask. So compiling, recomputing, splitting a batch and resuming a run cannot
change what is dropped, and a token's mask does not depend on which other tokens are computed.
"""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample, with_gradients
from mlx_mlm.ops.gradients import custom_function


def _uint32(value: int) -> mx.array:
    return mx.array(value, mx.uint32)


def random_bits(seeds: mx.array, counter: mx.array) -> mx.array:
    """Uniform uint32 values from seeds and counters, which broadcast. cpu/math.h has the same function.

    The constants are those of Chris Wellons's lowbias32 hash, after a golden-ratio step.
    """
    x = _mix_bits(seeds + _steps(counter))
    return x ^ (x >> 16)


def _steps(counter: mx.array) -> mx.array:
    return counter.astype(mx.uint32) * _uint32(0x9E3779B9)


def _mix_bits(x: mx.array) -> mx.array:
    x = (x ^ (x >> 16)) * _uint32(0x7FEB352D)
    return (x ^ (x >> 15)) * _uint32(0x846CA68B)


class Dropout(NamedTuple):
    """One dropout layer. ``site`` is its number in the model, and ``noise`` holds a uint32 seed for each token."""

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
        """The scalar arguments of a native kernel."""
        return [self.site, self.threshold, 1 / (1 - self.rate)]

    def seeds(self) -> mx.array:
        return random_bits(self.noise, _uint32(self.site))

    def kept(self, seeds: mx.array, counter: mx.array, first: mx.array | None = None) -> mx.array:
        """Exactly ``random_bits(seeds, counter - first) >= threshold``, in few enough steps to compile to one kernel.

        The counter is multiplied before broadcasting. The hash's last step, ``x ^ (x >> 16)``, affects the comparison
        only if the upper 16 bits of ``x`` equal the threshold's, so the threshold's are used instead.
        """
        x = _mix_bits((seeds if first is None else seeds - _steps(first)) + _steps(counter))
        return (x ^ _uint32(self.threshold >> 16)) >= _uint32(self.threshold)

    def apply(self, x: mx.array, kept: mx.array) -> mx.array:
        """Dropped values are multiplied by zero, so that a NaN stays visible."""
        return mx.where(kept, (x.astype(mx.float32) * (1 / (1 - self.rate))).astype(x.dtype), x * 0)


def dropout(x: mx.array, drop: Dropout | None) -> mx.array:
    """Zero a fraction of ``x`` (tokens, width), and scale up the rest."""
    return x if drop is None else _op(x, drop)


def _reference(x: mx.array, drop: Dropout) -> mx.array:
    return drop.apply(x, drop.kept(drop.seeds()[:, None], mx.arange(x.shape[1])))


def _native(x: mx.array, drop: Dropout) -> mx.array:
    def apply(x: mx.array) -> mx.array:
        return native.run("dropout", [x, drop.noise], [x.shape], drop.numbers, overwrite=1)[0]

    forward = custom_function(apply)
    forward.vjp(lambda _x, dy, _output: apply(dy))
    return forward(*native.as_float32(x)).astype(x.dtype)


def _self_check(function: Any) -> list[mx.array]:
    return with_gradients(lambda x: function(x, Dropout(2, 0.3, mx.arange(5, dtype=mx.uint32))), sample(5, 19))


_op = Op("dropout", _reference, _self_check, native=_native)
