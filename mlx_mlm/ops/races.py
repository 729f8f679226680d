"""Timing a Metal kernel against the next-best path on this GPU, and keeping the result.

A kernel's speed depends on the chip and on Apple's compiler, so only the user's own machine can say which is faster.
"""

import functools
import hashlib
import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm import __version__
from mlx_mlm.common import cache
from mlx_mlm.common.files import cache_folder, locked

MIN_ROUNDS, MAX_ROUNDS = 3, 9
SECONDS = 0.25  # After this time, a race stops as soon as it has MIN_ROUNDS rounds.


class Result(NamedTuple):
    """``ratio`` is how many times as fast the kernel is. The seconds are those of one call."""

    ratio: float
    kernel_seconds: float
    other_seconds: float

    @property
    def won(self) -> bool:
        return self.ratio > 1


def race(kernel: Callable[..., Any], other: Callable[..., Any], arrays: Sequence[Any], calls: int = 2) -> Result:
    """Compile both, as a step does, and time them alternately. The ratio is the median of the rounds' ratios.

    One timing is of several ``calls``, so that the wait for the GPU is a small part of it.
    """
    sides = [mx.compile(kernel), mx.compile(other)]

    def seconds(side: Callable[..., Any]) -> float:
        results = [side(*arrays) for _ in range(calls)]
        began = time.perf_counter()
        mx.eval(results)
        return (time.perf_counter() - began) / calls

    mx.eval(arrays)
    for side in sides:  # This builds the kernels, and raises the GPU's clock.
        seconds(side)
    rounds: list[list[float]] = []
    while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and calls * sum(map(sum, rounds)) < SECONDS):
        order = -1 if len(rounds) % 2 else 1  # Each goes first in turn.
        rounds.append([seconds(side) for side in sides[::order]][::order])
    mx.synchronize()  # The times of work that failed must not be kept.
    ratio = statistics.median(theirs / ours for ours, theirs in rounds)
    return Result(ratio, *map(statistics.median, zip(*rounds, strict=True)))


@functools.cache
def _sources() -> str:
    # On some drives, macOS keeps a binary ._ file beside each file.
    files = sorted((Path(__file__).parent / "metal").glob("[!.]*"))
    return "".join(file.read_text(encoding="utf-8") for file in files if file.suffix in (".metal", ".h"))


def _file() -> Path:
    """The file of results. Its name is a hash of everything that can change a result."""
    chip = [mx.device_info().get(name) for name in ("device_name", "architecture")]
    versions = [platform.platform(), vars(mx)["__version__"], __version__, os.environ.get("MLX_ENABLE_TF32")]
    digest = hashlib.sha256(repr([chip, versions, _sources()]).encode()).hexdigest()[:20]
    return cache_folder("races") / f"{digest}.json"


def recorded() -> dict[str, Result]:
    """This machine's results, by the op's name and shape class. A damaged file holds none."""
    cache.touch(_file())
    return {name: Result(*values) for name, values in (cache.read_checked(_file()) or {}).items()}


def record(name: str, result: Result) -> None:
    path = _file()
    with suppress(OSError):  # With no cache, the next process races again.
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_suffix(".lock")):
            cache.write_checked(path, recorded() | {name: result})


def forget() -> None:
    with suppress(OSError):
        _file().unlink()
