"""Making the product build the graph that it builds on a Mac, and catching that graph before it is evaluated.

The product keeps the kernels and choices that it makes meanwhile, so a process that has done this cannot train.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_mlm.ops import dispatch

from .graph import Arrays, nodes_of
from .stand_ins import metal_primitives

PATHS = ("plain", "kernels")  # of our Metal kernels, only that of the loss; or all


@contextmanager
def forced_choices(path: str) -> Iterator[None]:
    """Every op takes what ``path`` allows, with no self-check."""

    def choose(op: dispatch.Op, _backend: str) -> dispatch.Choice:
        if "metal" in op.fast and (path == "kernels" or op.name == "masked_loss"):
            return dispatch.Choice("metal", "modelled", op.fast["metal"])
        return dispatch.Choice("reference", "modelled", op.reference)

    for op in dispatch.OPS.values():
        op.choices.clear()
    with patch.object(dispatch.Op, "_choose", choose):
        yield


@contextmanager
def on_a_mac(path: str) -> Iterator[None]:
    """The product's switches all ask MLX for the device, so this changes MLX's answer, and not the switches."""
    with (
        patch.object(mx, "default_device", lambda: mx.gpu),
        patch.object(mx.metal, "is_available", lambda: True),
        metal_primitives(),
        forced_choices(path),
    ):
        yield


class _Caught(BaseException):
    """Not an Exception, so that none of the product's handlers takes it."""


def first_evaluation(work: Callable[[], object]) -> Arrays:
    """Run ``work`` up to the first ``mx.eval`` of anything that depends on a weight, and give that call's arrays."""
    evaluate = mx.eval

    def catch(*trees: Any) -> None:
        arrays = [leaf for leaf in dict(tree_flatten(trees)).values() if isinstance(leaf, mx.array)]
        if any(node.stand_in for node in nodes_of(arrays)):
            raise _Caught(arrays)
        evaluate(arrays)

    try:
        with patch.object(mx, "eval", catch):
            work()
    except _Caught as caught:
        return caught.args[0]
    raise ValueError("The workload evaluated nothing that depends on a weight.")
