"""The ops of inference, whose native kernels are not those of training, against NumPy in float64."""

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm.ops import dispatch
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.frozen_linear import frozen_linear
from mlx_mlm.ops.integer_linear import integer_linear
from mlx_mlm.ops.layout import Layout, Selection
from mlx_mlm.ops.linear import linear
from mlx_mlm.ops.matrices import quantize
from tests.support.attention import draws, ranked, rows_of, visible

native_only = pytest.mark.skipif(dispatch.backend() != "native", reason="Only the native kernels do this.")


@pytest.fixture(autouse=True)
def _forward_only():
    with dispatch.forward_only():
        yield


def values_of(matrix):
    scales, biases = (part.astype(mx.float32) for part in (matrix.scales, matrix.biases))
    return np.array(mx.dequantize(matrix.words, scales, biases, matrix.group_size, matrix.bits), np.float64)


@pytest.mark.parametrize("rows", [1, 5, 6, 17, 30, 45, 64, 601, 1030])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (19, 130), (64, 64), (801, 71)])
def test_products_of_any_shape(path, rows, inputs, outputs):
    x, weight, bias = draws((rows, inputs), (outputs, inputs), (outputs,))
    expected = x.astype(np.float64) @ weight.T
    np.testing.assert_allclose(linear(mx.array(x), mx.array(weight)), expected, atol=3e-4)
    np.testing.assert_allclose(linear(*map(mx.array, (x, weight, bias))), expected + bias, atol=3e-4)


@pytest.mark.parametrize("form", ["float16", "bfloat16", 4, 8])
def test_products_with_narrow_matrices(path, form):
    x, weight = map(mx.array, draws((9, 832), (70, 832)))
    matrix = quantize(weight, form, 64) if form in (4, 8) else weight.astype(getattr(mx, form))
    values = values_of(matrix) if form in (4, 8) else np.array(matrix.astype(mx.float32), np.float64)
    np.testing.assert_allclose(frozen_linear(x, matrix), np.array(x) @ values.T, atol=3e-4)


@native_only
def test_a_row_of_a_product_is_the_same_alone_and_among_others():
    x, weight = map(mx.array, draws((700, 832), (70, 832)))
    matrix = quantize(weight, 8, 64)
    for product in (lambda x: linear(x, weight), lambda x: integer_linear(x, [(matrix, None)])[0]):
        np.testing.assert_array_equal(product(x)[349:351], product(x[349:351]))


