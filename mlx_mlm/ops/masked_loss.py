"""The fused masked loss: cross-entropy over a vocabulary, without ever holding all the logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Kernel, Op, Trial, sample
from mlx_mlm.ops.metal import loss_rows as metal
from mlx_mlm.ops.sampling import sample_rows
from mlx_mlm.ops.vocabulary_loss import GRADIENT_COUNTS, Gradients, chunk_size, in_chunks, or_zeros, summed_loss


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
    the cost: any other gradient is still computed correctly on demand.
    """
    return sampled_loss(
        hidden, vocabulary, bias, targets, None, smoothing=label_smoothing, gradients=gradients, chunk_rows=chunk_rows
    )[0]


def sampled_loss(
    hidden: mx.array,
    vocabulary: mx.array,
    bias: mx.array | None,
    targets: Targets,
    seeds: mx.array | None,
    *,
    smoothing: float = 0.0,
    gradients: Gradients = "all",
    chunk_rows: int | None = None,
) -> tuple[LossSums, mx.array]:
    """:func:`masked_loss`, and from the same logits a token for each row, or -1 where the weight is zero.

    Each token is sampled with the row's uint32 seed in ``seeds`` (targets,). Without seeds, it is the arg-max.
    """
    _check(hidden, vocabulary, bias, targets, smoothing, gradients, chunk_rows)
    ids, weights = mx.stop_gradient(targets.ids.astype(mx.int32)), mx.stop_gradient(targets.weights.astype(mx.float32))
    if hidden.shape[0] == 0:
        return LossSums(*[hidden.astype(mx.float32).sum()] * 3), ids

    def compute(count: int, *arrays: mx.array) -> list[mx.array]:
        return _op(*arrays, ids, weights, smoothing, count, chunk_rows, seeds)

    loss, tokens = summed_loss(compute, [hidden, vocabulary, or_zeros(bias, vocabulary)], weights, gradients)
    predictions, samples = (tokens, tokens) if seeds is None else (tokens[:, 0], tokens[:, 1])
    return LossSums(loss, mx.inner((predictions == ids).astype(mx.float32), weights), weights.sum()), samples


def score_targets(
    hidden: mx.array, vocabulary: mx.array, bias: mx.array | None, targets: Targets
) -> tuple[mx.array, mx.array]:
    """Each row's unweighted loss and most likely token, for evaluation. Rows of weight zero give 0 and -1."""
    ids, weights = targets.ids.astype(mx.int32), targets.weights.astype(mx.float32)
    losses, predictions = _op(hidden, vocabulary, or_zeros(bias, vocabulary), ids, weights, 0.0, 0, None)
    return losses, predictions


def logit_bytes(rows: int, size: int, width: int, dtype: mx.Dtype) -> int:
    """The memory that a chunk's logits, and the arrays made from them, take for ``rows`` targets."""
    path = _op.choice(_Class(dtype, True)).path
    each = {"native": 4, "metal": 2 * dtype.size, "reference": 24}[path]
    return each * size * chunk_size(max(1, rows), size, width, native=path == "native")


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
    if gradients not in GRADIENT_COUNTS:
        raise ValueError(f"Expected gradients to be one of {', '.join(GRADIENT_COUNTS)}, got {gradients!r}.")
    if chunk_rows is not None and chunk_rows < 1:
        raise ValueError(f"Expected chunk_rows of at least 1, got {chunk_rows}.")


