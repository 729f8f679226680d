import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_mlm.ops.attention import attention, attention_received, cross_attention
from mlx_mlm.ops.dispatch import OPS, backend, reference_path
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.layout import CrossLayout, Layout, Selection
from tests.support.attention import assert_equal_with_gradients, by_head, draws, ranked, rows_of, uneven_places, visible

HEADS, SIZE = 2, 8
WIDTH = HEADS * SIZE
LAYOUTS = {
    "whole rows": rows_of([33], [33], length=33),
    "packed and padded": rows_of([5, 1, 17], [3], [31], length=31),
    "a long document": rows_of([530], length=530),
    "short documents": rows_of([20, 9, 1] * 20, length=610),
}
VARIANTS = {
    "decoder": {"scale": 1.0, "causal": True, "reach": 6},
    "biased window": {"reach": 40, "radius": 9, "theta": 50.0},
    "gaps": {"steps": (1, 1, 3), "reach": 5, "radius": 40, "theta": 50.0},
    "copies": {"steps": (0, 0, 1), "copied": True, "radius": 2, "theta": 50.0},
    "causal repeats": {"steps": (0, 1, 2), "causal": True, "reach": 3},
    "left to right": {"pattern": "causal", "radius": 9, "theta": 50.0},
    "a source and a target": {"pattern": "source first", "reach": 4},
    "any order": {"pattern": "shuffled", "steps": (0, 1)},
    "any order in a window": {"pattern": "shuffled", "radius": 2},  # Some queries then see no key.
}


def weights_of(
    q, k, documents, places, copies=None, bias=None, scale=SIZE**-0.5, causal=False, radius=None, theta=0, allowed=True
):
    q, k, places = by_head(q, documents, HEADS), by_head(k, documents, HEADS), torch.tensor(places)
    if theta:
        angles = places[:, None, :, None] * theta ** (-torch.arange(0, SIZE, 2).double() / SIZE)
        if copies is not None:
            angles = angles + torch.tensor(copies)[:, None, :, None] * torch.tensor([0, 0, 1, 0.01])
        q, k = (torch.complex(*x.chunk(2, dim=-1)) * torch.exp(1j * angles) for x in (q, k))
    scores, apart, seen = (q @ k.mH).real * scale, places[:, None] - places[:, :, None], visible(documents)
    if bias is not None:
        reach = bias.shape[1] // 2
        scores = scores + bias[:, reach + apart.clip(-reach, reach)].transpose(0, 1)
    seen = (seen.tril() if causal else seen) & (apart.abs() <= (radius or torch.inf)) & allowed
    return scores.masked_fill(~seen[:, None], -1e9).softmax(-1) * seen[:, None]


def case(documents, select, rate=0.0, steps=None, copied=False, reach=None, pattern=None, **options):
    """Our function, the brute force, and their arguments."""
    layout, (places, copies) = Layout.of(documents), uneven_places(documents, steps or (1,))
    copies = copies if copied else None
    layout = layout.with_positions(places, copies) if steps else layout
    layout, allowed = ranked(layout, documents, pattern)
    chosen = np.random.default_rng(0).random(documents.shape) < (0.4 if select else 1)
    selection = Selection.of(chosen) if select else None
    index = np.flatnonzero(chosen)
    drop = Dropout.at(3, rate, mx.array(index.astype(np.uint32)))

    def ours(q, k, v, bias=None):
        parts = [q[mx.array(index)], k, v]
        return attention(parts, layout, heads=HEADS, selection=selection, dropout=drop, bias=bias, **options)

    def theirs(q, k, v, bias=None):
        mixed = weights_of(q, k, documents, places, copies, bias, allowed=allowed, **options)
        mixed = mixed @ by_head(v, documents, HEADS)
        return mixed.transpose(1, 2).reshape(-1, WIDTH)[index]

    return ours, theirs, draws(*[(documents.size, WIDTH)] * 3, *([(HEADS, 2 * reach + 1)] if reach else []))


@pytest.mark.parametrize("select", [False, True])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_both_paths_equal_brute_force(name, variant, select):
    assert_equal_with_gradients(*case(LAYOUTS[name], select, **VARIANTS[variant]))


def crossing(documents, source, rate=0.0):
    cross_layout, drop = (
        CrossLayout.of(documents, source),
        Dropout.at(2, rate, mx.arange(documents.size, dtype=mx.uint32)),
    )

    def theirs(q, k, v):
        seen = torch.tensor((documents[:, :, None] == source[:, None]) & (source[:, None] >= 0))[:, None]
        scores = by_head(q, documents, HEADS) @ by_head(k, source, HEADS).mT * 0.7
        mixed = (scores.masked_fill(~seen, -1e9).softmax(-1) * seen) @ by_head(v, source, HEADS)
        return mixed.transpose(1, 2).reshape(-1, WIDTH)

    arrays = draws((documents.size, WIDTH), (source.size, WIDTH), (source.size, WIDTH))
    return lambda *qkv: cross_attention(*qkv, cross_layout, heads=HEADS, scale=0.7, dropout=drop), theirs, arrays


CROSSINGS = {
    "packed": (rows_of([2, 1, 4], [], [9], [3], length=9), rows_of([5, 7, 1], [], [20], [4, 4], length=20)),
    "long": (rows_of([280, 10], length=300), rows_of([520, 3], length=530)),
}


@pytest.mark.parametrize("name", CROSSINGS)
def test_cross_attention_equals_brute_force(name):
    assert_equal_with_gradients(*crossing(*CROSSINGS[name]))


