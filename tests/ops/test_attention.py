import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.dispatch import reference_path
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.layout import BLOCK, Layout, Selection
from tests.support.attention import rows_of

HEADS, SIZE = 2, 6
WIDTH = HEADS * SIZE
LAYOUTS = {
    "one token": rows_of([1], length=1),
    "whole rows": rows_of([33], [33], length=33),
    "packed and padded": rows_of([5, 1, 17], [3], [31], length=31),
    "a long document": rows_of([700], length=700),
    "long rows of short documents": rows_of([90] * 12, [37, 120, 3] * 6, length=1100),
}


def brute_force(qkv, documents, radius, theta):
    rows, length = documents.shape
    q, k, v = qkv.reshape(rows, length, 3, HEADS, SIZE).permute(2, 0, 3, 1, 4)
    places = torch.arange(length)
    if theta:
        turns = torch.polar(
            torch.ones(1).double(), places[:, None] * theta ** (-torch.arange(0, SIZE, 2).double() / SIZE)
        )
        q, k = (torch.complex(*x.chunk(2, dim=-1)) * turns for x in (q, k))
        q, k = (torch.cat([x.real, x.imag], dim=-1) for x in (q, k))
    numbers, apart = torch.tensor(documents), (places[:, None] - places).abs()
    seen = (numbers[:, :, None] == numbers[:, None]) & (numbers[:, None] >= 0) & (apart <= (radius or length))
    scores = (q @ k.mT / SIZE**0.5).masked_fill(~(seen | (apart == 0))[:, None], -torch.inf)
    return (scores.softmax(-1) @ v).transpose(1, 2).reshape(rows * length, WIDTH)


def ours(qkv, cotangent, documents, chosen, rate=0.0, **options):
    layout = Layout.of(documents)
    selection = None if chosen is None else Selection.of(chosen)
    noise = mx.arange(documents.size, dtype=mx.uint32)
    drop = Dropout.at(3, rate, noise if chosen is None else noise[selection.index])

    def function(qkv):
        parts = [qkv] if chosen is None else [qkv[selection.index, :WIDTH], qkv[:, WIDTH:]]
        return attention(parts, layout, heads=HEADS, selection=selection, dropout=drop, **options)

    (result,), (gradient,) = mx.vjp(function, [mx.array(qkv)], [mx.array(cotangent)])
    return np.array(result), np.array(gradient)


def case(documents, select):
    rng = np.random.default_rng(0)
    chosen = rng.random(documents.shape) < 0.4 if select else None
    if select:
        chosen[-1, -1] = True
    qkv = 1.5 * rng.standard_normal((documents.size, 3 * WIDTH), np.float32)
    return qkv, rng.standard_normal((chosen.sum() if select else documents.size, WIDTH), np.float32), chosen


@pytest.mark.parametrize("select", [False, True])
@pytest.mark.parametrize(("radius", "theta"), [(None, None), (None, 50.0), (4, 50.0), (150, None)])
@pytest.mark.parametrize("name", LAYOUTS)
def test_results_and_gradients_equal_brute_force(path, name, radius, theta, select):
    documents = LAYOUTS[name]
    qkv, cotangent, chosen = case(documents, select)
    leaf = torch.tensor(qkv, dtype=torch.float64, requires_grad=True)
    expected = brute_force(leaf, documents, radius, theta)[chosen.reshape(-1) if select else slice(None)]
    expected.backward(torch.tensor(cotangent).double())
    result, gradient = ours(qkv, cotangent, documents, chosen, radius=radius, theta=theta)
    np.testing.assert_allclose(result, expected.detach(), atol=5e-4)
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-3)


@pytest.mark.parametrize("select", [False, True])
@pytest.mark.parametrize("radius", [None, 4])
@pytest.mark.parametrize("name", ["packed and padded", "a long document", "long rows of short documents"])
def test_both_paths_drop_the_same_weights(name, radius, select):
    qkv, cotangent, chosen = case(LAYOUTS[name], select)
    fast = ours(qkv, cotangent, LAYOUTS[name], chosen, 0.3, radius=radius)
    with reference_path():
        plain = ours(qkv, cotangent, LAYOUTS[name], chosen, 0.3, radius=radius)
    for got, expected in zip(fast, plain, strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-4, rtol=1e-4)
    assert np.abs(fast[0] - ours(qkv, cotangent, LAYOUTS[name], chosen, radius=radius)[0]).max() > 0.5


def test_dropout_keeps_the_asked_share_of_weights_and_their_sum(path):
    documents = rows_of([200], length=200)
    qkv = np.zeros((200, 3 * WIDTH), np.float32)
    qkv[:, 2 * WIDTH :] = 1  # With equal scores and values of one, a result is the kept share, scaled up.
    result, _ = ours(qkv, np.zeros((200, WIDTH), np.float32), documents, None, 0.25)
    assert result.mean() == pytest.approx(1, abs=0.01)
    assert result.std() == pytest.approx((0.25 / 0.75 / 200) ** 0.5, rel=0.15)


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_padding_far_from_any_document_stays_finite_in_half_precision(path, dtype):
    layout = Layout.of(rows_of([3], [32], length=32))
    qkv = mx.array(case(np.zeros((2, 32)), False)[0]).astype(dtype)
    value, gradient = mx.value_and_grad(lambda x: attention([x], layout, heads=HEADS, radius=4).sum())(qkv)
    assert mx.isfinite(value) and mx.isfinite(gradient).all() and gradient.dtype == dtype


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_value_that_is_not_finite_shows_in_its_document(path, poison):
    documents = rows_of([5], [5], length=5)
    qkv, cotangent, _ = case(documents, False)
    qkv[2, 0] = poison
    result, gradient = ours(qkv, cotangent, documents, None)
    assert np.isnan(result[2, :SIZE]).all() and np.isnan(gradient[:5]).any()
    assert np.isfinite(np.delete(result, 2, axis=0)).all() and np.isfinite(gradient[5:]).all()


@pytest.fixture
def calls(monkeypatch):
    """The number of scores for each head, and the size of what is added to them, of each block on the plain path."""
    seen, original = [], mx.addmm

    def spy(added, q, k, **options):
        seen.append((q.shape[0] * q.shape[2] * k.shape[3], added.size))
        return original(added, q, k, **options)

    monkeypatch.setattr(mx, "addmm", spy)
    with reference_path():
        yield seen


def traced(documents, **options):
    layout = Layout.of(documents)
    mx.grad(lambda qkv: attention([qkv], layout, heads=1, **options).sum())(mx.zeros((documents.size, 3 * 32)))


@pytest.mark.parametrize(
    ("sizes", "radius", "keys"), [([8192], None, 8192), ([8192], 64, 192), ([200] * 40, None, 1280)]
)
def test_scores_are_computed_in_blocks_and_only_near_what_is_visible(calls, sizes, radius, keys):
    traced(rows_of(sizes, length=8192), radius=radius)
    assert max(scores for scores, _ in calls) <= 8192 * BLOCK
    assert sum(scores for scores, _ in calls) <= 2 * 8192 * keys  # forward, and again backward


def test_rows_that_need_no_mask_make_none(calls):
    traced(rows_of([600], [600], length=600))
    traced(rows_of([65], length=65), radius=64)
    assert calls and all(added == 1 for _, added in calls)
