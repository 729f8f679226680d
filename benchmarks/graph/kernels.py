"""The kernels that MLX's Metal back end launches for one node, with the bytes that they read and write.

Each distinct input is read once and each output written once: no cache holds an array from one kernel to the next,
and a product's repeated reads of its tiles are free. Only products count as FLOPs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .graph import Node, identity
from .views import View

LINEAR, BATCHED, FUSED_ATTENTION, OURS = "linear product", "batched product", "fused attention", "our kernel"
COPY, ELEMENTWISE, GATHER, NORM, REDUCTION = "copy", "elementwise", "gather, scatter", "norm", "reduction"
ROTARY, SOFTMAX = "rotary", "softmax"


class Kernel(NamedTuple):
    """One launch."""

    kind: str
    name: str
    bytes: int
    flops: float
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]


class Encoder:
    """Collects the kernels of a node. ``reusable`` says that nothing else reads the memory of its first input."""

    def __init__(self, node: Node, inputs: list[View], *, reusable: bool) -> None:
        self.node, self.inputs, self.reusable = node, list(inputs), reusable
        self.name = (node.stand_in and node.stand_in.title) or node.primitive
        self.outputs = [View.fresh(array) for array in node.outputs]
        self.kernels: list[Kernel] = []
        self._sources: list[object] = [identity(array) for array in node.inputs]

    def launch(self, kind: str, name: str, read: Sequence[View], written: Sequence[View], flops: float = 0) -> None:
        size = sum(view.bytes for view in (*read, *written))
        self.kernels.append(Kernel(kind, name, size, flops, tuple(read), tuple(written)))

    def launch_main(self, kind: str, flops: float = 0) -> None:
        """The kernel that reads the inputs and writes the outputs."""
        if self.node.stand_in and self.node.stand_in.flops:
            flops = self.node.stand_in.flops(self.node.inputs)
        distinct = dict(zip(self._sources, self.inputs, strict=True))
        self.launch(kind, self.name, list(distinct.values()), self.outputs, flops)

    def copy_unless(self, suits: Callable[[View], bool], *indices: int) -> None:
        """Make a row-contiguous copy of each of these inputs, or by default of any, that the kernel cannot read."""
        for index in indices or range(len(self.inputs)):
            view = self.inputs[index]
            if not suits(view):
                self.inputs[index], self._sources[index] = View.fresh(view), object()
                self.launch(COPY, f"copy for {self.name}", [view], [self.inputs[index]])

    def start_from_first_input(self) -> None:
        """For a node that changes a part of its first input."""
        if not (self.reusable and self.inputs[0].dense and self.inputs[0].elements == self.outputs[0].elements):
            self.launch(COPY, f"copy for {self.name}", self.inputs[:1], self.outputs)


def _row_contiguous(view: View) -> bool:
    return view.row_contiguous


def _dense_rows(view: View) -> bool:
    return view.dense and view.strides[-1] == 1


def _elementwise(encoder: Encoder) -> None:
    """The result keeps the order in memory of a lone dense input, or of inputs that are all transposed."""
    arrays = [view for view in encoder.inputs if view.elements > 1]
    alike = arrays and all(view.shape == encoder.outputs[0].shape for view in arrays)
    if alike and ((len(arrays) == 1 and arrays[0].dense) or all(view.column_contiguous for view in arrays)):
        encoder.outputs = [View.fresh(view, arrays[0].strides) for view in encoder.outputs]
    encoder.launch_main(ELEMENTWISE)


def _product(encoder: Encoder) -> None:
    """Any strides will do between matrices, and between the rows or the columns of each."""
    encoder.copy_unless(lambda view: 1 in view.strides[-2:] or 1 in view.shape[-2:], 0, 1)
    shape = encoder.outputs[0].shape
    if math.prod(shape) == 1:  # An inner product is taken to be partial sums, their total, and a copy.
        encoder.launch_main(REDUCTION)
        encoder.launch(REDUCTION, "total of an inner product", [], [])
        encoder.launch(COPY, "result of an inner product", [], [])
    else:
        encoder.launch_main(LINEAR if len(shape) < 3 else BATCHED, 2 * math.prod(shape) * encoder.inputs[0].shape[-1])


def _copy(encoder: Encoder) -> None:
    encoder.launch_main(COPY)


def _concatenate(encoder: Encoder) -> None:
    for view in encoder.inputs:
        encoder.launch(COPY, encoder.name, [view], [View.fresh(view)])


def _pad(encoder: Encoder) -> None:
    encoder.launch(COPY, "fill for Pad", [], encoder.outputs)
    encoder.launch(COPY, encoder.name, encoder.inputs[:1], [View.fresh(encoder.inputs[0])])


def _slice_update(encoder: Encoder) -> None:
    encoder.start_from_first_input()
    update, part = encoder.inputs[1], View.fresh(encoder.inputs[1])
    overwrites = encoder.node.primitive.endswith("SliceUpdate")  # One that adds is named "SliceUpdate Sum".
    encoder.launch(COPY, encoder.name, [update] if overwrites else [update, part], [part])


def _gather(encoder: Encoder) -> None:
    encoder.launch(GATHER, encoder.name, [*encoder.outputs, *encoder.inputs[1:]], encoder.outputs)


def _scatter(encoder: Encoder) -> None:
    encoder.start_from_first_input()
    part = View.fresh(encoder.inputs[-1])
    encoder.launch(GATHER, encoder.name, [*encoder.inputs[1:], part], [part])


def _reduction(encoder: Encoder) -> None:
    encoder.launch_main(REDUCTION)


def _softmax(encoder: Encoder) -> None:
    encoder.copy_unless(_dense_rows)
    encoder.launch_main(SOFTMAX)


def _norm(encoder: Encoder) -> None:
    encoder.copy_unless(_dense_rows, 0)
    encoder.launch_main(NORM)


def _norm_gradient(encoder: Encoder) -> None:
    """The kernel writes the weight's gradient for every row. That, and the cotangent for a bias, are then summed."""
    encoder.copy_unless(_row_contiguous, 0, len(encoder.inputs) - 1)
    rows, *vectors = encoder.outputs
    encoder.launch(NORM, encoder.name, encoder.inputs, [rows, rows] if vectors else [rows])
    for vector in vectors:
        encoder.launch(NORM, f"column sums for {encoder.name}", [rows], [vector])


