"""The loss of masked diffusion, against its definition."""

import itertools
import math

import mlx.core as mx
import numpy as np
import pytest
import torch

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.packing import Rows
from mlx_mlm.objectives.base import Draw
from mlx_mlm.pretrained.loading import load
from mlx_mlm.tasks.diffusion import Diffusion
from tests.objectives.packed import DRAW, packed_rows
from tests.support.objectives import in_transformers


def loss_of(objective, rows, draw):
    batch = objective.batch(rows, draw)
    return objective.sums(batch.arrays, training=False)["mlm"].item() / batch.counts["mlm"]


@pytest.mark.parametrize("draw", [DRAW, None])
def test_uniform_logits_give_the_log_of_the_vocabulary_size_in_every_batch(tiny_bert, draw, path):
    loaded = load(tiny_bert)
    head = loaded.model.head
    head.norm.weight, head.norm.bias, head.bias = map(mx.zeros_like, (head.norm.weight, head.norm.bias, head.bias))
    loss = loss_of(Diffusion(loaded.model, loaded.tokenizer), packed_rows(loaded.tokenizer), draw)
    assert loss == pytest.approx(math.log(loaded.config.vocab_size), rel=1e-5)


def test_the_expected_loss_on_four_tokens_is_the_mean_over_all_24_orders(tiny_modernbert):
    loaded, theirs = load(tiny_modernbert), in_transformers(tiny_modernbert)
    tokenizer = loaded.tokenizer
    ids, places = np.array([*tokenizer.prefix, 40, 200, 17, 99, *tokenizer.suffix], np.int32), (1, 2, 3, 4)

    def surprise(place, masked):
        shown = np.where(np.isin(np.arange(6), masked), tokenizer.mask_id, ids)
        with torch.no_grad():
            return -theirs(torch.tensor(shown[None])).logits[0, place].log_softmax(-1)[ids[place]].item()

    orders = [[surprise(order[i], order[i:]) for i in range(4)] for order in itertools.permutations(places)]

    count, objective = 60_000, Diffusion(loaded.model, tokenizer)
    rows = Rows(np.tile(ids, (count, 1)), np.zeros((count, 6), np.int32), mix(np.arange(count * 6)).reshape(count, 6))
    masked = np.array(objective.batch(rows, Draw(0, np.zeros((count, 1), int))).arrays[0].ids).reshape(count, 6)
    masks, examples, seen = np.unique(masked == tokenizer.mask_id, axis=0, return_index=True, return_counts=True)
    # Each number of masks is as likely as another, and so is each set of that number.
    chances = np.array([1 / 4 / math.comb(4, mask.sum()) for mask in masks])
    np.testing.assert_allclose(seen / count, chances, atol=0.005)
    one = Draw(0, np.zeros((1, 1), int))
    losses = [loss_of(objective, Rows(rows.ids[[i]], rows.documents[[i]], rows.keys[[i]]), one) for i in examples]
    assert chances @ losses == pytest.approx(np.mean(orders), rel=1e-5)


def test_any_number_of_masks_needs_few_graphs(tiny_bert):
    loaded = load(tiny_bert)
    objective, rows = Diffusion(loaded.model, loaded.tokenizer), packed_rows(loaded.tokenizer)
    row = Rows(rows.ids[:1], rows.documents[:1], rows.keys[:1])
    selections = [objective.batch(row, Draw(seed, np.zeros((1, 1), int))).arrays[0].selection for seed in range(200)]
    assert len({(each.index.shape, each.grid.shape) for each in selections}) == 3
