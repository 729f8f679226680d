"""The fused masked loss: cross-entropy over a vocabulary, without ever holding all the logits.

The loss is linear in its cotangent, so the forward pass can finish the gradients while a chunk's logits are at hand.
That makes three matrix products, where computing the logits again would make four.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import mlx.core as mx

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample
from mlx_mlm.ops.gradients import after, custom_function

Gradients = Literal["all", "hidden", "none"]

_GRADIENT_COUNTS = {"none": 0, "hidden": 1, "all": 3}  # of hidden, vocabulary and bias, in that order
# Each chunk rewrites the whole gradient of the vocabulary matrix, so a GPU wants few, large ones.
CHUNK_ROWS = 1024
CHUNK_LOGITS = 2**26


class Targets(NamedTuple):
    """The right token for each row, and the row's weight. A row of weight zero is ignored, whatever its id.

    The weights are constants: no gradient reaches them.
    """

    ids: mx.array
    weights: mx.array


class LossSums(NamedTuple):
    """Weighted sums over the targets, float32 scalars. The mean loss is ``loss / weight``; accuracy, likewise."""

    loss: mx.array
    correct: mx.array
    weight: mx.array


def masked_loss(
    hidden: mx.array,
    vocabulary: mx.array,
    bias: mx.array | None,
    targets: Targets,
    *,
    label_smoothing: float = 0.0,
    gradients: Gradients = "all",
    chunk_rows: int | None = None,
) -> LossSums:
    """Cross-entropy of ``hidden`` (targets, width) against ``vocabulary`` (size, width) and ``bias`` (size,).

    Returns sums, not means, so that micro-batches with unequal numbers of targets add up exactly. The products run
    in the dtype of ``hidden``, and everything else in float32. A weighted id outside the vocabulary gives NaN.

    ``gradients`` says which to prepare: "none" to evaluate, "hidden" for a frozen vocabulary and bias. It changes only
    the cost: any other that is asked for later is still right.
    """
    _check(hidden, vocabulary, bias, targets, label_smoothing, gradients, chunk_rows)
    ids, weights = mx.stop_gradient(targets.ids.astype(mx.int32)), mx.stop_gradient(targets.weights.astype(mx.float32))
    if hidden.shape[0] == 0:
        return LossSums(*[hidden.astype(mx.float32).sum()] * 3)
    prepared = _GRADIENT_COUNTS[gradients]

    def compute(count: int, *arrays: mx.array) -> list[mx.array]:
        return _op(*arrays, ids, weights, label_smoothing, count, chunk_rows)

    @custom_function
    def forward(*arrays: mx.array) -> list[mx.array]:
        losses, predictions, *ready = compute(prepared, *arrays)
        return [mx.inner(losses, weights), predictions, *ready]

    @forward.vjp
    def _(primals: Any, cotangents: Any, outputs: Any) -> list[mx.array]:
        late = compute(3, *primals)[2 + prepared :] if prepared < 3 else []  # Lazy: free unless it is used.
        return [(g * cotangents[0]).astype(p.dtype) for g, p in zip([*outputs[2:], *late], primals, strict=True)]

    loss, predictions, *_ready = forward(hidden, vocabulary, _or_zeros(bias, vocabulary))
    return LossSums(loss, mx.inner((mx.stop_gradient(predictions) == ids).astype(mx.float32), weights), weights.sum())


def score_targets(
    hidden: mx.array, vocabulary: mx.array, bias: mx.array | None, targets: Targets
) -> tuple[mx.array, mx.array]:
    """Each row's unweighted loss and most likely token, for evaluation. Rows of weight zero give 0 and -1."""
    ids, weights = targets.ids.astype(mx.int32), targets.weights.astype(mx.float32)
    losses, predictions = _op(hidden, vocabulary, _or_zeros(bias, vocabulary), ids, weights, 0.0, 0, None)
    return losses, predictions


def logit_bytes(rows: int, size: int, width: int, dtype: mx.Dtype) -> int:
    """The memory that a chunk's logits, and the arrays made from them, take for ``rows`` targets."""
    path = _op.choice().path
    each = {"native": 4, "metal": 2 * dtype.size, "reference": 24}[path]
    return each * size * _chunk_rows(max(1, rows), size, width, native=path == "native")


def _chunk_rows(rows: int, size: int, width: int, *, native: bool) -> int:
    # On a CPU: enough rows to pay for a pass over the vocabulary matrix, and no more, so as to stay in cache.
    chunks = -(-rows // max(128, width // 2)) if native else max(1, rows // max(CHUNK_ROWS, CHUNK_LOGITS // size))
    return -(-rows // chunks)


def _or_zeros(bias: mx.array | None, vocabulary: mx.array) -> mx.array:
    return mx.zeros(vocabulary.shape[:1]) if bias is None else bias.astype(mx.float32)


def _check(
    hidden: mx.array,
    vocabulary: mx.array,
    bias: mx.array | None,
    targets: Targets,
    smoothing: float,
    gradients: str,
    chunk_rows: int | None,
) -> None:
    if hidden.ndim != 2 or vocabulary.ndim != 2 or hidden.shape[1] != vocabulary.shape[1]:
        raise ValueError(
            f"Expected hidden (targets, width) and vocabulary (size, width), got {hidden.shape} and {vocabulary.shape}."
        )
    if bias is not None and bias.shape != vocabulary.shape[:1]:
        raise ValueError(f"Expected a bias of shape {vocabulary.shape[:1]}, got {bias.shape}.")
    if not targets.ids.shape == targets.weights.shape == hidden.shape[:1]:
        raise ValueError(
            f"Expected {hidden.shape[0]} ids and weights, got shapes {targets.ids.shape} and {targets.weights.shape}."
        )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"Expected label_smoothing from 0 to 1, got {smoothing}.")
    if gradients not in _GRADIENT_COUNTS:
        raise ValueError(f"Expected gradients to be one of {', '.join(_GRADIENT_COUNTS)}, got {gradients!r}.")
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"Expected chunk_rows of at least 1, got {chunk_rows}.")


