"""How an array lies in memory, and which nodes only give another view of their input."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from .graph import Node

SLACK = 16384  # bytes by which a buffer may exceed an array that mx.contiguous leaves in it


def row_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class View(NamedTuple):
    """``strides`` count elements. ``buffer`` is the bytes of the whole allocation."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: mx.Dtype
    buffer: int

    @classmethod
    def fresh(cls, array: "mx.array | View", strides: Sequence[int] | None = None) -> "View":
        """In a buffer of its own, by default row by row."""
        view = cls(tuple(array.shape), tuple(row_strides(array.shape) if strides is None else strides), array.dtype, 0)
        return view._replace(buffer=view.bytes)

    def __str__(self) -> str:
        return f"{str(self.dtype).removeprefix('mlx.core.')}[{','.join(map(str, self.shape))}]"

    @property
    def elements(self) -> int:
        """Those that a kernel reads. A broadcast axis counts once; overlapping windows count in full."""
        return math.prod(size for size, stride in zip(self.shape, self.strides, strict=True) if stride or not size)

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.size

    @property
    def row_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, row_strides(self.shape), strict=True)
        return all(size == 1 or stride == expected for size, stride, expected in axes)

    @property
    def column_contiguous(self) -> bool:
        return self._replace(shape=self.shape[::-1], strides=self.strides[::-1]).row_contiguous

    @property
    def dense(self) -> bool:
        """Whether the elements lie side by side in some order, with no gaps and no overlap."""
        axes = [(stride, size) for stride, size in zip(self.strides, self.shape, strict=True) if stride and size > 1]
        axes.sort(reverse=True)
        return tuple(stride for stride, _ in axes) == row_strides([size for _, size in axes])


def _runs(view: View) -> list[tuple[int, int]]:
    """The size and stride of each run of axes that can be walked as one axis."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(view.shape, view.strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == size * stride:
            size *= runs.pop()[0]
        runs.append((size, stride))
    return runs


def _reshaped(view: View, shape: Sequence[int]) -> Sequence[int] | None:
    """A reshape needs no copy if each new axis lies within one run."""
    if view.row_contiguous or 0 in shape:
        return row_strides(shape)
    runs = _runs(view)
    strides: list[int] = []
    for size in shape:
        if size == 1:
            strides.append(strides[-1] if strides else 1)
            continue
        length, stride = runs.pop(0)
        if length % size:
            return None
        strides.append(length // size * stride)
        if length > size:
            runs.insert(0, (length // size, stride))
    return strides


def _retyped(view: View, output: mx.array) -> Sequence[int] | None:
    old, new = view.dtype.size, output.dtype.size
    if old == new:
        return view.strides
    if view.row_contiguous:
        return row_strides(output.shape)
    if new < old and view.strides[-1] == 1:
        return [*(stride * old // new for stride in view.strides[:-1]), 1]
    return None


def _strides(node: Node, view: View) -> Sequence[int] | None:
    output = node.outputs[0]
    match node.primitive:
        case "Copy" | "StopGradient" | "Split":
            return view.strides
        case "Transpose":
            return [view.strides[axis] for axis in node.arguments]
        case "Slice":
            return [stride * step for stride, step in zip(view.strides, node.arguments, strict=True)]
        case "AsStrided":
            return node.arguments
        case "Broadcast":
            kept = [stride if size > 1 else 0 for size, stride in zip(view.shape, view.strides, strict=True)]
            return [0] * (output.ndim - len(kept)) + kept
        case "Reshape" | "Flatten" | "Unflatten" | "ExpandDims" | "Squeeze":
            return _reshaped(view, output.shape)
        case "Contiguous" if view.row_contiguous and view.buffer <= view.bytes + SLACK:
            return view.strides
        case "View":
            return _retyped(view, output)
    return None


def views_of(node: Node, inputs: list[View]) -> list[tuple[int, View]] | None:
    """For each output, which input's memory it shares, and how. None if the node needs a kernel."""
    count = len(node.outputs)
    if node.primitive == "Depends":
        return list(enumerate(inputs))[:count]
    if node.primitive == "CustomTransforms":  # Its inputs are the function's arguments, then the function's results.
        return list(enumerate(inputs))[-count:]
    if not inputs or (strides := _strides(node, inputs[0])) is None:
        return None
    return [(0, View(tuple(output.shape), tuple(strides), output.dtype, inputs[0].buffer)) for output in node.outputs]
