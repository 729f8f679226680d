"""The activation, the norm and attention on their Metal paths, against PyTorch in float64."""

import mlx.core as mx
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from mlx_mlm.ops import attention_weights, dispatch, races
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention, cross_attention
from mlx_mlm.ops.diagnosis import every_op
from mlx_mlm.ops.dropout import Dropout, random_bits
from mlx_mlm.ops.layer_norm import layer_norm
from mlx_mlm.ops.layout import CrossLayout, Layout, Selection
from mlx_mlm.ops.metal import launch
from tests.ops.metal.checks import check_source, needs_clang
from tests.support.attention import by_head, draws, ranked, rows_of, visible

TOLERANCES = {mx.float32: 1e-4, mx.float16: 4e-3, mx.bfloat16: 3e-2}
HEADS, SIZE = 2, 64
WIDTH = HEADS * SIZE


@pytest.fixture
def kernels(mac, monkeypatch):
    """``kernels(*names)`` gives those ops their kernels, with no self-check to fall back from; and the others none."""

    def use(*names):
        used = set()
        monkeypatch.setattr(dispatch, "MIN_TOKENS", 0)
        monkeypatch.setattr(attention_weights, "FUSED_HEAD_SIZES", ())

        def choose(op, kernel, _shape_class):
            if op.name not in names:
                return dispatch.Choice("reference", "", op.reference)
            used.add(op.name)
            return dispatch.Choice("metal", "", kernel.function)

        monkeypatch.setattr(dispatch.Op, "_metal_choice", choose)
        return used

    return use


def assert_matches(ours, theirs, arrays, dtype):
    """The result and every gradient, to a share of each one's largest value."""
    arrays = [array if isinstance(array, mx.array) else mx.array(array).astype(dtype) for array in arrays]
    leaves = [
        torch.tensor(np.array(array.astype(mx.float32)), dtype=torch.float64).requires_grad_() for array in arrays
    ]
    expected = theirs(*leaves)
    cotangent = mx.array(np.random.default_rng(3).standard_normal(expected.shape, np.float32)).astype(dtype)
    expected.backward(torch.tensor(np.array(cotangent.astype(mx.float32))).double())
    (result,), gradients = mx.vjp(ours, arrays, [cotangent])
    assert [each.dtype for each in (result, *gradients)] == [dtype, *(array.dtype for array in arrays)]
    for got, wanted in zip([result, *gradients], [expected.detach(), *(leaf.grad for leaf in leaves)], strict=True):
        limit = TOLERANCES[dtype] * max(1, wanted.abs().max().item())
        np.testing.assert_allclose(got.astype(mx.float32), wanted, atol=limit, rtol=0)


ACTIVATIONS = {"gelu": F.gelu, "gelu_new": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu, "silu": F.silu}


@pytest.mark.parametrize(
    ("name", "gated", "dtype"),
    [("gelu", True, mx.bfloat16), ("gelu_new", True, mx.float16), *((name, False, mx.float32) for name in ACTIVATIONS)],
    ids=str,
)
def test_activations_match_pytorch(name, gated, dtype, kernels, gpu):
    def theirs(x):
        return ACTIVATIONS[name](x[:, :132]) * x[:, 132:] if gated else ACTIVATIONS[name](x)

    used, (x,) = kernels("activation"), draws((5, 264))
    x[0, :4] = [0 if name != "relu" else 1, 30, -30, 1e-6]
    assert_matches(lambda x: activate(x, name, gated=gated), theirs, [2 * x], dtype)
    assert used


