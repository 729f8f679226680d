"""The sums that native kernels take over from MLX, and when a kernel may work in place."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.adamw import adamw, adamw_factors
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.linear import linear

pytestmark = pytest.mark.skipif(dispatch.backend() != "native", reason="only a Linux CPU has these kernels")

X, Y = np.random.default_rng(0).standard_normal((2, 300, 70), np.float32)
INDEX = np.arange(400, dtype=np.int32) * 7 % 290


def from_a_kernel(values):
    array = linear(mx.array(values), mx.eye(values.shape[1]))
    mx.eval(array)
    return array


def address(array):
    return np.asarray(array).ctypes.data


@pytest.mark.parametrize(
    "expression",
    [
        lambda x, y, s: x + y,
        lambda x, y, s: x + x,
        lambda x, y, s: (z := x + y) + (z + x) * s + z,
        lambda x, y, s: s * x + s,
        lambda x, y, s: x * y + y[0] * x + y[0],
        lambda x, y, s: (x[:1] + y) + y[:, :1] + (x[:1] + y[:, :1]),
        lambda x, y, s: x[:70] + y[:70, :1] + s * s + (s + s),
        lambda x, y, s: x.T + y.reshape(70, 300),
        lambda x, y, s: x[::-1].reshape(-1) * s + y.reshape(-1),
    ],
)
@pytest.mark.parametrize("take_over", [native.take_over_sums, native.run_kernels])
def test_sums_keep_their_values_and_leave_their_inputs_alone(expression, take_over):
    x, y = from_a_kernel(X), from_a_kernel(Y)
    result = expression(x, y, mx.array(0.5))
    take_over([result])
    np.testing.assert_allclose(np.array(result), expression(X, Y, np.float32(0.5)), atol=1e-6)
    assert (np.array(x) == X).all() and (np.array(y) == Y).all()


def test_a_tied_table_gets_both_its_gradients():
    gradient = mx.grad(lambda table: gather(table, mx.array(INDEX)).sum() + (table * mx.array(Y)).sum())(mx.array(X))
    native.take_over_sums([gradient])
    np.testing.assert_allclose(np.array(gradient), Y + np.bincount(INDEX, minlength=300)[:, None], atol=1e-6)


def test_a_sum_is_made_in_place_once_nothing_else_needs_its_input():
    x = from_a_kernel(X)
    place = address(x)
    result = x * mx.array(2.0) + mx.array(Y)
    del x
    native.take_over_sums([result])
    assert address(result) == place


def test_the_optimizer_overwrites_only_the_arrays_that_nothing_else_needs():
    weight, mean, square = from_a_kernel(X), mx.array(Y), from_a_kernel(Y * Y)
    places = [address(array) for array in (weight, mean, square)]
    factors = adamw_factors(step=1, learning_rate=0.1, betas=(0.9, 0.99), eps=1e-6, weight_decay=0, scale=1)
    results = adamw(weight, mean, square, mx.array(X), factors)
    del weight, mean
    mx.eval(results)
    assert [address(result) == place for result, place in zip(results, places, strict=True)] == [True, True, False]
    assert (np.array(square) == Y * Y).all()


def test_a_view_keeps_its_values():
    x = from_a_kernel(X)
    view = x[:5]
    mx.eval(view)
    result = activate(x, "relu")
    del x
    assert (np.array(result) == np.maximum(X, 0)).all() and (np.array(view) == X[:5]).all()


def test_a_replay_leaves_its_inputs_and_its_constants_alone():
    constant = from_a_kernel(Y)
    recording = native.record(lambda given, y=constant: [y + activate(given[0], "relu")], [mx.array(X)])
    del constant
    for values in (X, -X):
        results = recording.replay([x := from_a_kernel(values)])
        native.run_kernels(results)
        assert (np.array(results[0]) == Y + np.maximum(values, 0)).all() and (np.array(x) == values).all()
