"""The kernel and its launcher, against PyTorch."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm.ops.metal.loss_rows import loss_rows
from tests.ops.metal.cases import ROUNDING, Rows

pytestmark = pytest.mark.usefixtures("gpu")
every_dtype = pytest.mark.parametrize("dtype", ROUNDING, ids=str)


@every_dtype
@pytest.mark.parametrize(
    ("rows", "size"), [(1, 1027), (2, 31), (3, 257), (4, 1024), (5, 255), (6, 2050), (7, 1023), (9, 130)]
)
def test_rows_of_any_length_match_pytorch(rows, size, dtype):
    case = Rows.random(rows, size, dtype)
    case.ids[0] = size - 1
    case.assert_match_pytorch(smoothing=0.1 * (rows % 2))


@pytest.mark.parametrize(("rows", "size"), [(1, 1), (2, 3), (1, 7), (3, 5), (8, 2)])
def test_inputs_small_enough_for_constant_memory_match_pytorch(rows, size):
    Rows.random(rows, size, mx.bfloat16).assert_match_pytorch(smoothing=0.1)


@every_dtype
@pytest.mark.parametrize(("size", "smoothing"), [(30522, 0.1), (50368, 0.0)])
def test_the_vocabularies_of_bert_and_modernbert_match_pytorch(size, smoothing, dtype):
    Rows.random(2, size, dtype).assert_match_pytorch(smoothing)


@every_dtype
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_huge_logits_lose_no_precision(smoothing, dtype):
    case = Rows.random(5, 1301, dtype)
    largest = 6e4 if dtype == mx.float16 else 1e30
    case.logits[0] += 1e4
    case.logits[1] -= 6e4
    case.logits[2] = np.linspace(-largest, largest, 1301)
    case.logits[3, case.ids[3]] = largest
    case.logits[4, case.ids[4]] = -largest
    case.assert_match_pytorch(smoothing)


def test_full_smoothing_ignores_the_target():
    Rows.random(2, 77).assert_match_pytorch(smoothing=1.0)


@every_dtype
def test_a_row_of_weight_zero_gives_zeros_whatever_it_holds(dtype):
    case = Rows.random(6, 515, dtype)
    case.weights[[0, 2, 3, 5]] = 0
    case.ids[[0, 5]] = -100, 2**31 - 1
    case.logits[2], case.logits[3] = np.nan, np.inf
    case.assert_match_pytorch(smoothing=0.1)


def test_a_negative_weight_turns_the_gradient_round():
    case = Rows.random(2, 77)
    losses, _, gradients = case.run(0.1)
    case.weights *= -1
    turned = case.run(0.1)
    np.testing.assert_array_equal(turned[0], losses)
    np.testing.assert_array_equal(turned[2], -gradients)


@every_dtype
def test_the_first_of_equal_logits_is_the_prediction(dtype):
    # In one run, one thread, one SIMD group; an earlier column in a later lane, a later group, the spare columns.
    ties = [(5, 6), (8, 1032), (12, 40), (40, 1028), (900, 1024), (700, 2049), (2049, 2050)]
    case = Rows.random(len(ties), 2051, dtype)
    case.bias[:] = 0
    for row, columns in enumerate(ties):
        case.logits[row, columns] = 50
    assert case.run()[1].tolist() == [first for first, _ in ties]
    case.logits[:] = -3
    assert case.run()[1].tolist() == [0] * len(ties)


def test_an_id_out_of_range_spoils_its_own_row_only():
    case = Rows.random(6, 100)
    case.ids[[0, 1, 3, 5]] = -1, -(2**31), 2**31 - 1, 100
    case.assert_match_pytorch(broken=[0, 1, 3, 5])


@every_dtype
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_nan_or_overflowed_logit_spoils_its_own_row_only(value, dtype):
    case = Rows.random(5, 1030, dtype)
    case.ids[:] = 17
    case.logits[0, 17] = case.logits[1, 600] = case.logits[3, 1029] = case.logits[4] = value
    case.assert_match_pytorch(broken=[0, 1, 3, 4])


@every_dtype
def test_columns_ruled_out_with_minus_infinity_are_ignored(dtype):
    case = Rows.random(3, 1301, dtype)
    case.ids[:] = 1300, 1200, 3
    case.logits[0, :1300] = case.logits[1, :1100] = case.logits[2, ::2] = case.bias[1250] = -np.inf
    case.assert_match_pytorch()
    assert (case.run(smoothing=0.1)[0] == np.inf).all()


def test_a_target_that_is_ruled_out_costs_infinity():
    case = Rows.random(1, 40)
    case.logits[0, case.ids[0]] = -np.inf
    case.assert_match_pytorch()
    assert case.run()[0][0] == np.inf


@every_dtype
def test_without_a_gradient_the_losses_and_predictions_are_the_same(dtype):
    case = Rows.random(4, 1027, dtype)
    case.weights[1] = 0
    losses, predictions, gradients = loss_rows(*case.arrays(), 0.1, False)
    assert gradients is None
    np.testing.assert_allclose(losses, case.run(0.1)[0], rtol=1e-6)
    np.testing.assert_array_equal(predictions, case.run(0.1)[1])


def test_strided_inputs_are_read_as_their_values():
    case = Rows.random(3, 70)
    logits, bias, ids, weights = case.arrays()
    strided = mx.contiguous(logits.T).T, mx.repeat(bias, 2)[::2], mx.repeat(ids, 2)[1::2], weights
    for got, wanted in zip(loss_rows(*strided, 0.0, True), case.run(), strict=True):
        np.testing.assert_array_equal(got, wanted)
