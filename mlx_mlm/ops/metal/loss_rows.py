"""Launches the Metal kernel that turns rows of logits into losses, predictions and gradients."""

import functools
from importlib import resources
from typing import Any

import mlx.core as mx

# Every Apple GPU runs threadgroups of this size, however many registers a kernel takes.
THREADS = 256


@functools.cache
def _kernel() -> Any:
    return mx.fast.metal_kernel(
        name="mlx_mlm_loss_rows",
        input_names=["logits", "bias", "ids", "weights", "smoothing"],
        output_names=["losses", "predictions", "gradients"],
        source=(resources.files("mlx_mlm.ops.metal") / "loss_rows.metal").read_text(encoding="utf-8"),
    )


def loss_rows(
    logits: mx.array, bias: mx.array, ids: mx.array, weights: mx.array, smoothing: float, gradient: bool
) -> tuple[mx.array, mx.array, mx.array | None]:
    """Cross-entropy of each row of ``logits + bias`` against ``ids``, computed in float32.

    ``logits`` is (rows, vocabulary) in float32, float16 or bfloat16; ``bias`` (vocabulary,) and ``weights`` (rows,)
    are float32; ``ids`` (rows,) is int32.

    Returns the unweighted losses (rows,), each row's first arg-max (rows,) and, if ``gradient``, weight times the
    loss's gradient, with the shape and dtype of ``logits``. A row of weight 0 gives 0, -1 and zeros, whatever it
    holds. Any other row gives a NaN loss and gradient if its id is out of range or a logit is NaN or +inf.
    """
    rows = logits.shape[0]
    losses, predictions, gradients = _kernel()(
        inputs=[logits, bias, ids, weights, mx.array(smoothing, mx.float32)],
        template=[("T", logits.dtype), ("THREADS", THREADS), ("GRADIENT", gradient)],
        grid=(THREADS, rows, 1),
        threadgroup=(THREADS, 1, 1),
        # The kernel's outputs are fixed, so without a gradient it gets one element that it leaves alone.
        output_shapes=[(rows,), (rows,), logits.shape if gradient else (1,)],
        output_dtypes=[mx.float32, mx.int32, logits.dtype],
    )
    return losses, predictions, gradients if gradient else None
