import itertools
import math

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_mlm.ops.alignment import Graphs, alignment_losses
from tests.support.alignments import over_all_paths

SIZES = [[(7, 4), (1, 1), (2, 2), (3, 3)], [], [(6, 2), (9, 5)]]  # the nodes and the targets of each row's graphs


def graphs_of(sizes, nodes, targets):
    def numbers(which, width):
        runs = [[number for number, size in enumerate(row) for _ in range(size[which])] for row in sizes]
        return mx.array([run + [-1] * (width - len(run)) for run in runs])

    return Graphs(numbers(0, nodes), numbers(1, targets))


@pytest.mark.parametrize("spread", [1, 100])
def test_losses_and_gradients_are_those_of_adding_up_every_path(path, spread):
    rng = np.random.default_rng(0)
    arrays = [spread * rng.normal(size=shape).astype(np.float32) for shape in ((3, 15, 15), (3, 11, 15))]
    weights = rng.uniform(0.5, 2, (3, 11)).astype(np.float32)
    scores, emissions = (torch.tensor(array).double().requires_grad_() for array in arrays)
    expected = torch.zeros(3, 11, dtype=torch.float64)
    for row, sizes in enumerate(SIZES):
        u = t = 0
        for nodes, targets in sizes:
            own = scores[row, u : u + nodes, u : u + nodes], emissions[row, t : t + targets, u : u + nodes]
            u, t = u + nodes, t + targets
            expected[row, t - 1] = -over_all_paths(*own)
    (expected * torch.tensor(weights)).sum().backward()
    graphs = graphs_of(SIZES, 15, 11)
    (losses,), found = mx.vjp(lambda *a: alignment_losses(*a, graphs), list(map(mx.array, arrays)), [mx.array(weights)])
    np.testing.assert_allclose(losses, expected.detach(), rtol=1e-5, atol=1e-5)
    for ours, theirs in zip(found, (scores, emissions), strict=True):
        np.testing.assert_allclose(ours, theirs.grad, atol=1e-5 * spread)


def test_the_likelihoods_of_all_sequences_of_all_lengths_add_up_to_one(path):
    rng, nodes = np.random.default_rng(1), 5
    sequences = [tokens for length in range(2, nodes + 1) for tokens in itertools.product(range(3), repeat=length)]
    by_token = np.log(rng.dirichlet(np.ones(3), nodes)).T
    emissions = np.stack([by_token[np.resize(tokens, nodes)] for tokens in sequences])
    scores = np.tile(rng.normal(size=(nodes, nodes)), (len(sequences), 1, 1))
    graphs = graphs_of([[(nodes, len(tokens))] for tokens in sequences], nodes, nodes)
    losses = alignment_losses(mx.array(scores), mx.array(emissions), graphs).sum(axis=1)
    assert mx.exp(-losses).sum().item() == pytest.approx(1, abs=1e-5)


def test_a_likelihood_far_below_the_smallest_float_keeps_its_gradients(path):
    """If each node emits every target with one probability, each target is emitted once in all."""
    nodes, targets = 240, 62
    graphs, scores = graphs_of([[(nodes, targets)]], nodes, targets), mx.zeros((1, nodes, nodes))
    emissions = mx.full((1, targets, nodes), -math.log(50_000))
    loss, slopes = mx.value_and_grad(lambda *a: alignment_losses(*a, graphs).sum(), argnums=(0, 1))(scores, emissions)
    assert targets * math.log(50_000) < loss.item() < math.inf and np.isfinite(slopes[0]).all()
    np.testing.assert_allclose(slopes[1].sum(axis=2), -1, atol=2e-3)