def _rotary(encoder: Encoder) -> None:
    def suits(view: View) -> bool:
        if view.row_contiguous or math.prod(view.shape[:-3]) == 1:
            return True
        heads, tokens, size = view.shape[-3:]
        return view.strides == (tokens * heads * size, size, heads * size, 1)

    encoder.copy_unless(suits, 0)
    encoder.launch_main(ROTARY)


def _attention(encoder: Encoder) -> None:
    """The result lies token by token, so joining its heads needs no copy."""
    encoder.copy_unless(lambda view: view.strides[-1] == 1)
    _, heads, tokens, size = encoder.outputs[0].shape
    encoder.outputs[0] = View.fresh(encoder.outputs[0], (tokens * heads * size, size, heads * size, 1))
    encoder.launch_main(FUSED_ATTENTION)


def _custom(encoder: Encoder) -> None:
    assert encoder.node.stand_in
    if encoder.node.stand_in.fills_outputs:
        for view in encoder.outputs:
            encoder.launch(COPY, f"fill for {encoder.name}", [], [view])
    if not encoder.node.stand_in.any_strides:
        encoder.copy_unless(_row_contiguous)
    encoder.launch_main(OURS)


# By how a primitive's name begins. Any other is elementwise, as is all that mx.compile has fused.
_RULES: dict[tuple[str, ...], Callable[[Encoder], object]] = {
    ("Given",): lambda _encoder: None,
    ("Matmul", "AddMM"): _product,
    ("Reshape", "Flatten", "Unflatten", "Contiguous", "View", "Full"): _copy,
    ("Concatenate",): _concatenate,
    ("Pad",): _pad,
    ("SliceUpdate", "DynamicSliceUpdate"): _slice_update,
    ("Gather", "DynamicSlice"): _gather,
    ("Scatter",): _scatter,
    ("Softmax", "LogSumExp"): _softmax,
    ("LayerNormVJP", "RMSNormVJP"): _norm_gradient,
    ("LayerNorm", "RMSNorm"): _norm,
    ("RoPE",): _rotary,
    ("ScaledDotProductAttention",): _attention,
    ("CustomKernel",): _custom,
}
_REDUCTIONS = ("Sum", "Prod", "Min", "Max", "And", "Or", "ArgReduce")


def encode(node: Node, inputs: list[View], *, reusable: bool) -> tuple[list[Kernel], list[View]]:
    """The kernels of a node that is not a view, and how its outputs lie in memory."""
    other = _reduction if node.primitive in _REDUCTIONS else _elementwise
    rule = next((rule for names, rule in _RULES.items() if node.primitive.startswith(names)), other)
    encoder = Encoder(node, inputs, reusable=reusable)
    rule(encoder)
    return encoder.kernels, encoder.outputs
