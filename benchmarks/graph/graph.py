"""A lazy MLX graph as a list of nodes, some of which stand in for what only Metal has."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx

from .extension import extension

Arrays = list[mx.array]


class StandIn(NamedTuple):
    """``flops`` is given the inputs. ``gradient`` is given the inputs, the cotangents and the outputs."""

    primitive: str  # MLX's name for it on Metal
    title: str = ""  # for reports, where that name says too little
    flops: Callable[[Arrays], float] | None = None
    gradient: Callable[[Arrays, Arrays, Arrays], Arrays] | None = None
    any_strides: bool = False  # a custom kernel that does not ask for row-contiguous inputs
    fills_outputs: bool = False  # a custom kernel with an init_value


class Node(NamedTuple):
    primitive: str
    inputs: Arrays
    outputs: Arrays
    arguments: list[int]  # a Transpose's axes, a Slice's steps or an AsStrided's strides
    stand_in: StandIn | None


_stand_ins: dict[str, StandIn] = {}
_serial = itertools.count()


def identity(array: mx.array) -> int:
    """The same for all Python objects that wrap one array of the graph."""
    return extension().identity(array)


def add_node(stand_in: StandIn, inputs: Sequence[mx.array], like: Sequence[mx.array], settings: str = "") -> Arrays:
    """Outputs with the shapes and dtypes of ``like``.

    ``mx.compile`` merges nodes with the same inputs and ``settings``. It never merges those that have no settings.
    """
    if not _stand_ins:
        extension().differentiate_with(_differentiate)
    label = f"{stand_in.primitive}({settings or next(_serial)})"
    _stand_ins[label] = stand_in
    return extension().stand_in(label, list(inputs), list(like))


def _differentiate(label: str, inputs: Arrays, cotangents: Arrays, outputs: Arrays) -> Arrays:
    stand_in = _stand_ins[label]
    if stand_in.gradient is None:
        raise ValueError(f"{stand_in.title or stand_in.primitive} has no gradient on Metal.")
    return stand_in.gradient(inputs, cotangents, outputs)


def given(like: mx.array) -> mx.array:
    """An array that is taken to be in memory already, such as a weight. It has no values."""
    return add_node(StandIn("Given"), [], [like])[0]


def nodes_of(outputs: Sequence[mx.array]) -> list[Node]:
    """All that evaluating ``outputs`` would run, each node after those that make its inputs."""
    nodes: list[Node] = []
    visited: set[int] = set()
    pending: list[mx.array | Node] = list(outputs)
    while pending:
        item = pending.pop()
        if isinstance(item, Node):
            nodes.append(item)
        elif identity(item) not in visited and (found := extension().producer(item)):
            label, inputs, siblings, arguments = found
            stand_in = _stand_ins.get(label)
            visited.update(map(identity, siblings))
            pending += [Node(stand_in.primitive if stand_in else label, inputs, siblings, arguments, stand_in), *inputs]
    return nodes
