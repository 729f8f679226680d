"""Launches the Metal kernel that turns rows of logits into losses, predictions and gradients."""

import mlx.core as mx

from mlx_mlm.ops.metal.launch import UNUSED, launch

# Every Apple GPU runs threadgroups of this size, however many registers a kernel takes.
THREADS = 256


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
    losses, predictions, gradients = launch(
        "loss_rows",
        {"logits": logits, "bias": bias, "ids": ids, "weights": weights, "smoothing": mx.array(smoothing, mx.float32)},
        {
            "losses": ((rows,), mx.float32),
            "predictions": ((rows,), mx.int32),
            "gradients": (logits.shape if gradient else UNUSED, logits.dtype),
        },
        template={"T": logits.dtype, "THREADS": THREADS, "GRADIENT": gradient},
        threads=(THREADS, rows, 1),
        group=(THREADS, 1, 1),
    )
    return losses, predictions, gradients if gradient else None
