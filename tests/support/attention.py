"""Layouts, and the parts of a dense brute force, for the tests of attention."""

from contextlib import nullcontext

import mlx.core as mx
import numpy as np
import torch

from mlx_mlm.ops.dispatch import reference_path


def rows_of(*rows, length):
    """Each row as its documents' lengths; the rest is padding."""
    numbered = [np.repeat(np.arange(len(sizes)), sizes) for sizes in rows]
    return np.array([np.pad(row, (0, length - len(row)), constant_values=-1) for row in numbered])


def uneven_places(documents, steps):
    """Places that advance by a random one of ``steps``, and how many tokens before each share its place."""
    rng, places, copies = np.random.default_rng(1), np.zeros_like(documents), np.zeros_like(documents)
    for row, column in np.argwhere((documents[:, 1:] == documents[:, :-1]) & (documents[:, 1:] >= 0)):
        step = steps[rng.integers(len(steps))]
        places[row, column + 1] = places[row, column] + step
        copies[row, column + 1] = 0 if step else copies[row, column] + 1
    return places, copies


def draws(*shapes):
    rng = np.random.default_rng(2)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def by_head(x, documents, heads):
    return x.reshape(*documents.shape, heads, -1).transpose(1, 2)


def visible(documents):
    together = (documents[:, :, None] == documents[:, None]) & (documents[:, None] >= 0)
    return torch.tensor(together | np.eye(documents.shape[1], dtype=bool))


def assert_equal_with_gradients(ours, theirs, arrays):
    """On the machine's fast path, and on the plain one."""
    leaves = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in arrays]
    expected = theirs(*leaves)
    (cotangent,) = draws(tuple(expected.shape))
    expected.backward(torch.tensor(cotangent).double())
    for path in (nullcontext(), reference_path()):
        with path:
            results, gradients = mx.vjp(ours, list(map(mx.array, arrays)), [mx.array(cotangent)])
        for got, wanted in zip([*results, *gradients], [expected.detach(), *(x.grad for x in leaves)], strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-4 * max(1, wanted.abs().max().item()))


def ranked(layout, documents, pattern):
    """The layout with a pattern; and (rows, queries, keys), which is True where the ranks let a query see a key."""
    if pattern is None:
        return layout, True
    places = np.array(layout.offsets).reshape(documents.shape)
    queries = keys = np.where(places < 12, 0, places) if pattern == "source first" else places
    if pattern == "shuffled":  # Every query sees its document's first token, and about half do not see themselves.
        queries, keys = np.random.default_rng(1).integers(20, size=(2, *documents.shape)) * (places > 0)
    return layout.with_ranks(queries, keys), torch.tensor(keys[:, None] <= queries[:, :, None])