def test_gelu_is_as_exact_as_float32_allows(kernels, gpu):
    kernels("activation")
    x = np.linspace(-8, 8, 4096, dtype=np.float32).reshape(8, -1)
    np.testing.assert_allclose(activate(mx.array(x), "gelu"), F.gelu(torch.tensor(x).double()), atol=1e-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activation_hides_no_overflow(name, kernels, gpu):
    kernels("activation")
    result = np.array(activate(mx.array([[np.nan, np.inf, 1, 2, 3, 4, 5, 6]]), name))
    assert np.isfinite(result[0]).tolist() == [False] * 2 + [True] * 6


@pytest.mark.parametrize(
    ("width", "biased", "dtype"), [(768, False, mx.bfloat16), (45, True, mx.float32), (8, True, mx.float16)], ids=str
)
def test_the_norm_matches_pytorch(width, biased, dtype, kernels, gpu):
    used = kernels("layer_norm")
    for rows in (1, 35):
        x, weight, bias = map(mx.array, draws((rows, width), (width,), (width,)))
        assert_matches(
            lambda x, weight, bias=None: layer_norm(x, weight, bias, 0.1, dtype),
            lambda x, weight, bias=None: F.layer_norm(x, (width,), weight, bias, 0.1),
            [x + 100, weight, bias][: 2 + biased],
            dtype,
        )
    assert used


def dropout_factors(drop, documents):
    """(rows, heads, queries, keys), from the definition: a draw for each query's seed, head and key's offset."""
    rows, length = documents.shape
    starts = Layout.of(documents).starts.reshape(rows, 1, length, 1)
    seeds = random_bits(drop.seeds().reshape(rows, 1, length, 1), mx.arange(HEADS)[:, None, None])
    numbers = np.array(random_bits(seeds, mx.arange(rows * length).reshape(rows, 1, 1, length) - starts))
    return torch.tensor((numbers >= drop.threshold) / (1 - drop.rate))


def attention_case(documents, *, radius=None, theta=None, rate=0.0, share=None, parts=1, causal=False, pattern=None):
    """Our function and the brute force, of a fused projection. With a ``share``, those queries are selected."""
    chosen = np.random.default_rng(0).random(documents.shape) < (share or 1)
    selection = None if share is None else Selection.of(chosen)
    drop = Dropout.at(3, rate, mx.arange(documents.size, dtype=mx.uint32))
    layout, allowed = ranked(Layout.of(documents), documents, pattern)

    def ours(qkv):
        projections, own = mx.split(qkv, parts, axis=1), drop
        if selection is not None:
            projections = [qkv[selection.index, :WIDTH], qkv[:, WIDTH:]]
            own = drop and drop._replace(noise=drop.noise[selection.index])
        options = {"selection": selection, "radius": radius, "theta": theta, "dropout": own, "causal": causal}
        return attention(projections, layout, heads=HEADS, **options)

    def theirs(qkv):
        q, k, v = (by_head(x, documents, HEADS) for x in qkv.chunk(3, dim=1))
        places = torch.arange(documents.shape[1])
        if theta:
            turns = torch.exp(1j * places[:, None] * theta ** (-torch.arange(0, SIZE, 2).double() / SIZE))
            q, k = (torch.complex(*x.chunk(2, dim=-1)) * turns for x in (q, k))
        seen = visible(documents) & ((places[:, None] - places).abs() <= (radius or torch.inf)) & allowed
        seen = (seen.tril() if causal else seen)[:, None]
        scores = ((q @ k.mH).real / SIZE**0.5).masked_fill(~seen, -1e9)
        weights = scores.softmax(-1) * seen * (dropout_factors(drop, documents) if drop else 1)
        return (weights @ v).transpose(1, 2).reshape(-1, WIDTH)[chosen.reshape(-1)]

    return ours, theirs, [1.5 * draws((documents.size, 3 * WIDTH))[0]]


LAYOUTS = {
    "eight tokens": rows_of([8], length=8),
    "whole tiles": rows_of([64], [32, 32], length=64),
    "packed, padded and odd": rows_of([5, 1, 37], [3], [45], length=45),
    "long": rows_of([150, 2, 60], length=217),
}
VARIANTS = {
    "BERT": {"rate": 0.2, "parts": 3},
    "BERT's last layer": {"rate": 0.2, "share": 0.95},
    "a global layer": {"theta": 50.0},
    "a sliding layer": {"theta": 50.0, "radius": 19},
    "selected in a window": {"theta": 50.0, "radius": 5, "share": 0.95},
}
PATHS = {"flash": "attention", "rows": "attention_weights"}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("path", PATHS)
def test_attention_matches_brute_force(path, name, variant, kernels, quick_gpu):
    used, options = kernels(PATHS[path]), VARIANTS[variant]
    if "share" in options and name != "eight tokens":
        options = options | {"share": 0.1 if name == "long" else 0.4}  # Some keys are then seen by no query.
    assert_matches(*attention_case(LAYOUTS[name], **options), mx.float32)
    assert used


PATTERNS = {
    "left to right": {"pattern": "causal", "rate": 0.2},
    "a source and a target": {"pattern": "source first", "theta": 50.0, "radius": 40, "share": 0.3},
    "any order": {"pattern": "shuffled", "rate": 0.2, "share": 0.5},
    "any order in a window": {"pattern": "shuffled", "radius": 2},  # Some queries then see no key.
}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("path", PATHS)
def test_attention_follows_a_pattern(path, name, kernels, quick_gpu):
    used = kernels(PATHS[path])
    assert_matches(*attention_case(rows_of([70, 1, 9], [41], length=81), **PATTERNS[name]), mx.float32)
    assert used


@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16], ids=str)
@pytest.mark.parametrize("path", PATHS)
def test_attention_in_16_bits_has_no_race_and_stays_in_its_arrays(path, dtype, kernels, request):
    request.getfixturevalue("gpu" if dtype == mx.bfloat16 else "quick_gpu")
    used = kernels(PATHS[path])
    case = attention_case(rows_of([38, 2], length=41), theta=50.0, radius=33, rate=0.2, share=0.85)
    assert_matches(*case, dtype)
    assert used


