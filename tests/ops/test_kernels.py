"""The small ops: against PyTorch, and their fast paths against their references on awkward input."""

import mlx.core as mx
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers.activations import ACT2FN

from mlx_mlm.models.config import ACTIVATIONS
from mlx_mlm.ops import dispatch
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.adamw import adamw, adamw_factors, global_norm
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.dispatch import reference_path
from mlx_mlm.ops.dropout import Dropout, dropout
from mlx_mlm.ops.functions import softmax
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layer_norm import layer_norm, rms_norm
from mlx_mlm.ops.layout import Layout
from mlx_mlm.ops.linear import linear
from mlx_mlm.ops.masked_loss import Targets, masked_loss

SHAPES = [(1, 2), (3, 34), (131, 518)]


def noise(rows):
    return mx.arange(rows, dtype=mx.uint32)


def index(rows):
    return np.arange(2 * rows + 1, dtype=np.int32) * 7 % rows


# Name -> our function, PyTorch's, and the arguments' shapes from (rows, width).
CASES = {
    "linear": (linear, F.linear, lambda n, w: [(n, w), (w + 5, w), (w + 5,)]),
    "linear without bias": (linear, F.linear, lambda n, w: [(n, w), (3, w)]),
    "layer_norm": (
        lambda x, w, b: layer_norm(x, w, b, 1e-2),
        lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-2),
        lambda n, w: [(n, w), (w,), (w,)],
    ),
    "layer_norm without bias": (
        lambda x, w: layer_norm(x, w, None, 1e-2),
        lambda x, w: F.layer_norm(x, w.shape, w, None, 1e-2),
        lambda n, w: [(n, w), (w,)],
    ),
    "rms_norm": (
        lambda x, w: rms_norm(x, w, 1e-2),
        lambda x, w: F.rms_norm(x, w.shape, w, 1e-2),
        lambda n, w: [(n, w), (w,)],
    ),
    "gather": (lambda x: gather(x, mx.array(index(len(x)))), lambda x: x[index(len(x))], lambda n, w: [(n, w)]),
}
for name in ACTIVATIONS:
    CASES[name] = (lambda x, name=name: activate(x, name), ACT2FN[name], lambda n, w: [(n, w)])
for name in ("gelu", "gelu_new", "relu", "silu"):
    CASES[f"gated {name}"] = (
        lambda x, name=name: activate(x, name, gated=True),
        lambda x, name=name: ACT2FN[name](x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
        lambda n, w: [(n, w)],
    )
FACTORS = {"step": 2, "learning_rate": 0.1, "betas": (0.9, 0.99), "eps": 1e-3, "weight_decay": 0.1, "scale": 0.5}
WITHOUT_GRADIENTS = {
    "adamw": (
        lambda w, m, v, g: mx.stack(adamw(w, m, mx.abs(v), g, adamw_factors(**FACTORS))),
        None,
        lambda n, w: [(n, w)] * 4,
    ),
    "global_norm": (lambda *arrays: global_norm(arrays), None, lambda n, w: [(n, w), (w,)]),
}
ALL_CASES = CASES | WITHOUT_GRADIENTS
ALL_CASES["dropout"] = (lambda x: dropout(x, Dropout(1, 0.4, noise(len(x)))), None, lambda n, w: [(n, w)])
ALL_CASES["masked_loss"] = (
    lambda x, w, b: masked_loss(x, w, b, Targets(mx.arange(len(x)) % 5, mx.ones(len(x)) / len(x))).loss,
    None,
    lambda n, w: [(n, w), (11, w), (11,)],
)
ALL_CASES["attention"] = (
    lambda *qkv: attention(qkv, Layout.of(np.zeros((1, len(qkv[0])), int)), heads=2),
    None,
    lambda n, w: [(n, w)] * 3,
)


def draws(shapes):
    rng = np.random.default_rng(1)
    return [2 * rng.standard_normal(shape, np.float32) for shape in shapes]


def results(name, arrays):
    function = ALL_CASES[name][0]
    if name in WITHOUT_GRADIENTS:
        return [np.array(function(*arrays))]
    outputs, gradients = mx.vjp(function, arrays, [mx.array(draws([function(*arrays).shape])[0])])
    return [np.array(array) for array in (*outputs, *gradients)]


def assert_close(ours, expected, tolerance=2e-5):
    for got, wanted in zip(ours, expected, strict=True):
        wanted = np.asarray(wanted)
        np.testing.assert_allclose(got, wanted, atol=tolerance * max(1, np.abs(wanted).max()))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_equal_pytorch(path, name, shape):
    _, theirs, shapes = CASES[name]
    values = draws(shapes(*shape))
    leaves = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in values]
    expected = theirs(*leaves)
    expected.backward(torch.tensor(draws([tuple(expected.shape)])[0]).double())
    assert_close(results(name, list(map(mx.array, values))), [expected.detach(), *(leaf.grad for leaf in leaves)])


