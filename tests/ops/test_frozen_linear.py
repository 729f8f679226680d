"""Products with quantised, half-precision and adapted matrices, against float64 NumPy."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.frozen_linear import LowRank, frozen_linear
from mlx_mlm.ops.linear import linear
from mlx_mlm.ops.matrices import dense, quantize, rows_of


def normal(*shape):
    return mx.array(np.random.default_rng(shape).normal(size=shape).astype(np.float32))


def wide(array):
    return np.array(array.astype(mx.float32)).astype(np.float64)


def by_mlx(matrix):
    scales, biases = matrix.scales.astype(mx.float32), matrix.biases.astype(mx.float32)
    return wide(mx.dequantize(matrix.words, scales, biases, matrix.group_size, matrix.bits))


@pytest.mark.parametrize("group_size", [32, 64, 128])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16])
def test_dequantising_gives_what_mlx_gives(path, bits, group_size, dtype):
    matrix = quantize(normal(150, 256).astype(dtype), bits, group_size)
    assert (matrix.shape, matrix.group_size, matrix.dtype) == ((150, 256), group_size, dtype)
    expected, index = by_mlx(matrix), np.array([149, 0, 7, 7])
    np.testing.assert_allclose(wide(dense(matrix, mx.float32)), expected, atol=1e-6)
    np.testing.assert_allclose(wide(dense(rows_of(matrix, mx.array(index)), mx.float32)), expected[index], atol=1e-6)


def check_product(bits, rows, adapted):
    weight = normal(200, 128)
    matrix = rows_of(quantize(weight, bits, 64) if bits else weight, slice(30, None))
    x, bias, a, b, dy = normal(rows, 128), normal(170), normal(3, 128), normal(170, 3), normal(rows, 170)

    def function(x, bias, a, b):
        return frozen_linear(x, matrix, bias, LowRank(a, b, 0.5) if adapted else None)

    (y,), gradients = mx.vjp(function, [x, bias, a, b], [dy])
    x_, a_, b_, dy_, scale = wide(x), wide(a), wide(b), wide(dy), 0.5 * adapted
    whole, slopes = (by_mlx(matrix) if bits else wide(matrix)) + scale * b_ @ a_, scale * dy_.T @ x_
    expected = [x_ @ whole.T + wide(bias), dy_ @ whole, dy_.sum(axis=0), b_.T @ slopes, slopes @ a_.T]
    for got, wanted in zip([y, *gradients], expected, strict=True):
        np.testing.assert_allclose(wide(got), wanted, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("rows", [1, 64, 65])
@pytest.mark.parametrize(("bits", "adapted"), [(None, True), (4, True), (8, True), (4, False), (8, False)])
def test_the_product_and_its_gradients_are_those_of_the_merged_matrix(path, bits, adapted, rows):
    check_product(bits, rows, adapted)


@pytest.mark.parametrize("bits", [4, 8])
def test_other_devices_get_the_same_from_quantized_matmul(bits, monkeypatch):
    calls, real = [], mx.quantized_matmul
    monkeypatch.setattr(dispatch, "backend", lambda: "none")
    monkeypatch.setattr(mx, "quantized_matmul", lambda *args, **options: calls.append(1) or real(*args, **options))
    check_product(bits, 5, adapted=True)
    assert calls


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_every_half_precision_number_is_widened_exactly(path, dtype):
    numbers = mx.arange(2**16).astype(mx.uint16).view(dtype)
    got = wide(linear(mx.array([[1.0, 0.0]]), mx.stack([numbers, mx.zeros_like(numbers)], axis=1)))[0]
    expected = np.array(numbers.astype(mx.float32))
    usable = ~(np.abs(expected) < np.finfo(np.float32).tiny)  # kernels may flush float32's denormals to zero
    np.testing.assert_array_equal(got[usable], expected[usable])


@pytest.mark.parametrize(("rows", "columns"), [(3, 48), (70, 48), (3, 47)])
def test_a_half_precision_weight_has_its_product_and_gradients(path, rows, columns):
    x, weight, dy = normal(rows, columns), normal(90, columns).astype(mx.float16), normal(rows, 90)
    (y,), (dx, dweight) = mx.vjp(linear, [x, weight], [dy])
    np.testing.assert_allclose(wide(y), wide(x) @ wide(weight).T, atol=1e-4)
    np.testing.assert_allclose(wide(dx), wide(dy) @ wide(weight), atol=1e-4)
    np.testing.assert_allclose(wide(dweight), wide(dy).T @ wide(x), rtol=2e-3, atol=1e-4)


@pytest.mark.skipif(dispatch.backend() != "native", reason="only a Linux CPU has the slow products")
def test_a_linux_cpu_multiplies_in_float32_alone(monkeypatch):
    seen = []

    def watch(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arrays: seen.extend(a.dtype for a in arrays) or real(*arrays))

    watch(mx.array, "__matmul__")
    watch(mx, "addmm")
    monkeypatch.delattr(mx, "quantized_matmul")
    x, weight, a, b = (normal(*shape).astype(mx.bfloat16) for shape in [(4, 64), (8, 64), (2, 64), (8, 2)])
    with dispatch.reference_path():
        results = linear(x, weight), frozen_linear(x, quantize(weight, 4, 64), None, LowRank(a, b, 1.0))
    assert set(seen) == {mx.float32}
    assert {result.dtype for result in results} == {mx.bfloat16}
