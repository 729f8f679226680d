"""Flash attention for packed documents, windows and patterns, with rotary positions and dropout. It stores no score."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from mlx_mlm.ops.blocks import columns_of, joined_like
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.gradients import as_list, custom_function
from mlx_mlm.ops.layout import Layout, Selection
from mlx_mlm.ops.metal.launch import Output, launch
from mlx_mlm.ops.metal.softmax_rows import dropout_inputs
from mlx_mlm.ops.rotary import Theta, rotation_table

HEAD_SIZE = 64
TILE = 32  # tokens that a threadgroup owns
THREADS = 128


def flash_attention(
    projections: Sequence[mx.array],
    layout: Layout,
    heads: int,
    selection: Selection | None,
    radius: int | None,
    theta: Theta | None,
    dropout: Dropout | None,
) -> mx.array:
    dtype, width = projections[0].dtype, heads * HEAD_SIZE
    queries, keys = len(projections[0]), len(projections[-1])
    low, high, start, positions = layout.starts, layout.ends, layout.starts, layout.offsets
    if radius is not None:
        tokens = mx.arange(keys)
        low, high = mx.maximum(low, tokens - radius), mx.minimum(high, tokens + radius + 1)
    # Without a pattern the mask is symmetric, so the same bounds also give the queries that attend to a key.
    key_bounds = query_bounds = {"low": low, "high": high}
    if layout.key_ends is not None:
        first_queries = mx.searchsorted(layout.key_ends, mx.arange(1, keys + 1)).astype(mx.int32)
        key_bounds = {"low": low, "high": mx.minimum(high, layout.key_ends)}
        query_bounds = {"low": mx.maximum(low, first_queries), "high": high}
    # Without ranks, the kernels read neither array.
    query_ranks, key_ranks = (positions, positions) if layout.ranks is None else (layout.ranks[0], layout.ranks[1])
    if selection is not None:
        index = selection.index
        key_bounds = {name: bound[index] for name, bound in key_bounds.items()}
        query_bounds = {name: mx.searchsorted(index, bound).astype(mx.int32) for name, bound in query_bounds.items()}
        start, positions = start[index], positions[index]
        query_ranks = positions if layout.ranks is None else query_ranks[index]
    common = {
        "start": start,
        "seeds": mx.array([0], mx.uint32) if dropout is None else dropout.seeds(),
        "query_positions": positions,
        "key_positions": layout.offsets,
        "query_ranks": query_ranks,
        "key_ranks": key_ranks,
        "rotations": rotation_table(1, HEAD_SIZE, 1.0)
        if theta is None
        else rotation_table(layout.length, HEAD_SIZE, theta),
        "width": mx.array(width, mx.int32),
        **dropout_inputs(dropout),
    }

    variant = {"ROTARY": theta is not None, "DROPOUT": dropout is not None, "RANKS": layout.ranks is not None}

    def run(name: str, primals: Sequence[mx.array], owned: int, inputs: dict[str, mx.array], **outputs: Output) -> Any:
        q, k, v = columns_of(primals)
        arrays = {"queries": q.array, "keys": k.array, "values": v.array}
        columns = {"key_column": mx.array(k.first, mx.int32), "value_column": mx.array(v.first, mx.int32)}
        return launch(
            name,
            arrays | columns | common | inputs,
            outputs,
            template={"T": dtype, **variant},
            threads=(THREADS * -(-owned // TILE), heads, 1),
            group=(THREADS, 1, 1),
            headers=("common.h", "flash.h"),
        )

    like_queries, like_keys = ((queries, width), dtype), ((keys, width), dtype)
    by_head = ((heads, queries), mx.float32)

    @custom_function
    def forward(*primals: mx.array) -> list[mx.array]:
        return run("flash_forward", primals, queries, key_bounds, result=like_queries, log_totals=by_head)

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        primals, (result, log_totals) = as_list(primals), outputs
        saved = {"dresult": cotangents[0], "log_totals": log_totals}
        inputs = key_bounds | saved | {"result": result}
        dq, means = run("flash_queries", primals, queries, inputs, dqueries=like_queries, means=by_head)
        inputs = query_bounds | saved | {"means": means}
        dk, dv = run("flash_keys", primals, keys, inputs, dkeys=like_keys, dvalues=like_keys)
        return joined_like(primals, [dq, dk, dv])

    return forward(*projections)[0]