@native_only
@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 128, 1), (11, 384, 130), (601, 128, 64), (8, 3200, 70)])
def test_integer_products_are_those_of_the_rounded_values(rows, inputs, outputs, group):
    """Each value is a random level, and less than half a step more. The groups' steps vary a hundredfold."""
    rng, shape = np.random.default_rng(0), (rows, inputs // group, group)
    levels, errors = rng.integers(-126, 127, shape), rng.uniform(-0.4, 0.4, shape)
    levels[..., 3], levels[..., 30], errors[..., 3], errors[..., 30] = -127, 127, 0, 0
    steps, centres = 10 ** rng.uniform(-3.5, -1.5, (*shape[:2], 1)), rng.uniform(-0.1, 0.1, (*shape[:2], 1))
    rounded, x = ((each * steps + centres).reshape(rows, inputs) for each in (levels, levels + errors))
    first, second, bias = map(mx.array, draws((outputs, inputs), (5, inputs), (outputs,)))
    matrices = quantize(first, 8, group), quantize(second.astype(mx.float16), 8, group)
    ours = integer_linear(mx.array(x.astype(np.float32)), [(matrices[0], bias), (matrices[1], None)])
    np.testing.assert_allclose(ours[0], rounded @ values_of(matrices[0]).T + np.array(bias), atol=1e-3)
    np.testing.assert_allclose(ours[1], rounded @ values_of(matrices[1]).T, atol=1e-3)


def test_matrices_with_different_groups_share_an_input(path):
    """A stored model may have groups of 128, while a matrix with an adapter is quantised again in groups of 64."""
    x, weight = map(mx.array, draws((3, 256), (5, 256)))
    matrices = [quantize(weight, 8, group) for group in (64, 128, 32)]
    for y, matrix in zip(integer_linear(x, [(matrix, None) for matrix in matrices]), matrices, strict=True):
        np.testing.assert_allclose(y, np.array(x) @ values_of(matrix).T, atol=0.3)


@pytest.mark.parametrize("value", [0, 1e-38, -3, 1000])
def test_integer_products_of_groups_that_are_constant_or_nearly_so(path, value):
    x, (weight,) = np.full((2, 128), value, np.float32), draws((5, 128))
    x[1, ::2], weight[0], weight[1, :64], weight[2] = np.nextafter(x[1, ::2], np.inf), 0, 0, 1
    matrix = quantize(mx.array(weight), 8, 64)
    (y,) = integer_linear(mx.array(x), [(matrix, None)])
    np.testing.assert_allclose(y, x @ values_of(matrix).T, atol=1e-25 + 1e-3 * abs(value))


def test_products_of_no_rows_are_empty_and_those_of_the_wrong_width_are_refused(path):
    matrix = quantize(weight := mx.ones((5, 64)), 8, 64)
    products = [
        lambda x: linear(x, weight),
        lambda x: frozen_linear(x, matrix),
        lambda x: integer_linear(x, [(matrix, None)])[0],
    ]
    for product in products:
        assert np.array(product(mx.zeros((0, 64)))).shape == (0, 5)
        with pytest.raises(ValueError, match=r"shape|columns"):
            product(mx.zeros((2, 128)))


def test_integer_products_of_extreme_levels_do_not_saturate(path):
    signs = np.where(np.arange(64) < 32, 1, -1).astype(np.float32)
    x, weight = np.stack([signs, -signs, 0 * signs, 0 * signs + 3]), np.stack([signs, -signs, signs + 1])
    matrix = quantize(mx.array(weight), 8, 64)
    np.testing.assert_allclose(integer_linear(mx.array(x), [(matrix, None)])[0], x @ values_of(matrix).T, atol=1e-3)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_integer_products_do_not_hide_a_value_that_is_not_finite(path, bad):
    x, weight = draws((3, 128), (5, 128))
    x[1, 70] = bad
    (y,) = integer_linear(mx.array(x), [(quantize(mx.array(weight), 8, 64), None)])
    assert np.isfinite(y).tolist() == [[True] * 5, [False] * 5, [True] * 5]


def attended(qkv, heads, radius, theta, causal, allowed=True):
    """One document."""
    q, k, v = qkv.astype(np.float64).reshape(len(qkv), 3, heads, -1).transpose(1, 2, 0, 3)
    size, places = q.shape[-1], np.arange(len(qkv))
    if theta:
        turns = np.exp(1j * places[:, None] * theta ** (-np.arange(0, size, 2) / size))
        q, k = ((x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns for x in (q, k))
    apart = places - places[:, None]
    seen = (np.abs(apart) <= (radius or len(qkv))) & ((apart <= 0) | (not causal)) & allowed
    weights = np.exp((q @ k.conj().transpose(0, 2, 1)).real / size**0.5) * seen
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v).transpose(1, 0, 2).reshape(len(qkv), -1)


@pytest.mark.parametrize("select", [False, True])
@pytest.mark.parametrize("size", [4, 6, 20, 64])
@pytest.mark.parametrize("options", [(None, None, False), (4, 50.0, False), (110, None, False), (None, 50.0, True)])
def test_attention_equals_brute_force(size, options, select):
    sizes, (radius, theta, causal) = [1, 17, 64, 2, 33, 215], options
    documents, width = rows_of(sizes, length=sum(sizes)), 3 * size
    qkv = 2 * draws((sum(sizes), 3 * width))[0]
    expected = np.concatenate([attended(each, 3, *options) for each in np.split(qkv, np.cumsum(sizes)[:-1])])
    chosen = np.arange(sum(sizes)) % 3 == 1 if select else slice(None)
    parts = [mx.array(qkv[chosen, :width]), mx.array(qkv[:, width:])]
    selection = Selection.of(chosen[None]) if select else None
    ours = attention(
        parts, Layout.of(documents), heads=3, selection=selection, radius=radius, theta=theta, causal=causal
    )
    np.testing.assert_allclose(ours, expected[chosen], atol=5e-4)


@pytest.mark.parametrize("radius", [None, 2])
@pytest.mark.parametrize("pattern", ["causal", "source first", "shuffled"])
def test_attention_follows_a_pattern(pattern, radius):
    documents, (qkv,) = rows_of([17, 1, 215], length=235), draws((235, 72))
    layout, allowed = ranked(Layout.of(documents), documents, pattern)
    expected = attended(qkv, 3, radius, None, False, (allowed & visible(documents))[0].numpy())
    np.testing.assert_allclose(attention([mx.array(qkv)], layout, heads=3, radius=radius), expected, atol=5e-5)


@pytest.mark.parametrize("part", range(3))
def test_attention_does_not_hide_nan(part):
    (qkv,) = draws((40, 24))
    qkv[7, 8 * part] = np.nan
    assert np.isnan(attention([mx.array(qkv)], Layout.of(np.zeros((1, 40), int)), heads=1)).any()