def reference_rows(
    logits: mx.array, bias: mx.array, ids: mx.array, weights: mx.array, smoothing: float, gradient: bool
) -> tuple[mx.array, mx.array, mx.array | None]:
    """For each row of logits: its unweighted loss, its arg-max, and the weighted gradient."""
    size, active = logits.shape[1], weights != 0
    scores = logits.astype(mx.float32) + bias
    scores = scores - scores.max(axis=1, keepdims=True)
    powers = mx.exp(scores)
    total = powers.sum(axis=1)
    known = mx.clip(ids, 0, size - 1)
    losses = mx.log(total) - (1 - smoothing) * mx.take_along_axis(scores, known[:, None], axis=1)[:, 0]
    if smoothing:
        losses = losses - smoothing * scores.mean(axis=1)
    losses = mx.where(active, mx.where(known == ids, losses, mx.nan), 0)
    predictions = mx.where(active, scores.argmax(axis=1).astype(mx.int32), -1)
    if not gradient:
        return losses, predictions, None
    wanted = (mx.arange(size) == ids[:, None]) * (1 - smoothing) + smoothing / size
    dlogits = (powers / total[:, None] - wanted) * weights[:, None]
    return losses, predictions, mx.where(active[:, None], dlogits, 0).astype(logits.dtype)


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
    seeds: mx.array | None = None,
) -> list[mx.array]:
    """Losses; predictions, or with ``seeds`` (rows, 2) predictions and samples; the first ``gradients`` gradients."""

    def scored(logits: mx.array, part: slice) -> tuple[mx.array, mx.array, mx.array | None]:
        losses, tokens, dlogits = by_rows(logits, bias, ids[part], weights[part], smoothing, gradients > 0)
        if seeds is not None:
            samples = sample_rows(logits.astype(mx.float32) + bias, seeds[part])
            tokens = mx.stack([tokens, mx.where(weights[part] != 0, samples, -1)], axis=1)
        return losses, tokens, dlogits

    return in_chunks(scored, hidden, vocabulary, gradients, chunk_rows)


def _native(
    hidden: mx.array,
    vocabulary: mx.array,
    bias: mx.array,
    ids: mx.array,
    weights: mx.array,
    smoothing: float,
    gradients: int,
    chunk_rows: int | None,
    seeds: mx.array | None = None,
) -> list[mx.array]:
    chunk_rows = chunk_rows or chunk_size(hidden.shape[0], *vocabulary.shape, native=True)
    tokens = ids.shape if seeds is None else (len(ids), 2)
    shapes = [ids.shape, tokens, hidden.shape, vocabulary.shape, bias.shape][: 2 + gradients]
    inputs = [*native.as_float32(hidden, vocabulary, bias), ids, weights, seeds]
    losses, predictions, *ready = native.run("masked_loss", inputs, shapes, [smoothing, chunk_rows])
    return [losses, predictions.view(mx.int32), *ready]


def _metal(*arguments: Any) -> list[mx.array]:
    return _in_chunks(metal.loss_rows, *arguments)


def _small_targets() -> tuple[mx.array, mx.array]:
    return mx.array([5, 1300, -100, 0, 77, 1, 2, 3, 4, 1299]), mx.array([1, 0.5, 0, 2, 1, 1, 1, 1, 1, 1])


def _self_check(function: Any) -> list[mx.array]:
    arguments = (sample(10, 8), sample(1301, 8), sample(1301), *_small_targets())
    sampled = function(*arguments, 0.0, 1, 8, mx.arange(10, dtype=mx.uint32))
    return [*function(*arguments, 0.1, 3, 8), *function(*arguments, 0.0, 0, None), *sampled]


class _Class(NamedTuple):
    dtype: mx.Dtype
    backward: bool


def _classify(hidden: mx.array, *others: Any) -> _Class:
    _vocabulary, _bias, _ids, _weights, _smoothing, gradients, *_ = others
    return _Class(hidden.dtype, gradients > 0)


def _trial(kind: _Class, full_size: bool) -> Trial:
    # A threadgroup reads the small vocabulary in two sweeps, and its last chunk is in Metal's constant memory.
    size, width, chunk_rows = (30522, 64, None) if full_size else (1301, 8, 8)
    ids, weights = (mx.arange(256), mx.ones(256)) if full_size else _small_targets()

    def call(function: Any, *arrays: mx.array) -> list[mx.array]:
        losses, predictions, *gradients = function(*arrays, 0.1, 3 if kind.backward else 0, chunk_rows)
        return [losses, predictions, *(gradient.astype(kind.dtype) for gradient in gradients)]

    return Trial(call, [sample(len(ids), width, dtype=kind.dtype), sample(size, width), sample(size), ids, weights])


_op = Op(
    "masked_loss",
    functools.partial(_in_chunks, reference_rows),
    _self_check,
    native=_native,
    metal=Kernel(_metal, _trial, lambda dtype: [_Class(dtype, True)], _classify),
)
