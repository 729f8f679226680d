"""Choosing between an op's plain MLX reference and its fast path."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError

logger = logging.getLogger(__name__)

Function = Callable[..., Any]

OPS: dict[str, "Op"] = {}
_switched_off = {name.strip() for name in os.environ.get("MLX_MLM_REFERENCE", "").split(",")}
_said: set[str] = set()
# For tests: take a GPU's defaults and build a GPU's graph, on the CPU.
pretend_gpu = os.environ.get("MLX_MLM_PRETEND_GPU") == "1"


class UnavailableError(Exception):
    """No fast path of this back end can run on this machine. The message gives the cause and the fix."""


class Choice(NamedTuple):
    path: str  # "reference", "metal" or "native"
    reason: str
    function: Function


@functools.cache
def _first_process() -> int:
    return os.getpid()


def check_process() -> None:
    """MLX's threads do not survive a fork, and the child would wait for them for ever."""
    if _first_process() != os.getpid():
        raise MlxMlmError('MLX cannot be used after a fork. Start workers with multiprocessing.get_context("spawn").')


def backend() -> str:
    """Whose fast paths apply now: "metal", "native" (a Linux CPU) or "none"."""
    check_process()
    if mx.default_device() == mx.gpu:
        return "metal" if mx.metal.is_available() else "none"
    return "native" if on_linux_cpu() and not pretend_gpu else "none"


def on_gpu() -> bool:
    """Whether to take a GPU's defaults, and to build the graph that suits a GPU."""
    return pretend_gpu or mx.default_device() == mx.gpu


def on_linux_cpu() -> bool:
    """Whether a Linux CPU does the work, even one that pretends to be a GPU."""
    return sys.platform == "linux" and mx.default_device() == mx.cpu


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        logger.warning(message)


@contextmanager
def reference_path(*names: str) -> Iterator[None]:
    """Make the named ops, or all of them, use their reference."""
    added = set(names or ["all"]) - _switched_off
    _switched_off.update(added)
    try:
        yield
    finally:
        _switched_off.difference_update(added)


class Op:
    """A function with a reference and fast paths, each of which must agree with the reference before it is used.

    ``exercise`` calls the implementation that it is given on a small case, and returns all results and gradients.
    """

    def __init__(
        self, name: str, reference: Function, exercise: Callable[[Function], Sequence[mx.array]], **fast: Function
    ) -> None:
        self.name, self.reference, self.exercise, self.fast = name, reference, exercise, fast
        self.choices: dict[str, Choice] = {}
        OPS[name] = self

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.choice().function(*args, **options)

    def choice(self) -> Choice:
        if not _switched_off.isdisjoint(("all", self.name)):
            return Choice("reference", "switched off by MLX_MLM_REFERENCE", self.reference)
        path = backend()
        if path not in self.choices:
            self.choices[path] = self._choose(path)
        return self.choices[path]

    def _choose(self, path: str) -> Choice:
        if path not in self.fast:
            return Choice("reference", "MLX's own kernels", self.reference)
        try:
            for got, expected in zip(self.exercise(self.fast[path]), self.exercise(self.reference), strict=True):
                _compare(got, expected)
        except UnavailableError as error:
            warn_once(str(error))
            return Choice("reference", str(error), self.reference)
        except Exception as error:  # A kernel that does not build raises whatever its compiler's wrapper likes.
            reason = f"the {path} kernel failed its self-check: {error}"
            warn_once(f"{self.name} uses its slower reference, because {reason}")
            return Choice("reference", reason, self.reference)
        return Choice(path, "self-check passed", self.fast[path])


def _compare(got: mx.array, expected: mx.array) -> None:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"it gave {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}")
    # Loose enough for a GPU that multiplies float32 at reduced precision; a wrong kernel is off by far more.
    tolerance = 2e-3 if got.dtype.size == 4 else 3e-2
    ours, theirs = (np.array(array.astype(mx.float32)) for array in (got, expected))
    if not np.allclose(ours, theirs, rtol=tolerance, atol=tolerance):
        raise ValueError(f"it differs from the reference by {np.abs(ours - theirs).max():.2g}")


def sample(*shape: int) -> mx.array:
    """Fixed, irregular values of about unit size, for self-checks."""
    steps = np.arange(1, np.prod(shape) + 1)
    return mx.array((1.5 * np.sin(steps * steps * 0.37 + sum(shape))).astype(np.float32).reshape(shape))


def with_gradients(function: Callable[..., mx.array], *primals: mx.array) -> list[mx.array]:
    """The function's result, then a gradient for each argument."""
    (result,), gradients = mx.vjp(function, list(primals), [sample(*function(*primals).shape)])
    return [result, *gradients]
