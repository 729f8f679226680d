"""Forward passes that are traced once and then repeated, where that is faster, and rounding of their shapes."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import OPS, backend, forward_only, is_any_switched_off, on_gpu, rounds_products

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)

UNCOMPILED_PASSES = 2  # A shape runs uncompiled this many times first, because tracing pays off only if it repeats.
MAX_TRACES = 32  # MLX keeps a trace for as long as its function, and Metal limits the number of buffers
MAX_RECORDINGS = 128
MAX_RECORDED_SIZE = 128  # of any input, which limits the tokens
MAX_STRUCTURES = 8  # forms of one model, such as with other dtypes or adapters


def compiles() -> bool:
    """Whether forward passes are compiled, and so should use few shapes. Native kernels are already fused."""
    return on_gpu()


def rounded(size: int, steps: int = 2) -> int:
    """``size`` rounded up, to one of ``steps`` even steps between two powers of two."""
    step = max(1, 2 ** (size - 1).bit_length() // (2 * steps))
    return -(-size // step) * step


class Traces:
    """The traced passes of one model. They hold none of its weights.

    A GPU's passes are compiled. With the native kernels, a short text's pass is recorded and replayed, because
    building its graph in Python would take as long as running it.
    """

    def __init__(self) -> None:
        self._passes: Counter[Hashable] = Counter()
        self._traces: dict[Hashable, _Trace | _Recording] = {}
        self._structures: list[list[Any]] = []

    @forward_only()
    def run(
        self, name: Hashable, model: M, function: Callable[[Any, M], T], arrays: Any, *, in_place: bool = False
    ) -> T:
        """``function(arrays, model)``, with the weights that ``model`` has now. No gradient can be taken of it.

        ``arrays`` is a tree of arrays and constants. ``name`` must identify everything else that affects the result.
        Tracing gives the function a copy of the model, whose weights are placeholders. With ``in_place``, the model
        itself holds them meanwhile, so no other thread may use it.
        """
        result = self._lazy_result(name, model, function, arrays, in_place)
        if backend() == "native":
            native.run_kernels(_arrays_in(result))
        return result

    def _lazy_result(self, name: Hashable, model: M, function: Callable[[Any, M], T], arrays: Any, in_place: bool) -> T:
        inputs = _arrays_in(arrays)
        if not (compiles() or _is_worth_recording(inputs)):
            return function(arrays, model)
        contents = _Contents(model)
        if contents.structure not in self._structures:
            if len(self._structures) >= MAX_STRUCTURES:
                return function(arrays, model)
            self._structures.append(contents.structure)
        key = name, compiles(), rounds_products(), self._structures.index(contents.structure), _shapes(arrays)
        if key not in self._traces:
            if len(self._traces) >= (MAX_TRACES if compiles() else MAX_RECORDINGS):
                return function(arrays, model)
            self._passes[hash(key)] += 1  # A key is long, and most are never traced.
            if self._passes[hash(key)] <= UNCOMPILED_PASSES:
                return function(arrays, model)
            self._traces[key] = _Trace() if compiles() else _Recording()

        def of_arrays(given: list[mx.array]) -> T:
            traced = model if in_place else sharing_arrays(model)
            places = _Contents(traced)
            places.place(given[len(inputs) :])
            try:
                return function(_with_arrays(arrays, given), traced)
            finally:
                places.place(places.weights)

        return self._traces[key](of_arrays, [*inputs, *contents.weights])


class Repeated:
    """A function of a tree of arrays that is called many times with the same shapes, so it is traced at once.

    Any other array that it reads is a constant, and should have its value already. No gradient can be taken.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function
        self._trace = _Trace() if compiles() else _Recording() if _is_worth_recording([]) else None

    @forward_only()
    def __call__(self, arrays: Any) -> Any:
        """The lazy result. An array is changed in place only if the caller lets go of it before :func:`start`."""
        if self._trace is None:
            return self._function(arrays)
        return self._trace(lambda given: self._function(_with_arrays(arrays, given)), _arrays_in(arrays))


