"""Forward passes under ``mx.compile``, where the device gains from it, and the sizes that their shapes take."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten, tree_map

from mlx_mlm.ops.dispatch import on_gpu

T = TypeVar("T")

PLAIN_PASSES = 2  # of one shape before it is compiled, since a pass that does not recur cannot repay its trace
MOST_TRACES = 32  # MLX keeps a trace for as long as its function, and Metal limits the number of buffers


def compiles() -> bool:
    """Whether forward passes are compiled, and so want few shapes. The native kernels have nothing left to fuse."""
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

        ``arrays`` is a tree of arrays and constants. ``name`` must tell apart all else that the function depends on.
        """
        if not compiles():
            return function(arrays)
        weights = model.parameters()
        key = name, _settings(model), _shapes([weights, arrays])
        if key not in self._traces:
            if len(self._traces) >= MOST_TRACES:
                return function(arrays)
            self._passes[hash(key)] += 1  # A key is long, and most are never compiled.
            if self._passes[hash(key)] <= PLAIN_PASSES:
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
    """It is given its function anew at each call, so that it keeps no model alive."""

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
    """All of a model that is not a weight, such as the dtype of its products and the scale of its adapters."""
    public = (
        (type(module), [item for item in vars(module).items() if not item[0].startswith("_")])
        for module in model.modules()
    )
    return repr(list(public))


def _shapes(tree: Any) -> str:
    return repr(tree_map(lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, mx.array) else leaf, tree))