def test_the_row_kernel_serves_causal_and_cross_attention(kernels, quick_gpu):
    used = kernels("attention_weights")
    assert_matches(*attention_case(LAYOUTS["packed, padded and odd"], causal=True, rate=0.2), mx.float32)
    documents, source = rows_of([2, 1, 4], [9], length=9), rows_of([5, 7, 1], [20], length=20)
    seen = torch.tensor((documents[:, :, None] == source[:, None]) & (source[:, None] >= 0))[:, None]

    def theirs(q, k, v):
        scores = by_head(q, documents, HEADS) @ by_head(k, source, HEADS).mT / SIZE**0.5
        return (
            ((scores.masked_fill(~seen, -1e9).softmax(-1) * seen) @ by_head(v, source, HEADS))
            .transpose(1, 2)
            .flatten(0, 1)
            .flatten(1)
        )

    arrays = draws((documents.size, WIDTH), (source.size, WIDTH), (source.size, WIDTH))
    assert_matches(
        lambda *qkv: cross_attention(*qkv, CrossLayout.of(documents, source), heads=HEADS), theirs, arrays, mx.float32
    )
    assert used


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("path", PATHS)
def test_attention_hides_no_overflow(path, poison, kernels, quick_gpu):
    kernels(PATHS[path])
    ours, _, (qkv,) = attention_case(rows_of([20], [20], length=20), theta=50.0)
    qkv[2, 0] = poison
    (result,), (gradient,) = mx.vjp(ours, [mx.array(qkv)], [mx.ones((40, WIDTH))])
    assert np.isnan(result[2, :SIZE]).all() and np.isfinite(np.delete(result, 2, axis=0)).all()
    assert np.isnan(gradient).any()


OURS = [op for op in every_op() if op.metal and op.name != "fused_attention"]


@needs_clang
@pytest.mark.parametrize("op", OURS, ids=lambda op: op.name)
def test_every_kernel_passes_the_compile_checks(op, kernel_sources, mac):
    for shape_class, dtype in zip(
        op.metal.default_classes(mx.bfloat16), (mx.bfloat16, mx.float16, mx.float32), strict=False
    ):
        call, arrays = op.metal.trial(shape_class._replace(dtype=dtype), False)
        call(op.metal.function, *arrays)
    assert kernel_sources
    for source in kernel_sources:
        check_source(source)


@needs_clang
def test_inputs_of_few_elements_pass_the_compile_checks(kernel_sources, kernels):
    kernels("attention_weights")
    ours, _, (qkv,) = attention_case(rows_of([3], length=3), rate=0.2)
    mx.vjp(ours, [mx.array(qkv)], [mx.ones((3, WIDTH))])
    assert len(kernel_sources) == 2 and all("constant int32_t* low" in source for source in kernel_sources)
    for source in kernel_sources:
        check_source(source)


@pytest.mark.parametrize("op", [op for op in every_op() if op.metal], ids=lambda op: op.name)
def test_the_kernels_of_a_default_step_pass_their_self_checks(op, mac, quick_gpu):
    for shape_class in op.metal.default_classes(mx.bfloat16):
        assert op.choice(shape_class).path == "metal", op.choice(shape_class).reason


