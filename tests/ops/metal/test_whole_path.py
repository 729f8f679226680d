"""The public op on its Metal path: self-check, chunks, launcher, kernel and vjp."""

import logging

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm import masked_loss
from mlx_mlm.ops import dispatch
from mlx_mlm.ops.masked_loss import score_targets
from mlx_mlm.ops.metal import loss_rows
from tests.ops.metal.cases import ROUNDING, Problem

OP = dispatch.OPS["masked_loss"]


@pytest.fixture
def launches(gpu, mac, monkeypatch):
    """Takes the Metal path with no chance of falling back, and lists (rows, gradient) for each launch."""
    monkeypatch.setattr(OP, "choice", lambda _: dispatch.Choice("metal", "chosen by the test", OP.metal.function))
    seen, launch = [], loss_rows.loss_rows

    def recorded(logits, *others):
        seen.append((logits.shape[0], others[-1]))
        return launch(logits, *others)

    monkeypatch.setattr(loss_rows, "loss_rows", recorded)
    return seen


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize(("rows", "size"), [(1, 1027), (2, 257), (3, 31), (4, 1301), (5, 255), (6, 9), (7, 2050)])
def test_a_few_rows_match_pytorch(rows, size, dtype, launches):
    Problem.random(rows, size, dtype).assert_match_pytorch(label_smoothing=0.1 * (rows % 2))
    assert launches == [(rows, True)]


@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
def test_chunks_with_spare_rows_add_up_to_pytorchs_result(dtype, launches):
    problem = Problem.random(27, 301, dtype)
    for spare in (3, slice(8, 16), 26):
        problem.weights[spare], problem.ids[spare] = 0, -100
    problem.assert_match_pytorch(label_smoothing=0.1, chunk_rows=8)
    assert launches == [(8, True), (8, True), (8, True), (3, True)]


def test_a_tiny_vocabulary_without_a_bias_matches_pytorch(launches):
    problem = Problem.random(3, 5, mx.bfloat16)
    problem.bias = None
    problem.assert_match_pytorch()
    assert launches == [(3, True)]


def test_a_vocabulary_of_real_size_matches_pytorch(launches):
    Problem.random(3, 30522).assert_match_pytorch(label_smoothing=0.1, chunk_rows=2)
    assert launches == [(2, True), (1, True)]


def test_huge_logits_match_pytorch(launches):
    problem = Problem.random(5, 1027)
    problem.hidden, problem.bias = problem.hidden * 4096, None
    problem.assert_match_pytorch(label_smoothing=0.1)
    assert launches == [(5, True)]


@pytest.mark.parametrize("hint", ["hidden", "none"])
def test_gradients_that_were_not_prepared_still_match_pytorch(hint, launches):
    Problem.random(5, 301).assert_match_pytorch(gradients=hint)
    assert launches[0] == (5, hint != "none")


def test_evaluation_asks_the_kernel_for_no_gradient(launches):
    problem = Problem.random(5, 301)
    losses, predictions, _ = problem.pytorch()
    scores = score_targets(*problem.primals(), problem.targets())
    sums = masked_loss(*problem.primals(), problem.targets(), gradients="none")
    np.testing.assert_allclose(scores[0], losses, rtol=1e-5)
    np.testing.assert_array_equal(scores[1], predictions)
    assert sums.loss.item() == pytest.approx(losses @ problem.weights, rel=1e-5)
    assert launches == [(5, False), (5, False)]


def test_the_kernel_passes_its_self_check_in_silence(gpu, mac, caplog):
    Problem.random(5, 301).assert_match_pytorch()
    assert OP.choice(*OP.metal.default_classes(mx.float32)).path == "metal"
    assert warnings(caplog) == []


SPOILED = {
    "does not build": ("const int size =", "const int size size =", "self-check"),
    "forgets to rescale": ("  total *= metal::fast::exp(before - peak);\n", "", "differs"),
    "drops the last SIMD group": ("lane < SIMDGROUPS", "lane < SIMDGROUPS - 1", "differs"),
    "predicts the wrong token": ("= row_winner;", "= row_winner + 1;", "differs"),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_a_bad_kernel_gives_way_to_the_reference_with_one_warning(fault, mac, gpu, install, caplog):
    old, new, reason = SPOILED[fault]
    install(gpu, lambda source: source.replace(old, new, 1))
    for rows in (5, 9):
        Problem.random(rows, 1301).assert_match_pytorch(label_smoothing=0.1)
    assert OP.choice(*OP.metal.default_classes(mx.float32)).path == "reference"
    (warning,) = warnings(caplog)
    assert "masked_loss uses its slower reference" in warning
    assert reason in warning
