"""Choosing between an op's plain MLX reference and its fast path."""

import functools
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import is_temporary
from mlx_mlm.ops import races

logger = logging.getLogger(__name__)

Function = Callable[..., Any]

MIN_TOKENS = 1024  # A forward pass on fewer tokens takes less time than building and checking a kernel.

OPS: dict[str, "Op"] = {}
_switched_off = {name.strip() for name in os.environ.get("MLX_MLM_REFERENCE", "").split(",")}
_logged: set[str] = set()
_checking = threading.RLock()  # The first native check loads the kernels, which must happen only once.
seconds_choosing = 0.0  # spent so far on building, checking and racing Metal kernels
_with_backward: ContextVar[bool] = ContextVar("with_backward", default=False)
_rounds_products: ContextVar[bool] = ContextVar("rounds_products", default=False)
_forward_only: ContextVar[bool] = ContextVar("forward_only", default=False)
_run_paths: ContextVar[dict[str, str] | None] = ContextVar("run_paths", default=None)
# For tests: take a GPU's defaults and build a GPU's graph, on the CPU.
pretend_gpu = os.environ.get("MLX_MLM_PRETEND_GPU") == "1"


class UnavailableError(Exception):
    """No fast path of this back end can run on this machine. The message gives the cause and the fix."""


class Choice(NamedTuple):
    path: str  # "reference", "metal" or "native"
    reason: str
    function: Function
    race: races.Result | None = None


class Trial(NamedTuple):
    """``call(function, *arrays)`` gives the results of one implementation of an op."""

    call: Callable[..., Sequence[mx.array]]
    arrays: Sequence[mx.array]


class Kernel(NamedTuple):
    """An op's Metal path. It is checked and raced once for each shape class, a NamedTuple of plain values.

    ``trial(shape_class, full_size)`` gives a small case with odd sizes for the self-check, or a full-size one to time.
    ``default_classes(dtype)`` gives the shape classes of a default training step.
    ``classify`` takes the op's arguments, and gives their class, or None if the kernel does not support them.
    Without it, the caller passes the class to :meth:`Op.choice`. Every class has a boolean field ``backward``.
    """

    function: Function
    trial: Callable[[Any, bool], Trial]
    default_classes: Callable[[mx.Dtype], Sequence[Any]]
    classify: Callable[..., Any] | None = None


@functools.cache
def _first_process() -> int:
    return os.getpid()


def check_process() -> None:
    """MLX's threads do not survive a fork, and the child would wait for them for ever."""
    if _first_process() != os.getpid():
        raise MlxMlmError('MLX cannot be used after a fork. Start workers with multiprocessing.get_context("spawn").')


def backend() -> str:
    """Which fast paths apply now: "metal", "native" (a Linux CPU) or "none"."""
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


def warn_once(message: str, about: str = "", level: int = logging.WARNING) -> None:
    """Log a message once. Of messages with the same ``about``, only the first is logged."""
    if (about or message) not in _logged:
        _logged.add(about or message)
        logger.log(level, message)


@contextmanager
def reference_path(*names: str) -> Iterator[None]:
    """Make the named ops, or all of them, use their reference."""
    added = set(names or ["all"]) - _switched_off
    _switched_off.update(added)
    try:
        yield
    finally:
        _switched_off.difference_update(added)


def is_any_switched_off() -> bool:
    return bool(_switched_off - {""})


@contextmanager
def with_backward(wanted: bool = True) -> Iterator[None]:
    """Declare that the ops called inside will be differentiated, so that checks and races include the backward pass."""
    previous = _with_backward.set(wanted)
    try:
        yield
    finally:
        _with_backward.reset(previous)


def has_backward() -> bool:
    return _with_backward.get()


@contextmanager
def rounded_products(wanted: bool = True) -> Iterator[None]:
    """Make the native kernels that are called inside round the operands of their large products to bfloat16.

    Arrays stay float32. To apply to a backward pass, this must enclose the call that differentiates.
    """
    previous = _rounds_products.set(wanted)
    try:
        yield
    finally:
        _rounds_products.reset(previous)


def rounds_products() -> bool:
    return _rounds_products.get()