@needs_clang
def test_the_kernels_that_compare_ranks_pass_the_compile_checks(kernel_sources, kernels):
    kernels("attention")
    ours, _, (qkv,) = attention_case(rows_of([9], length=9), pattern="shuffled")
    mx.vjp(ours, [mx.array(qkv)], [mx.ones((9, WIDTH))])
    assert len(kernel_sources) == 3
    for source in kernel_sources:
        check_source(source)


@pytest.mark.parametrize("spoiled", [None, "flash_forward.metal", "flash_queries.metal", "flash_keys.metal"])
def test_a_pattern_has_its_own_self_check(spoiled, mac, quick_gpu, monkeypatch):
    op, source = dispatch.OPS["attention"], launch.source
    monkeypatch.setattr(
        launch, "source", lambda file: source(file).replace("!RANKS", "1" if file == spoiled else "!RANKS")
    )
    layout, _ = ranked(Layout.of(documents := rows_of([9], length=9)), documents, "shuffled")
    with dispatch.with_backward():
        shape_class = op.metal.classify([mx.zeros((9, 3 * WIDTH))], layout, HEADS, None, None, None, None)
    choice = op.choice(shape_class)
    assert op.label(shape_class) == "attention: float32, keys 192, backward, pattern, ranks"
    assert (choice.path, "differs" in choice.reason) == (("reference", True) if spoiled else ("metal", False))


@pytest.mark.parametrize("backward", [False, True])
def test_every_race_can_be_traced_in_the_middle_of_tracing_a_step(backward, kernel_sources, mac, monkeypatch):
    def race(kernel, other, arrays):
        ours, theirs = (mx.compile(side)(*arrays) for side in (kernel, other))
        assert [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]
        return races.Result(2.0, 1.0, 2.0)

    def step(x):
        for op in every_op() if backward else OURS:
            for shape_class in op.metal.default_classes(mx.float16) if op.metal else ():
                choice = op.choice(shape_class._replace(backward=backward))
                assert choice.path == "metal", choice.reason
        flash = dispatch.OPS["attention"]
        for ranks in (False, True):
            patterned = flash.metal.default_classes(mx.float16)[0]._replace(pattern=True, ranks=ranks)
            assert flash.choice(patterned._replace(backward=backward)).path == "metal"
        return x.sum()

    monkeypatch.setattr(races, "race", race)
    monkeypatch.setattr(dispatch.Op, "_check", lambda *_: None)  # These kernels give zeros.
    mx.compile(mx.grad(step))(mx.ones(3))
    assert len(races.recorded()) >= len(OURS)


def test_one_short_text_builds_no_kernel_and_many_do(kernel_sources, mac, monkeypatch):
    monkeypatch.setattr(dispatch.Op, "_check", lambda *_: None)
    for rows, count in ((1, 0), (32, 3)):
        x = activate(layer_norm(mx.zeros((rows * 32, 3 * WIDTH)), mx.ones(3 * WIDTH), None, 0.1), "gelu")
        attention([x], Layout.of(np.zeros((rows, 32), int)), heads=HEADS)
        assert len(kernel_sources) == count


# The op, its class among the usual ones, the file, and the edit.
SPOILED = {
    "a wrong derivative": ("activation", 0, "activation.h", "factor + 0.398942280f * x * gaussian", "factor"),
    "a norm's gradient without its mean": ("layer_norm", 0, "layer_norm_backward.metal", " - mean - ", " - "),
    "a row's gradient without its mean": ("attention_weights", 0, "softmax_rows.metal", " - mean)", ")"),
    "keys' gradients without dropout": ("attention", 2, "flash_keys.metal", "factor * dweights", "dweights"),
    "one key too many": ("attention", 1, "flash_forward.metal", "key < end", "key <= end"),
    "another layout of lanes": ("attention", 0, "flash.h", "ushort(8)", "ushort(16)"),
}


@pytest.mark.parametrize("fault", SPOILED)
def test_the_self_check_refuses_a_spoiled_kernel(fault, mac, quick_gpu, monkeypatch):
    name, number, spoiled, old, new = SPOILED[fault]
    op, source = dispatch.OPS[name], launch.source
    assert old in source(spoiled)
    monkeypatch.setattr(
        launch, "source", lambda file: source(file).replace(old, new) if file == spoiled else source(file)
    )
    choice = op.choice(op.metal.default_classes(mx.bfloat16)[number])
    assert choice.path == "reference" and "differs" in choice.reason