def _reference_rows(
    logits: mx.array, bias: mx.array, ids: mx.array, weights: mx.array, smoothing: float, gradient: bool
) -> tuple[mx.array, mx.array, mx.array | None]:
    """For each row of logits: its unweighted loss, its arg-max, and the weighted gradient."""
    size, live = logits.shape[1], weights != 0
    scores = logits.astype(mx.float32) + bias
    scores = scores - scores.max(axis=1, keepdims=True)
    total = mx.logsumexp(scores, axis=1)
    known = mx.clip(ids, 0, size - 1)
    losses = total - (1 - smoothing) * mx.take_along_axis(scores, known[:, None], axis=1)[:, 0]
    if smoothing:
        losses = losses - smoothing * scores.mean(axis=1)
    losses = mx.where(live, mx.where(known == ids, losses, mx.nan), 0)
    predictions = mx.where(live, scores.argmax(axis=1).astype(mx.int32), -1)
    if not gradient:
        return losses, predictions, None
    wanted = (mx.arange(size) == ids[:, None]) * (1 - smoothing) + smoothing / size
    slopes = (mx.exp(scores - total[:, None]) - wanted) * weights[:, None]
    return losses, predictions, mx.where(live[:, None], slopes, 0).astype(logits.dtype)


def _metal_rows(*arguments: Any) -> tuple[mx.array, mx.array, mx.array | None]:
    from mlx_mlm.ops.metal.loss_rows import loss_rows

    return loss_rows(*arguments)


def _in_chunks(
    by_rows: Callable[..., Any],
    hidden: mx.array,
    vocabulary: mx.array,
    bias: mx.array,
    ids: mx.array,
    weights: mx.array,
    smoothing: float,
    gradients: int,
    chunk_rows: int | None,
) -> list[mx.array]:
    """Losses, predictions and the first ``gradients`` gradients. MLX does the products, and ``by_rows`` the rest."""
    rows, matrix = hidden.shape[0], vocabulary.astype(hidden.dtype)
    chunk_rows = chunk_rows or _chunk_rows(rows, *matrix.shape, native=False)
    pieces: list[list[mx.array]] = []
    sums: list[mx.array] = []
    for first in range(0, rows, chunk_rows):
        cut = slice(first, first + chunk_rows)
        # A chunk starts only when the one before has let go of its logits.
        (states,) = after([hidden[cut]], [*pieces[-1], *sums] if pieces else [])
        losses, predictions, slopes = by_rows(states @ matrix.T, bias, ids[cut], weights[cut], smoothing, gradients > 0)
        pieces.append([losses, predictions, *([(slopes @ matrix).astype(mx.float32)] if gradients else [])])
        if gradients > 1:
            own = [(slopes.T @ states).astype(mx.float32), (mx.ones_like(slopes[:, 0]) @ slopes).astype(mx.float32)]
            sums = [a + b for a, b in zip(sums, own, strict=True)] if sums else own
    return [*(mx.concatenate(list(column)) for column in zip(*pieces, strict=True)), *sums]


def _native(
    hidden: mx.array,
    vocabulary: mx.array,
    bias: mx.array,
    ids: mx.array,
    weights: mx.array,
    smoothing: float,
    gradients: int,
    chunk_rows: int | None,
) -> list[mx.array]:
    chunk_rows = chunk_rows or _chunk_rows(hidden.shape[0], *vocabulary.shape, native=True)
    shapes = [ids.shape, ids.shape, hidden.shape, vocabulary.shape, bias.shape][: 2 + gradients]
    inputs = [*native.widened(hidden, vocabulary, bias), ids, weights]
    losses, predictions, *ready = native.run("masked_loss", inputs, shapes, [smoothing, chunk_rows])
    return [losses, predictions.view(mx.int32), *ready]


def _exercise(function: Any) -> list[mx.array]:
    # A threadgroup reads this vocabulary in two sweeps, and the last chunk is small enough for Metal's constant memory.
    ids, weights = mx.array([5, 1300, -100, 0, 77, 1, 2, 3, 4, 1299]), mx.array([1, 0.5, 0, 2, 1, 1, 1, 1, 1, 1])
    arguments = (sample(1301, 8), sample(1301), ids, weights)
    results = [*function(sample(10, 8), *arguments, 0.1, 3, 8), *function(sample(10, 8), *arguments, 0.0, 0, None)]
    if dispatch.backend() == "metal":  # There each dtype is a kernel of its own.
        for dtype in (mx.float16, mx.bfloat16):
            results += [r.astype(dtype) for r in function(sample(10, 8).astype(dtype), *arguments, 0.0, 1, None)]
    return results


_op = Op(
    "masked_loss",
    functools.partial(_in_chunks, _reference_rows),
    _exercise,
    metal=functools.partial(_in_chunks, _metal_rows),
    native=_native,
)
