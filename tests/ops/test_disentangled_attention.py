import os
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_mlm.ops.disentangled_attention import Distances, disentangled_attention
from mlx_mlm.ops.dispatch import OPS, backend, reference_path
from mlx_mlm.ops.dropout import Dropout
from mlx_mlm.ops.layout import Layout, Selection
from tests.support.attention import assert_equal_with_gradients, by_head, draws, rows_of, uneven_places, visible

HEADS, WIDTH, SCALE = 2, 12, 0.3
ENTRIES = np.repeat(np.arange(9)[::-1], [20, 9, 3, 1, 1, 1, 3, 9, 20]).astype(np.int32)
LAYOUTS = {
    "one token": rows_of([1], length=1),
    "packed and padded": rows_of([5, 1, 17], [3], [31], length=31),
    "a long document": rows_of([530], length=530),
    "short documents": rows_of([20, 9, 1] * 20, length=610),
}


def case(documents, sides="kq", select=False, steps=None, rate=0.0):
    places = uneven_places(documents, steps or (1,))[0]
    layout = Layout.of(documents).with_positions(places) if steps else Layout.of(documents)
    chosen = np.random.default_rng(0).random(documents.shape) < (0.7 if select else 1)
    index, selection = np.flatnonzero(chosen), Selection.of(chosen) if select else None
    drop = Dropout.at(3, rate, mx.array(index.astype(np.uint32)))

    def ours(q, k, v, *tables):
        distances = Distances(*map(dict(zip(sides, tables, strict=True)).get, "kq"), mx.array(ENTRIES))
        parts = [q[mx.array(index)], k, v]
        return disentangled_attention(
            parts, distances, layout, heads=HEADS, scale=SCALE, selection=selection, dropout=drop
        )

    def theirs(q, k, v, *tables):
        q, k, v = (by_head(x, documents, HEADS) for x in (q, k, v))
        scores, rows = q @ k.mT, ENTRIES[33 + np.clip(places[:, None] - places[:, :, None], -33, 33)]
        for side, table in zip(sides, tables, strict=True):
            vectors = table.reshape(9, HEADS, -1)[rows]
            if side == "k":
                scores = scores + torch.einsum("bhqd,bqkhd->bhqk", q, vectors)
            else:
                scores = scores + torch.einsum("bhkd,bqkhd->bhqk", k, vectors)
        weights = (scores * SCALE).masked_fill(~visible(documents)[:, None], -torch.inf).softmax(-1)
        return (weights @ v).transpose(1, 2).reshape(-1, WIDTH)[index]

    return ours, theirs, draws(*[(documents.size, WIDTH)] * 3, *[(9, WIDTH)] * len(sides))


@pytest.mark.parametrize(
    ("sides", "select", "steps"),
    [("kq", False, None), ("kq", True, (0, 1, 3)), ("k", True, None), ("q", False, (1, 2))],
)
@pytest.mark.parametrize("name", LAYOUTS)
def test_both_paths_equal_brute_force(name, sides, select, steps):
    assert_equal_with_gradients(*case(LAYOUTS[name], sides, select, steps))


def test_both_paths_drop_the_same_weights():
    def run(rate):
        ours, _, arrays = case(LAYOUTS["packed and padded"], select=True, rate=rate)
        value, gradients = mx.vjp(ours, arrays := list(map(mx.array, arrays)), [ours(*arrays)])
        return [*value, *gradients]

    with reference_path():
        plain = run(0.3)
    for got, expected in zip(run(0.3), plain, strict=True):
        np.testing.assert_allclose(got, expected, atol=2e-4)
    assert mx.abs(plain[0] - run(0)[0]).max() > 0.5
    assert OPS["disentangled_attention"].choice().path == ("native" if backend() == "native" else "reference")


GRADIENTS_OF_TABLES = """
import mlx_mlm, mlx.core as mx, numpy as np
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.disentangled_attention import Distances, disentangled_attention
from mlx_mlm.ops.dispatch import sample
from mlx_mlm.ops.layout import Layout

layout, qkv = Layout.of(np.arange(2000).reshape(4, 500) // 70), [sample(2000, 96)]
def loss(bias, table):
    mixed = disentangled_attention(qkv, Distances(table, table, mx.arange(8, -1, -1)), layout, heads=2, scale=0.1)
    return (mixed * attention(qkv, layout, heads=2, bias=bias)).sum()
print([x.tolist() for x in mx.grad(loss, (0, 1))(sample(2, 9), sample(9, 32))])
"""


@pytest.mark.skipif(backend() != "native", reason="a GPU adds in any order")
def test_the_gradients_of_tables_do_not_depend_on_threads():
    one, several = (
        subprocess.check_output(
            [sys.executable, "-c", GRADIENTS_OF_TABLES], env=os.environ | {"OMP_NUM_THREADS": count}
        )
        for count in "13"
    )
    assert one == several and len(one) > 1000
