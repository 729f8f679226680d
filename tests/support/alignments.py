"""ExLM's likelihood, by brute force."""

import itertools

import torch


def over_all_paths(scores, emissions):
    """The log of the sum over increasing paths from the first node to the last. ``emissions`` is (targets, nodes)."""
    targets, nodes = emissions.shape
    paths = [(0, *inner, nodes - 1) for inner in itertools.combinations(range(1, nodes - 1), max(0, targets - 2))]
    paths = torch.tensor(paths)[:, :targets]
    later = torch.ones_like(scores, dtype=torch.bool).triu(1)
    moves = scores.masked_fill(~later, -1e30).log_softmax(1)
    total = emissions[torch.arange(targets), paths].sum(1) + moves[paths[:, :-1], paths[:, 1:]].sum(1)
    return total.logsumexp(0)
