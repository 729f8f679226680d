"""The distillation loss, against PyTorch on whole logits."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.nn import functional

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.masked_loss import Targets
from mlx_mlm.ops.teacher_loss import Logits, Mixture, teacher_loss

ROWS, SIZE = 13, 1100


def draws():
    rng = np.random.default_rng(0)
    student = [rng.standard_normal(shape, np.float32) for shape in [(ROWS, 6), (SIZE, 6), (SIZE,)]]
    # A wider teacher that is like the student, so that they agree on some rows.
    teacher = [np.hstack([part, 0.6 * rng.standard_normal((len(part), 3), np.float32)]) for part in student[:2]]
    ids = np.where(np.arange(ROWS) % 2, (student[0] @ student[1].T + student[2]).argmax(1), rng.integers(0, SIZE, ROWS))
    weights = np.array([1, 0.5, 0, 2, *[1] * 7, 0, 0], np.float32)
    return student, [*teacher, student[2] / 2], ids, weights


@pytest.mark.parametrize("gradients", ["all", "hidden"])
@pytest.mark.parametrize("mixture", [Mixture(0.7, 2.0, 0.1), Mixture(1.0, 0.1)])
def test_sums_and_gradients_equal_pytorch(path, mixture, gradients):
    student, teacher, ids, weights = draws()
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in student]
    ours, theirs = functional.linear(*leaves), functional.linear(*(torch.tensor(array).double() for array in teacher))
    share, heat, smoothing = mixture
    hard = functional.cross_entropy(ours, torch.tensor(ids), label_smoothing=smoothing, reduction="none")
    softened = [(logits / heat).log_softmax(1) for logits in (ours, theirs)]
    soft = heat**2 * functional.kl_div(*softened, log_target=True, reduction="none").sum(1)
    hits = [ours.argmax(1) == other for other in (torch.tensor(ids), theirs.argmax(1))]
    expected = [(term * torch.tensor(weights)).sum() for term in ((1 - share) * hard + share * soft, hard, soft, *hits)]
    expected[0].backward()

    def sums(arrays):
        others = Logits(*map(mx.array, teacher)), Targets(mx.array(ids), mx.array(weights)), mixture
        return tuple(teacher_loss(Logits(*arrays), *others, gradients=gradients, chunk_rows=4))

    got, slopes = mx.value_and_grad(sums)(list(map(mx.array, student)))
    assert 0 < expected[4] < weights.sum()
    np.testing.assert_allclose(list(map(float, got)), [value.item() for value in expected], rtol=2e-5)
    for slope, leaf in zip(slopes, leaves, strict=True):
        np.testing.assert_allclose(slope, leaf.grad, atol=3e-5)
    if path == "fast" and dispatch.backend() == "native":
        assert dispatch.OPS["teacher_loss"].choice().path == "native"


def test_logits_of_different_sizes_are_refused():
    student, teacher, ids, weights = draws()
    short = Logits(mx.array(teacher[0]), mx.array(teacher[1][:-1]), None)
    with pytest.raises(ValueError, match="one shape"):
        teacher_loss(Logits(*map(mx.array, student)), short, Targets(mx.array(ids), mx.array(weights)), Mixture(1, 1))
