"""The public op against PyTorch, on its reference and on this machine's fast path."""

import math
from contextlib import nullcontext

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm import Targets, masked_loss
from mlx_mlm.ops import dispatch
from mlx_mlm.ops.masked_loss import score_targets
from tests.ops.metal.cases import ROUNDING, Problem

OP = dispatch.OPS["masked_loss"]


@pytest.fixture(params=["reference", "fast"])
def path(request, winning_kernels):
    fast = request.param == "fast"
    if fast and dispatch.backend() == "none":
        pytest.skip("this device has no fast path")
    with nullcontext() if fast else dispatch.reference_path("masked_loss"):
        choice = OP.choice(*OP.metal.default_classes(mx.float32))
        assert choice.path == (dispatch.backend() if fast else "reference"), choice.reason
        yield


both_paths = pytest.mark.usefixtures("path")


@both_paths
@pytest.mark.parametrize("dtype", ROUNDING, ids=str)
@pytest.mark.parametrize("smoothing", [0.0, 0.1, 1.0])
@pytest.mark.parametrize(("rows", "size"), [(1, 3), (7, 257), (40, 1301)])
def test_loss_accuracy_and_gradients_match_pytorch(rows, size, smoothing, dtype):
    Problem.random(rows, size, dtype).assert_match_pytorch(label_smoothing=smoothing)


@both_paths
@pytest.mark.parametrize("chunk_rows", [None, 1, 4, 22, 23, 100])
def test_rows_of_weight_zero_are_ignored_however_the_rows_are_chunked(chunk_rows):
    problem = Problem.random(23, 101)
    for spare, id_ in ((0, -100), (slice(4, 8), 10**6), (11, -1), (slice(20, 23), 0)):
        problem.weights[spare], problem.ids[spare] = 0, id_
    problem.assert_match_pytorch(label_smoothing=0.1, chunk_rows=chunk_rows)


@both_paths
def test_many_rows_and_a_vocabulary_of_real_size_match_pytorch():
    Problem.random(2100, 50).assert_match_pytorch()
    Problem.random(3, 50368).assert_match_pytorch(label_smoothing=0.1)


@both_paths
def test_the_bias_is_optional():
    problem = Problem.random(9, 101)
    problem.bias = None
    problem.assert_match_pytorch(label_smoothing=0.1)


@both_paths
def test_huge_logits_match_pytorch():
    problem = Problem.random(9, 1027)
    problem.hidden, problem.bias = problem.hidden * 4096, None
    problem.assert_match_pytorch(label_smoothing=0.1)


@both_paths
def test_tokens_ruled_out_by_the_bias_are_ignored():
    problem = Problem.random(4, 101)
    problem.bias[:50], problem.ids[:] = -math.inf, [50, 60, 70, 100]
    problem.assert_match_pytorch()
    assert problem.run(label_smoothing=0.1)[0][0].item() == math.inf


@both_paths
@pytest.mark.parametrize("hint", ["all", "hidden", "none"])
@pytest.mark.parametrize("transform", [lambda function: function, mx.compile], ids=["eager", "compiled"])
def test_every_gradient_is_right_whichever_were_prepared(hint, transform):
    Problem.random(11, 101).assert_match_pytorch(transform=transform, gradients=hint, label_smoothing=0.1, chunk_rows=4)


@both_paths
def test_a_compiled_loss_follows_its_targets():
    first, second = Problem.random(6, 101), Problem.random(6, 101)
    second.ids, second.weights = first.ids[::-1].copy(), first.weights * [0, 1, 2, 0, 1, 2]
    loss = mx.compile(lambda ids, weights: masked_loss(*first.primals(), Targets(ids, weights)).loss)
    for problem in (first, second):
        assert loss(*problem.targets()).item() == pytest.approx(problem.pytorch()[0] @ problem.weights, rel=1e-5)


def test_the_self_check_can_run_inside_a_compiled_step(monkeypatch):
    path = OP.choice().path
    monkeypatch.setattr(OP, "choices", {})
    Problem.random(11, 101).assert_match_pytorch(transform=mx.compile, label_smoothing=0.1, chunk_rows=4)
    assert OP.choice().path == path


@both_paths
@pytest.mark.parametrize("rows", [0, 5])
def test_a_batch_without_targets_gives_zeros(rows):
    problem = Problem.random(rows, 101)
    problem.weights[:], problem.ids[:] = 0, -100
    sums, gradients = problem.run()
    assert [total.item() for total in sums] == [0, 0, 0]
    for gradient, primal in zip(gradients, problem.primals(), strict=True):
        np.testing.assert_array_equal(gradient, np.zeros(primal.shape))


@both_paths
@pytest.mark.parametrize("id_", [-100, -1, 101])
def test_a_weighted_id_outside_the_vocabulary_gives_nan(id_):
    problem = Problem.random(5, 101)
    problem.ids[2] = id_
    assert math.isnan(masked_loss(*problem.primals(), problem.targets()).loss.item())


@both_paths
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_nan_or_overflowed_logit_gives_nan(value):
    problem = Problem.random(5, 101)
    problem.bias[40], problem.ids[:] = value, 7
    sums, gradients = problem.run()
    assert math.isnan(sums[0].item())
    assert not any(mx.isfinite(gradient).all().item() for gradient in gradients)


@both_paths
def test_each_rows_loss_and_prediction_match_pytorch():
    problem = Problem.random(9, 301)
    problem.weights[4] = 0
    losses, predictions, _ = problem.pytorch()
    predictions[4] = -1
    scores = score_targets(*problem.primals(), problem.targets())
    np.testing.assert_allclose(scores[0], losses, rtol=1e-5)
    np.testing.assert_array_equal(scores[1], predictions)


@pytest.mark.parametrize("function", [OP.reference, OP.metal.function], ids=["reference", "metal"])
@pytest.mark.parametrize(
    ("rows", "size", "chunk_rows", "largest"), [(50, 301, 16, 16), (50, 301, None, 50), (8192, 2**16, None, 1024)]
)
def test_no_array_in_the_graph_is_larger_than_one_chunk_of_logits(function, rows, size, chunk_rows, largest):
    # MLX cannot export a custom function, so this is what lies inside it. Nothing is evaluated.
    arrays = mx.zeros((rows, 4)), mx.zeros((size, 4)), mx.zeros(size), mx.zeros(rows, mx.int32), mx.ones(rows)
    events = []
    mx.export_function(events.append, lambda *arrays: function(*arrays, 0.1, 3, chunk_rows), *arrays)
    shapes = [shape for event in events if event["type"] == "primitive" for _, shape, _ in event["outputs"]]
    assert max(map(math.prod, shapes)) == largest * size


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": mx.zeros((2, 3, 8))}, r"got \(2, 3, 8\) and \(11, 8\)"),
        ({"vocabulary": mx.zeros((8, 11))}, r"got \(3, 8\) and \(8, 11\)"),
        ({"bias": mx.zeros(10)}, r"bias of shape \(11,\)"),
        ({"targets": Targets(mx.zeros(2, mx.int32), mx.ones(3))}, "3 ids and weights"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"gradients": "some"}, "one of none, hidden, all"),
        ({"chunk_rows": 0}, "at least 1"),
    ],
)
def test_a_wrong_argument_is_refused_with_what_was_expected(change, message):
    problem = Problem.random(3, 11)
    arguments = {"hidden": problem.hidden, "vocabulary": problem.vocabulary, "bias": None, "targets": problem.targets()}
    with pytest.raises(ValueError, match=message):
        masked_loss(**arguments | change)
