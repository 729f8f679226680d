"""Products in bfloat16 on a CPU: exactly those of the rounded operands, with float32 sums."""

import platform
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_mlm.ops import device, dispatch
from mlx_mlm.ops.dispatch import rounded_products
from mlx_mlm.ops.linear import linear
from mlx_mlm.ops.masked_loss import Targets, masked_loss


@pytest.fixture(scope="module")
def rounds():
    """Whether this machine rounds. One that does not must give the products of float32."""
    native_x86 = dispatch.backend() == "native" and platform.machine() == "x86_64"
    return native_x86 and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def operand(values, rounds):
    values = torch.tensor(values)
    return (values.bfloat16() if rounds else values).double().numpy()


def test_arrays_stay_float32_where_the_processor_multiplies_in_bfloat16(rounds):
    assert device.array_dtype("bfloat16") == (mx.float32 if rounds else mx.bfloat16)
    assert device.array_dtype("float16") == mx.float16


# Each size is in turn the rows, the columns and the depth of a product, with and without a part of a tile or a block.
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (7, 33, 50), (96, 128, 64), (2411, 19, 801)])
def test_a_layer_and_its_gradients_are_products_of_rounded_operands(rounds, rows, inputs, outputs):
    x, weight, bias, dy = normal(rows, inputs), normal(outputs, inputs), normal(outputs), normal(rows, outputs)
    with rounded_products():
        (y,), gradients = mx.vjp(linear, [mx.array(x), mx.array(weight), mx.array(bias)], [mx.array(dy)])
    x, weight, rounded_dy = (operand(values, rounds) for values in (x, weight, dy))
    expected = [x @ weight.T + bias, rounded_dy @ weight, rounded_dy.T @ x, dy.sum(axis=0, dtype=float)]
    for got, wanted in zip([y, *gradients], expected, strict=True):
        np.testing.assert_allclose(np.array(got), wanted, atol=1e-5 * np.abs(wanted).max())


def test_only_what_is_called_inside_is_rounded(rounds):
    x, weight = mx.array([[1 + 2**-10]]), mx.ones((1, 1))
    with rounded_products():
        inside = linear(x, weight)
    outside = linear(x, weight)
    mx.eval(inside, outside)
    assert (inside.item(), outside.item()) == (1 if rounds else 1 + 2**-10, 1 + 2**-10)


def test_a_value_that_is_not_finite_stays_in_its_row():
    x = normal(9, 21)
    x[3, 20], x[8, 0] = np.nan, np.inf
    with rounded_products():
        y = np.array(linear(mx.array(x), mx.array(normal(70, 21))))
    assert np.isfinite(y).sum(axis=1).tolist() == [70, 70, 70, 0, 70, 70, 70, 70, 0]


def test_the_loss_adds_up_the_gradients_of_its_chunks():
    hidden, vocabulary = mx.array(normal(50, 24)), mx.array(normal(333, 24) / 5)
    targets = Targets(mx.arange(50), mx.ones(50))
    gradient = mx.grad(lambda *arrays: masked_loss(*arrays, None, targets, chunk_rows=16).loss, (0, 1))
    with rounded_products():
        rounded = gradient(hidden, vocabulary)
    for got, exact in zip(rounded, gradient(hidden, vocabulary), strict=True):
        np.testing.assert_allclose(np.array(got), np.array(exact), atol=0.01 * np.abs(exact).max())