@contextmanager
def forward_only(wanted: bool = True) -> Iterator[None]:
    """Declare that no gradient will be taken, except within :func:`with_backward`.

    Ops then prepare nothing for a backward pass, and some have other native kernels.
    """
    previous = _forward_only.set(wanted)
    try:
        yield
    finally:
        _forward_only.reset(previous)


def is_forward_only() -> bool:
    return _forward_only.get() and not _with_backward.get()


def worth_a_kernel(tokens: int) -> bool:
    return has_backward() or tokens >= MIN_TOKENS


@contextmanager
def keeping_paths(paths: dict[str, str]) -> Iterator[None]:
    """Reuse the ``paths`` that a run chose before, even if another would win a race now. New choices are added."""
    previous = _run_paths.set(paths)
    try:
        yield
    finally:
        _run_paths.reset(previous)


class Op:
    """A function with a reference and fast paths, each of which must agree with the reference before it is used.

    ``self_check`` calls a given implementation on a small case, and returns all results and gradients.
    It is used for the ``native`` path. The ``metal`` path has its own cases, and must also win a race.
    """

    def __init__(
        self,
        name: str,
        reference: Function,
        self_check: Callable[[Function], Sequence[mx.array]] | None = None,
        *,
        native: Function | None = None,
        metal: Kernel | None = None,
    ) -> None:
        self.name, self.reference, self.self_check, self.native, self.metal = name, reference, self_check, native, metal
        self.choices: dict[Any, Choice] = {}
        OPS[name] = self

    def __call__(self, *args: Any) -> Any:
        classify = self.metal.classify if self.metal and backend() == "metal" else None
        return self.choice(classify(*args) if classify else None).function(*args)

    def choice(self, shape_class: Any = None) -> Choice:
        """The path to use. A Metal kernel is chosen only if a ``shape_class`` is given."""
        if not _switched_off.isdisjoint(("all", self.name)):
            return Choice("reference", "switched off by MLX_MLM_REFERENCE", self.reference)
        if backend() == "metal" and self.metal and shape_class is not None:
            return self._metal_choice(self.metal, shape_class)
        if backend() == "native" and self.native:
            if "native" not in self.choices:
                with _checking:
                    self.choices["native"] = self.choices.get("native") or self._native_choice(self.native)
            return self.choices["native"]
        return Choice("reference", "MLX's own kernels", self.reference)

    def label(self, shape_class: Any) -> str:
        """Such as "layer_norm: float16, width 768, backward". It is the key in race results and checkpoints."""
        words = []
        for field, value in shape_class._asdict().items():
            if isinstance(value, mx.Dtype | str):
                words.append(str(value).removeprefix("mlx.core."))
            elif value:
                words.append(field if value is True else f"{field} {value}")
        return f"{self.name}: {', '.join(words)}"

    def _native_choice(self, function: Function) -> Choice:
        assert self.self_check
        try:
            with rounded_products(False), with_backward(False):  # so that the kernels of inference are checked too
                self._check(self.self_check, function)
        except Exception as error:  # A failed build can raise any type of exception.
            return self._fall_back("native", error)
        return Choice("native", "self-check passed", function)

    def _metal_choice(self, kernel: Kernel, shape_class: Any) -> Choice:
        label, paths = self.label(shape_class), _run_paths.get()
        earlier = None if paths is None else paths.get(label)
        if earlier == "reference":
            return Choice("reference", "the run began with it", self.reference)
        # A run that began with the kernel keeps it without a race. That choice is cached under a separate key.
        racing = earlier is None or (label in self.choices and self.choices[label].path == "metal")
        key = label if racing else f"{label}, kept"
        if key not in self.choices:
            # The next-best path may choose kernels of its own meanwhile, and their time counts only once.
            global seconds_choosing
            before, began = seconds_choosing, time.monotonic()
            try:
                with with_backward(shape_class.backward):
                    self.choices[key] = self._decide(kernel, shape_class, racing=racing)
            except Exception as error:
                if is_temporary(error):  # It says nothing about the kernel.
                    raise
                self.choices[key] = self._fall_back("metal", error)
            seconds_choosing = before + time.monotonic() - began
        if paths is not None:
            paths[label] = self.choices[key].path
        return self.choices[key]

    def _decide(self, kernel: Kernel, shape_class: Any, *, racing: bool) -> Choice:
        result = races.recorded().get(self.label(shape_class)) if racing else None
        if result is None or result.won:  # A kernel that is known to lose need not even be built.
            call, arrays = kernel.trial(shape_class, False)
            self._check(lambda function: call(function, *arrays), kernel.function)
        if not racing:
            return Choice("metal", "self-check passed; the run began with it", kernel.function)
        result = result or self._race(kernel, shape_class)
        if result.won:
            return Choice("metal", "self-check passed; it won its race", kernel.function, result)
        return Choice("reference", "self-check passed; the kernel lost its race", self.reference, result)

    def _race(self, kernel: Kernel, shape_class: Any) -> races.Result:
        label, (call, arrays) = self.label(shape_class), kernel.trial(shape_class, True)
        ours, theirs = functools.partial(call, kernel.function), functools.partial(call, self.reference)
        warn_once("Timing the Metal kernels on this GPU. It takes some seconds, once.", level=logging.INFO)
        with keeping_paths({}):  # The next-best path may have kernels of its own, which the run need not use.
            result = races.race(ours, theirs, arrays)
        if _switched_off.isdisjoint(OPS):  # Otherwise the next-best path may have been slower than it can be.
            races.record(label, result)
        if not result.won:
            logger.info(f"Not using the Metal kernel for {label}. On this GPU it is {result.ratio:.2f} times as fast.")
        return result

    def _check(self, self_check: Callable[[Function], Sequence[mx.array]], fast: Function) -> None:
        with forward_only(False):
            results = self_check(fast)
            with reference_path():
                for got, expected in zip(results, self_check(self.reference), strict=True):
                    _compare(got, expected)

    def _fall_back(self, path: str, error: Exception) -> Choice:
        if isinstance(error, UnavailableError):
            warn_once(str(error))
            return Choice("reference", str(error), self.reference)
        reason = f"the {path} kernel failed its self-check: {error}"
        warn_once(f"{self.name} uses its slower reference, because {reason}", about=self.name)
        return Choice("reference", reason, self.reference)