VIEWS = {
    "as it is": mx.array,
    "transposed": lambda value: mx.array(value.T.copy()).T,
    "every other": lambda value: mx.array(np.repeat(value, 2, axis=-1))[..., ::2],
    "reversed": lambda value: mx.array(value[::-1].copy())[::-1],
    "offset": lambda value: mx.array(np.concatenate([value, value]))[len(value) :],
    "broadcast": lambda value: mx.broadcast_to(mx.array(value[:1]), value.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("name", ALL_CASES)
def test_the_fast_path_reads_strided_input_and_leaves_it_alone(name, view):
    for shape in [(1, 2), (37, 70)]:
        arrays = list(map(VIEWS[view], draws(ALL_CASES[name][2](*shape))))
        copies = [np.array(array) for array in arrays]
        fast = results(name, arrays)
        with reference_path():
            assert_close(fast, results(name, list(map(mx.array, copies))), 1e-4)
        assert all(np.array_equal(array, copy) for array, copy in zip(arrays, copies, strict=True))


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ALL_CASES)
def test_the_fast_path_hides_no_infinity_or_nan(name, poison):
    values = draws(ALL_CASES[name][2](3, 34))
    values[0][1, 4] = poison
    fast = results(name, list(map(mx.array, values)))
    with reference_path():
        plain = results(name, list(map(mx.array, values)))
    np.testing.assert_array_equal(np.isfinite(fast[0]), np.isfinite(plain[0]))
    for got, expected in zip(fast, plain, strict=True):
        both = np.isfinite(got) & np.isfinite(expected)
        np.testing.assert_allclose(got[both], expected[both], rtol=1e-3, atol=1e-3)
        assert np.isfinite(got).all() == np.isfinite(expected).all()


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "silu"])
def test_activations_hold_far_from_zero(path, name):
    x = np.concatenate([np.linspace(-120, 120, 4001), [-1e6, 1e6, 1e-30]]).astype(np.float32)[None]
    np.testing.assert_allclose(
        activate(mx.array(x), name), ACT2FN[name](torch.tensor(x).double()), rtol=1e-6, atol=1e-6
    )


def test_dropout_is_unbiased_and_independent_between_tokens_features_and_sites(path):
    kept, other = (np.array(dropout(mx.ones((400, 500)), Dropout(site, 0.2, noise(400)))) for site in (0, 1))
    assert set(np.unique(kept)) == {0, 1.25}
    error = 4 / kept.size**0.5
    assert (kept == 0).mean() == pytest.approx(0.2, abs=0.4 * error)
    for a, b in [(kept[1:], kept[:-1]), (kept[:, 1:], kept[:, :-1]), (kept, other)]:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < error


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("name", ["gelu", "gelu_new", "relu", "silu"])
@pytest.mark.parametrize("pretend", [False, True], ids=["this device", "a GPU's graph"])
def test_plain_activations_and_their_gradients_are_exact_to_float32(pretend, name, gated, monkeypatch):
    monkeypatch.setattr(dispatch, "pretend_gpu", pretend)
    x = np.concatenate([np.linspace(-9, 9, 2000), [-4e4, 4e4, -15, 15]]).astype(np.float32).reshape(-1, 1)
    x = np.concatenate([x, np.full_like(x, 0.5)], axis=1) if gated else x
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    options = {"approximate": "tanh"} if name == "gelu_new" else {}
    expected = getattr(torch.nn.functional, name.removesuffix("_new"))(leaf[:, :1], **options)
    expected = expected * leaf[:, 1:] if gated else expected
    expected.sum().backward()
    with reference_path():
        (y,), (dx,) = mx.vjp(lambda x: activate(x, name, gated=gated), [mx.array(x)], [mx.ones((len(x), 1))])
    np.testing.assert_allclose(y, expected.detach(), atol=2e-6, rtol=1e-6)
    np.testing.assert_allclose(dx, leaf.grad, atol=2e-6, rtol=1e-6)


def test_the_plain_softmax_is_exact_to_float32_and_gives_masked_keys_nothing():
    scores = (
        np.random.default_rng(0).standard_normal((40, 300), np.float32) * np.linspace(0, 20, 40, dtype="f")[:, None]
    )
    scores[:, 200:] = -np.inf
    found = np.array(softmax(mx.array(scores)))
    np.testing.assert_allclose(found, torch.tensor(scores).double().softmax(-1), atol=1e-6, rtol=3e-6)
    assert not found[:, 200:].any()