def start(arrays: Any) -> None:
    """Begin to compute a tree of arrays. With :func:`runs_ahead`, this returns before they are ready."""
    if backend() == "native":
        native.run_kernels(_arrays_in(arrays))
    (mx.async_eval if runs_ahead() else mx.eval)(_arrays_in(arrays))


def runs_ahead() -> bool:
    """Whether to start a step before reading the last one's result. A GPU then never waits, for one wasted step."""
    return on_gpu()


def sharing_arrays(part: Any) -> Any:
    """A copy of a tree of modules, with the same arrays."""
    if isinstance(part, list):
        return [sharing_arrays(each) for each in part]
    if not isinstance(part, dict):
        return part
    copied = copy.copy(part)
    if isinstance(copied, nn.Module):
        copied._no_grad = set(copied._no_grad)
    for key, value in part.items():
        copied[key] = sharing_arrays(value)
    return copied


def _is_worth_recording(inputs: list[mx.array]) -> bool:
    if backend() != "native" or is_any_switched_off() or any(array.size > MAX_RECORDED_SIZE for array in inputs):
        return False
    return OPS["linear"].choice().path == "native"


class _Contents:
    """A model's weights, and its ``structure``: all else that a trace depends on, such as shapes and dtypes."""

    def __init__(self, model: nn.Module) -> None:
        self.weights: list[mx.array] = []
        self.structure: list[Any] = []
        self._places: list[tuple[Any, Any]] = []
        self._add(model)

    def _add(self, part: Any) -> None:
        if isinstance(part, nn.Module):
            self.structure += type(part), vars(part).copy()
        for key, value in part.items() if isinstance(part, dict) else enumerate(part):
            if isinstance(value, mx.array):
                self.weights.append(value)
                self.structure += key, value.shape, value.dtype
                self._places.append((part, key))
            elif isinstance(value, dict | list):
                self.structure += key, len(value)
                self._add(value)
            else:
                self.structure += key, value

    def place(self, weights: list[mx.array]) -> None:
        for (part, key), array in zip(self._places, weights, strict=True):
            part[key] = array


class _Trace:
    """One compiled pass. It receives its function at each call, so that it holds no reference to a model."""

    def __init__(self) -> None:
        running: list[Callable[..., Any]] = []
        self._running = running
        self._compiled = mx.compile(lambda arrays: running[-1](arrays))

    def __call__(self, function: Callable[[list[mx.array]], T], arrays: list[mx.array]) -> T:
        self._running.append(function)
        try:
            return self._compiled(arrays)
        finally:
            self._running.remove(function)


class _Recording:
    """The same for the native kernels."""

    def __init__(self) -> None:
        self._graph: Any = None
        self._result: Any = None  # the result's tree, with an empty array for each of its arrays

    def __call__(self, function: Callable[[list[mx.array]], T], arrays: list[mx.array]) -> T:
        def flat(placeholders: list[mx.array]) -> list[mx.array]:
            outputs = _arrays_in(result := function(placeholders))
            self._result = _with_arrays(result, [mx.array([])] * len(outputs))
            return outputs

        self._graph = self._graph or native.record(flat, arrays)
        return _with_arrays(self._result, self._graph.replay(arrays))


def _arrays_in(tree: Any) -> list[mx.array]:
    if isinstance(tree, dict | list | tuple):
        return [array for part in (tree.values() if isinstance(tree, dict) else tree) for array in _arrays_in(part)]
    return [tree] if isinstance(tree, mx.array) else []


def _with_arrays(tree: Any, arrays: list[mx.array]) -> Any:
    """The tree with the first of ``arrays`` in the places of its own."""
    remaining = iter(arrays)
    return tree_map(lambda leaf: next(remaining) if isinstance(leaf, mx.array) else leaf, tree)


def _shapes(tree: Any) -> Hashable:
    if isinstance(tree, dict | list | tuple):
        return type(tree), *map(_shapes, tree.items() if isinstance(tree, dict) else tree)
    return (tree.shape, tree.dtype) if isinstance(tree, mx.array) else repr(tree)
