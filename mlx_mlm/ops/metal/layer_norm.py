"""The layer norm's kernels. They read float32, and write and take gradients in the dtype of the next product."""

from typing import Any

import mlx.core as mx

from mlx_mlm.ops.gradients import custom_function
from mlx_mlm.ops.metal.launch import LANES, UNUSED, Output, launch

MAX_WIDTH = 1024  # A lane holds four values for every 32nd column, and more would not fit its registers.
SIMDGROUPS = 4
ROWS = 8  # One SIMD group sums the weight's gradient over this many rows.


def layer_norm(eps: float, dtype: mx.Dtype, x: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
    rows, width = x.shape

    def run(name: str, inputs: dict[str, mx.array], outputs: dict[str, Output], parts: int, **more: int) -> Any:
        return launch(
            name,
            {**inputs, "eps": mx.array(eps, mx.float32)},
            outputs,
            template={"T": dtype, "WIDTH": width, "BIASED": bool(bias), "SIMDGROUPS": SIMDGROUPS, **more},
            threads=(LANES * parts, 1, 1),
            group=(LANES * SIMDGROUPS, 1, 1),
            headers=("common.h", "layer_norm.h"),
        )

    @custom_function
    def forward(x: mx.array, weight: mx.array, *bias: mx.array) -> mx.array:
        # "bias" is the name of a type in Metal.
        inputs = {"x": x, "weight": weight, "offset": bias[0] if bias else weight}
        return run("layer_norm", inputs, {"y": (x.shape, dtype)}, rows)[0]

    @forward.vjp
    def _(primals: Any, dy: mx.array, _output: mx.array) -> list[mx.array]:
        parts = -(-rows // ROWS)
        sums: Output = ((parts, width), mx.float32)
        inputs = {"x": primals[0], "weight": primals[1], "dy": dy}
        outputs = {"dx": (x.shape, mx.float32), "dweight": sums, "doffset": sums if bias else (UNUSED, mx.float32)}
        dx, *partial = run("layer_norm_backward", inputs, outputs, parts, ROWS=ROWS)
        return [dx, *(each.sum(axis=0) for each in partial[: 1 + len(bias)])]

    return forward(x, weight, *bias)
