"""The kernel between attention's products: the mask, the softmax and dropout in one pass, forward or backward."""

from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.metal.launch import LANES, UNUSED, launch

if TYPE_CHECKING:
    from mlx_mlm.ops.attention_weights import BlockContext

SIMDGROUPS = 4


def dropout_inputs(dropout: Dropout | None) -> dict[str, mx.array]:
    """The two numbers that ``dropout_factor`` in common.h needs."""
    _, threshold, scale = dropout.numbers if dropout else (0, 0, 1)
    return {"threshold": mx.array(int(threshold), mx.uint32), "kept_scale": mx.array(scale, mx.float32)}


def softmax_rows(scores: mx.array, context: "BlockContext", dweights: mx.array | None) -> list[mx.array]:
    """The weights for scaled ``scores``; and given their gradient, that of the scores before scaling."""
    (spans, heads, queries, _), backward = scores.shape, dweights is not None
    inputs = {
        "scores": scores,
        "dweights": scores if dweights is None else dweights,
        "low": context.low,
        "high": context.high,
        "start": context.start,
        "seeds": context.seeds,
        "first_key": mx.array(context.keys.first, mx.int32),
        "key_step": mx.array(context.keys.step, mx.int32),
        "scale": mx.array(context.scale, mx.float32),
        **dropout_inputs(context.dropout),
    }
    results = launch(
        "softmax_rows",
        inputs,
        {"weights": (scores.shape, scores.dtype), "dscores": (scores.shape if backward else UNUSED, scores.dtype)},
        template={"T": scores.dtype, "DROPOUT": bool(context.dropout), "BACKWARD": backward, "SIMDGROUPS": SIMDGROUPS},
        threads=(LANES * queries, heads, spans),
        group=(LANES * SIMDGROUPS, 1, 1),
        headers=("common.h",),
    )
    return results if backward else results[:1]
