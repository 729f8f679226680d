"""The activation's kernel, forward and backward. Each reads and writes its arrays once."""

import mlx.core as mx

from mlx_mlm.ops.gradients import custom_function
from mlx_mlm.ops.metal.launch import LANES, launch

RUN = 4  # columns for each thread


def activation(x: mx.array, number: int, gated: bool) -> mx.array:
    """The function of that ``number`` in activation.h, on ``x`` (rows, width), in the dtype of ``x``."""
    rows, width = x.shape[0], x.shape[1] // 2 if gated else x.shape[1]

    def run(x: mx.array, dy: mx.array | None) -> mx.array:
        return launch(
            "activation",
            {"x": x, "dy": x if dy is None else dy},
            {"result": ((rows, width) if dy is None else x.shape, x.dtype)},
            template={"T": x.dtype, "FUNCTION": number, "GATED": gated, "BACKWARD": dy is not None, "RUN": RUN},
            threads=(width // RUN, rows, 1),
            group=(LANES, 4, 1),
            headers=("common.h", "activation.h"),
        )[0]

    forward = custom_function(lambda x: run(x, None))
    forward.vjp(lambda x, dy, _output: run(x, dy))
    return forward(x)
