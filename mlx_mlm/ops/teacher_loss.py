"""The masked loss mixed with the divergence from a teacher's distribution. Logits are computed in chunks of rows."""

from typing import Any, NamedTuple

import mlx.core as mx

from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import Op, sample
from mlx_mlm.ops.gradients import delay_until
from mlx_mlm.ops.masked_loss import Targets, reference_rows
from mlx_mlm.ops.vocabulary_loss import Gradients, chunk_size, in_chunks, or_zeros, summed_loss


class Logits(NamedTuple):
    """``hidden`` (targets, width) times ``vocabulary`` (size, width) transposed, plus ``bias``; not yet computed."""

    hidden: mx.array
    vocabulary: mx.array
    bias: mx.array | None

    def arrays(self) -> list[mx.array]:
        return [self.hidden, self.vocabulary, or_zeros(self.bias, self.vocabulary)]


class Mixture(NamedTuple):
    """The loss is ``1 - share`` of the cross-entropy, and ``share`` of the divergence at ``temperature``."""

    share: float
    temperature: float
    label_smoothing: float = 0.0


class TeacherSums(NamedTuple):
    """Weighted sums over the targets. Only ``loss`` has a gradient."""

    loss: mx.array
    cross_entropy: mx.array
    divergence: mx.array  # KL(teacher || student), times the temperature squared
    correct: mx.array
    agreeing: mx.array  # the student's most likely token is the teacher's


def teacher_loss(
    student: Logits,
    teacher: Logits,
    targets: Targets,
    mixture: Mixture,
    *,
    gradients: Gradients = "all",
    chunk_rows: int | None = None,
) -> TeacherSums:
    """The widths may differ, but not the vocabulary sizes. The teacher gets no gradient. See also ``masked_loss``."""
    shapes = [(len(side.hidden), len(side.vocabulary)) for side in (student, teacher)]
    if shapes[0] != shapes[1]:
        raise ValueError(f"Expected logits of one shape, got {shapes[0]} and the teacher's {shapes[1]}.")
    constants = [*teacher.arrays(), targets.ids.astype(mx.int32), targets.weights.astype(mx.float32)]
    *teacher_arrays, ids, weights = map(mx.stop_gradient, constants)

    def compute(count: int, *arrays: mx.array) -> list[mx.array]:
        return _op(arrays, teacher_arrays, ids, weights, mixture, count, chunk_rows)

    loss, statistics = summed_loss(compute, student.arrays(), weights, gradients)
    totals = (statistics * weights[:, None]).sum(axis=0)
    return TeacherSums(loss, *(totals[column] for column in range(4)))


def teacher_bytes(rows: int, size: int, width: int) -> int:
    """The bytes that this loss needs for ``rows`` targets, in addition to ``logit_bytes``."""
    is_native = _op.choice().path == "native"
    return (4 if is_native else 36) * size * chunk_size(max(1, rows), size, width, native=is_native)


def _reference(
    student: Any, teacher: Any, ids: mx.array, weights: mx.array, mixture: Mixture, gradients: int, chunk: int | None
) -> list[mx.array]:
    (hidden, vocabulary, bias), (share, temperature, smoothing) = student, mixture
    matrix = teacher[1].astype(teacher[0].dtype)

    def softened(logits: mx.array, bias: mx.array) -> mx.array:
        scores = (logits.astype(mx.float32) + bias) / temperature
        return scores - mx.logsumexp(scores, axis=1, keepdims=True)

    def by_rows(logits: mx.array, part: slice) -> tuple[mx.array, mx.array, mx.array | None]:
        weight, active = weights[part], weights[part] != 0
        hard, predictions, dlogits = reference_rows(logits, bias, ids[part], weight, smoothing, gradients > 0)
        (states,) = delay_until([teacher[0][part]], [logits])  # so that one chunk's logits exist at a time
        ours, theirs = softened(logits, bias), softened(states @ matrix.T, teacher[2])
        wanted = mx.exp(theirs)
        soft = mx.where(active, temperature**2 * (wanted * (theirs - ours)).sum(axis=1), 0)
        hits = [(active & (predictions == other)).astype(mx.float32) for other in (ids[part], theirs.argmax(axis=1))]
        if dlogits is not None:
            dsoft = mx.where(active[:, None], (mx.exp(ours) - wanted) * (share * temperature * weight)[:, None], 0)
            dlogits = ((1 - share) * dlogits + dsoft).astype(logits.dtype)
        return (1 - share) * hard + share * soft, mx.stack([hard, soft, *hits], axis=1), dlogits

    return in_chunks(by_rows, hidden, vocabulary, gradients, chunk)


def _native(
    student: Any, teacher: Any, ids: mx.array, weights: mx.array, mixture: Mixture, gradients: int, chunk: int | None
) -> list[mx.array]:
    chunk = chunk or chunk_size(len(ids), *student[1].shape, native=True)
    shapes = [ids.shape, (len(ids), 4), *(array.shape for array in student)][: 2 + gradients]
    inputs = [*native.as_float32(*student), ids, weights, *native.as_float32(*teacher)]
    return native.run("teacher_loss", inputs, shapes, [mixture.label_smoothing, chunk, *mixture[:2]])


def _self_check(function: Any) -> list[mx.array]:
    student, teacher = [sample(5, 8), sample(1301, 8), sample(1301)], [sample(5, 6), sample(1301, 6), -sample(1301)]
    targets = mx.array([5, 1300, -100, 0, 77]), mx.array([1, 0.5, 0, 2, 1])
    return function(student, teacher, *targets, Mixture(0.7, 2.0, 0.1), 3, 3)


_op = Op("teacher_loss", _reference, _self_check, native=_native)
