"""The kernel between attention's products: the mask, the softmax and dropout in one pass, forward or backward."""

from typing import TYPE_CHECKING

import mlx.core as mx

from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.metal.launch import LANES, UNUSED, launch

if TYPE_CHECKING:
    from mlx_mlm.ops.attention_weights import BlockInfo

SIMDGROUPS = 4


def dropout_inputs(dropout: Dropout | None) -> dict[str, mx.array]:
    """The two numbers that ``dropout_factor`` in common.h needs."""
    _, threshold, scale = dropout.numbers if dropout else (0, 0, 1)
    return {"threshold": mx.array(int(threshold), mx.uint32), "kept_scale": mx.array(scale, mx.float32)}


def softmax_rows(scores: mx.array, info: "BlockInfo", dweights: mx.array | None) -> list[mx.array]:
    """The weights for scaled ``scores``; and given their gradient, that of the scores before scaling."""
    (spans, heads, queries, _), backward = scores.shape, dweights is not None
    inputs = {
        "scores": scores,
        "dweights": scores if dweights is None else dweights,
        "low": info.low,
        "high": info.high,
        "start": info.start,
        "seeds": info.seeds,
        "first_key": mx.array(info.keys.first, mx.int32),
        "key_step": mx.array(info.keys.step, mx.int32),
        "scale": mx.array(info.scale, mx.float32),
        **dropout_inputs(info.dropout),
    }
    results = launch(
        "softmax_rows",
        inputs,
        {"weights": (scores.shape, scores.dtype), "dscores": (scores.shape if backward else UNUSED, scores.dtype)},
        template={"T": scores.dtype, "DROPOUT": bool(info.dropout), "BACKWARD": backward, "SIMDGROUPS": SIMDGROUPS},
        threads=(LANES * queries, heads, spans),
        group=(LANES * SIMDGROUPS, 1, 1),
        headers=("common.h",),
    )
    return results if backward else results[:1]