def test_documents_face_each_other_by_order_and_not_by_number():
    cross_layout = CrossLayout.of(np.array([[7, 7, -1, 3]]), np.array([[-1, 3, 3, 7, 7, 7]]))
    assert cross_layout.keys.tolist() == [[1, 1, 0, 3], [3, 3, 0, 6]]
    with pytest.raises(ValueError, match="same row"):
        CrossLayout.of(np.array([[0, 1], [0, 0]]), np.array([[0, 0], [0, 1]]))


@pytest.mark.parametrize("name", [*VARIANTS, *CROSSINGS])
def test_both_paths_drop_the_same_weights(name):
    def make(rate):
        if name in CROSSINGS:
            return crossing(*CROSSINGS[name], rate)
        return case(LAYOUTS["packed and padded"], name != "decoder", rate, **VARIANTS[name])

    def run(rate):
        ours, _, arrays = make(rate)
        value, gradients = mx.vjp(ours, arrays := list(map(mx.array, arrays)), [ours(*arrays)])
        return [*value, *gradients]

    with reference_path():
        plain = run(0.3)
    for got, expected in zip(run(0.3), plain, strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-4)
    assert mx.abs(plain[0] - run(0)[0]).max() > 0.5


def test_counted_places_and_no_copies_change_nothing(path):
    documents = LAYOUTS["packed and padded"]
    layout, qkv = Layout.of(documents), mx.array(draws((documents.size, 3 * WIDTH))[0])
    placed = layout.with_positions(*uneven_places(documents, (1,)), limit=100)
    ordinary, given = (attention([qkv], each, heads=HEADS, radius=4, theta=50.0) for each in (layout, placed))
    np.testing.assert_allclose(given, ordinary, atol=0 if OPS["attention"].choice().path == "native" else 1e-5)


def test_a_window_holds_every_copy_of_its_places():
    documents, places = rows_of([500], length=500), np.arange(500)[None] // 4
    layout = Layout.of(documents).with_positions(places)

    def theirs(q, k, v):
        return (weights_of(q, k, documents, places, radius=16) @ by_head(v, documents, HEADS))[0].transpose(0, 1)

    arrays = draws(*[(500, WIDTH)] * 3)
    assert_equal_with_gradients(
        lambda *qkv: attention(qkv, layout, heads=HEADS, radius=16), lambda *qkv: theirs(*qkv).flatten(1), arrays
    )


@pytest.mark.parametrize("places", [[0, 2, 1, 0], [0, 1, 2, 10]])
def test_places_that_go_back_or_too_far_are_refused(places):
    layout = Layout.of(np.array([[0, 0, 0, 1]]))
    assert layout.with_positions(np.array([[1, 1, 9, 0]]), limit=9).positions(2).tolist() == [3, 3, 11, 2]
    with pytest.raises(ValueError, match="Positions"):
        layout.with_positions(np.array([places]), limit=9)


def test_ranks_are_kept_only_where_a_last_key_cannot_give_the_pattern():
    layout = Layout.of(np.array([[0, 0, 0, 0, 1, 1, -1]]))
    ranks = np.array([[0, 0, 2, 3, 0, 1, -1]])
    ordered = layout.with_ranks(ranks, np.abs(ranks))
    assert ordered.key_ends.tolist() == [2, 2, 3, 4, 5, 6, 7] and ordered.ranks is None
    other = layout.with_ranks(np.array([[0, 1, 2, 3, 0, 1, 0]]), np.array([[0, 9, 2, 3, 0, 1, 0]]))
    assert other.key_ends.tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert other.allows(mx.array(2), mx.arange(4)).tolist() == [True, False, True, False]
    with pytest.raises(ValueError, match="must see a key"):
        layout.with_ranks(ranks - 1, ranks)


def test_a_compiled_graph_serves_other_places_and_documents():
    def function(x, layout, cross_layout):
        mixed = attention([x, x, x], layout, heads=HEADS, radius=2, bias=x[:HEADS, :5])
        return cross_attention(mixed, x, x, cross_layout, heads=HEADS)

    traces, x = [], mx.array(draws((6, WIDTH))[0])
    compiled = mx.compile(lambda *arguments: traces.append(1) or function(*arguments))
    for documents, places in (([0, 0, 0, 1, 1, -1], [0, 1, 5, 2, 3, 0]), ([0, 0, 1, 1, 1, 1], [3, 4, 0, 1, 2, 8])):
        documents = np.array([documents])
        arguments = (
            x,
            Layout.of(documents).with_positions(np.array([places]), limit=8),
            CrossLayout.of(documents, documents),
        )
        np.testing.assert_allclose(compiled(*arguments), function(*arguments), atol=1e-6)
    assert len(traces) == 1


def test_the_attention_received_is_each_keys_sum_of_weights(path):
    documents = LAYOUTS["packed and padded"]
    q, k, v = draws(*[(documents.size, WIDTH)] * 3)
    arguments = [mx.array(np.concatenate([q, k, v], axis=1))], Layout.of(documents)
    with attention_received() as layers:
        results = [attention(*arguments, heads=HEADS, radius=radius) for radius in (None, 2)]
    for radius, result, received in zip((None, 2), results, layers, strict=True):
        np.testing.assert_allclose(result, attention(*arguments, heads=HEADS, radius=radius), atol=1e-6)
        places = uneven_places(documents, (1,))[0]
        weights = weights_of(torch.tensor(q), torch.tensor(k), documents, places, radius=radius)
        np.testing.assert_allclose(received, weights.sum(2).mean(1).flatten(), atol=1e-5)
    assert len(layers) == 2


@pytest.mark.parametrize("name", ["general_attention", "cross_attention"])
def test_the_kernel_passes_its_self_check(name):
    assert OPS[name].choice().path == ("native" if backend() == "native" else "reference")
