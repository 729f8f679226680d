"""Forward passes under ``mx.compile``, on devices where that is faster, and rounding of their shapes."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from mlx_mlm.ops.dispatch import on_gpu

T = TypeVar("T")

UNCOMPILED_PASSES = 2  # A shape runs uncompiled this many times first, because tracing pays off only if it repeats.
MAX_TRACES = 32  # MLX keeps a trace for as long as its function, and Metal limits the number of buffers


def compiles() -> bool:
    """Whether forward passes are compiled, and so should use few shapes. Native kernels are already fused."""
    return on_gpu()


def rounded(size: int, steps: int = 2) -> int:
    """``size`` rounded up, to one of ``steps`` even steps between two powers of two."""
    step = max(1, 2 ** (size - 1).bit_length() // (2 * steps))
    return -(-size // step) * step


class Traces:
    """The compiled passes of one model. They hold none of its weights."""

    def __init__(self) -> None:
        self._passes: Counter[Hashable] = Counter()
        self._traces: dict[Hashable, _Trace] = {}

    def run(self, name: Hashable, model: nn.Module, function: Callable[[Any], T], arrays: Any) -> T:
        """``function(arrays)``, with the weights that ``model`` has now.

        ``arrays`` is a tree of arrays and constants. ``name`` must identify everything else that affects the result.
        """
        if not compiles():
            return function(arrays)
        weights = model.parameters()
        key = name, _settings(model), _shapes([weights, arrays])
        if key not in self._traces:
            if len(self._traces) >= MAX_TRACES:
                return function(arrays)
            self._passes[hash(key)] += 1  # A key is long, and most are never compiled.
            if self._passes[hash(key)] <= UNCOMPILED_PASSES:
                return function(arrays)
            self._traces[key] = _Trace()

        def with_weights(given: Any, arrays: Any) -> T:
            model.update(given)
            try:
                return function(arrays)
            finally:
                model.update(weights)

        return self._traces[key](with_weights, weights, arrays)


class _Trace:
    """One compiled pass. It receives its function at each call, so that it holds no reference to a model."""

    def __init__(self) -> None:
        running: list[Callable[..., Any]] = []
        self._running = running
        self._compiled = mx.compile(lambda arrays: running[-1](arrays))

    def __call__(self, function: Callable[..., T], *trees: Any) -> T:
        def of_arrays(arrays: list[mx.array]) -> T:
            remaining = iter(arrays)
            return function(*tree_map(lambda leaf: next(remaining) if isinstance(leaf, mx.array) else leaf, trees))

        self._running.append(of_arrays)
        try:
            return self._compiled([leaf for leaf in dict(tree_flatten(trees)).values() if isinstance(leaf, mx.array)])
        finally:
            self._running.remove(of_arrays)


def _settings(model: nn.Module) -> str:
    """A model's attributes other than its weights, such as the dtype of its products and its adapters' scale."""
    public = (
        (type(module), [item for item in vars(module).items() if not item[0].startswith("_")])
        for module in model.modules()
    )
    return repr(list(public))


def _shapes(tree: Any) -> str:
    return repr(tree_map(lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, mx.array) else leaf, tree))
