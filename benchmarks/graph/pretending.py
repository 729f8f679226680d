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

# The ops that take their reference on each path. All keep the kernel of the loss.
LEFT_OUT = {
    "plain": ("attention", "activation", "layer_norm", "attention_weights", "fused_attention"),
    "fused": ("attention", "activation", "layer_norm", "attention_weights"),  # MLX's own kernel for the forward pass
    "simple": ("attention",),  # every kernel but flash attention
    "kernels": (),
}
PATHS = tuple(LEFT_OUT)


@contextmanager
def forced_choices(path: str) -> Iterator[None]:
    """Every op takes what ``path`` allows, with no self-check and no race."""

    def choose(op: dispatch.Op, kernel: Any, _shape_class: Any) -> dispatch.Choice:
        if op.name not in LEFT_OUT[path]:
            return dispatch.Choice("metal", "modelled", kernel.function)
        return dispatch.Choice("reference", "modelled", op.reference)

    def choose_without_classes(op: Any, _backend: str) -> dispatch.Choice:
        """For commits whose only kernel is that of the loss."""
        return dispatch.Choice("metal" if "metal" in op.fast else "reference", "", op.fast.get("metal", op.reference))

    hook = ("_metal_choice", choose) if hasattr(dispatch, "Kernel") else ("_choose", choose_without_classes)
    with patch.object(dispatch.Op, *hook):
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