def _compare(got: mx.array, expected: mx.array) -> None:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise ValueError(f"it gave {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}")
    mx.eval(got, expected)
    mx.synchronize()  # A GPU can report a failure after its results, and NumPy would not raise it.
    ours, theirs = (np.array(array.astype(mx.float32)) for array in (got, expected))
    relative = absolute = 2e-3 if got.dtype.size == 4 else 3e-2  # A wrong kernel is off by far more.
    if not mx.issubdtype(got.dtype, mx.floating):
        relative = absolute = 0
    elif on_gpu():
        # An M5 multiplies float32 with 11 bits of precision. The error scales with a sum's terms, not its result.
        relative = max(relative, 1e-2)
        absolute = 2 * relative * max(0.5, float(np.sqrt(np.mean(np.square(theirs)))))
    if not np.allclose(ours, theirs, rtol=relative, atol=absolute):
        raise ValueError(f"it differs from the reference by {np.abs(ours - theirs).max():.2g}")


def sample(*shape: int, dtype: mx.Dtype = mx.float32) -> mx.array:
    """Fixed, irregular values of about unit size, for self-checks and races."""
    steps = np.arange(1, min(math.prod(shape), 65521) + 1)
    values = 3.4 * (np.sin(steps * steps * 0.37 + sum(shape)) * 1e4 % 1) - 1.7
    return mx.array(np.resize(values.astype(np.float32), shape), dtype)


def with_gradients(function: Callable[..., mx.array], *primals: mx.array) -> list[mx.array]:
    """The function's result, then a gradient for each argument."""
    (result,), gradients = mx.vjp(function, list(primals), [sample(*function(*primals).shape)])
    return [result, *gradients]


def trial_of(apply: Callable[..., mx.array], primals: Sequence[mx.array], cotangent: mx.array | None) -> Trial:
    """A trial of ``apply(function, *primals)``; and of its gradients, if there is a ``cotangent``."""

    def forward_and_backward(function: Function, cotangent: mx.array, *primals: mx.array) -> list[mx.array]:
        results, gradients = mx.vjp(functools.partial(apply, function), list(primals), [cotangent])
        return [*results, *gradients]

    if cotangent is None:
        return Trial(lambda *arguments: [apply(*arguments)], primals)
    return Trial(forward_and_backward, [cotangent, *primals])
