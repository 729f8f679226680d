import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten

from mlx_mlm import load
from mlx_mlm.data.masking.masker import Masked
from mlx_mlm.data.masking.strategies import TokenMasker
from mlx_mlm.objectives.base import Draw
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.tasks.exlm import SKIP_PENALTY, ExLM
from tests.objectives.packed import DRAW, assert_same_gradients, gradients, packed_rows, spans_of
from tests.support.alignments import over_all_paths


def objective_of(folder, states, masker=None, rate=0.15):
    pretrained = load(folder, dropout=0.0)
    masker = masker or TokenMasker(pretrained.tokenizer, rate=rate, mask_share=1, random_share=0)
    return ExLM(pretrained.model, pretrained.tokenizer, states=states, masker=masker)


def expanded_states(model, ids, places, copies):
    """transformers' own layers, with the windows of the places, and the slower half of the pairs turned by copy."""
    x = model.embeddings(input_ids=ids[None])
    for layer, kind in zip(model.layers, model.config.layer_types, strict=True):
        by_place = getattr(model.rotary_emb, f"{kind}_inv_freq")
        half = len(by_place) // 2
        by_copy = torch.cat([torch.zeros(half), 10_000 ** -(torch.arange(half) / half)])
        angles = (places[:, None] * by_place + copies[:, None] * by_copy).repeat(1, 1, 2)
        radius = model.config.local_attention // 2 if kind == "sliding_attention" else len(ids)
        seen = (places[:, None] - places).abs() <= radius
        x = layer(x, attention_mask=seen[None, None], position_embeddings=(angles.cos(), angles.sin()))
    return model.final_norm(x)[0]


@pytest.mark.parametrize("states", [1, 3])
def test_the_loss_and_its_gradients_are_those_of_every_path_through_each_document(tiny_modernbert, states, path):
    objective = objective_of(tiny_modernbert, states)
    rows = packed_rows(objective.tokenizer)
    masked = objective.mask(rows, DRAW)
    loss, ours = gradients(objective, objective.batch(rows, DRAW))

    model, losses = transformers.AutoModelForMaskedLM.from_pretrained(tiny_modernbert), []
    own = {n: torch.tensor(np.array(a), requires_grad=True) for n, a in tree_flatten(objective.extras.parameters())}
    for row, span in spans_of(rows.documents):
        ids, right, hidden = (torch.tensor(array[row, span]) for array in (masked.ids, rows.ids, masked.targets))
        places, copies = torch.tensor([(i, c) for i in range(len(ids)) for c in range(states if hidden[i] else 1)]).T
        wanted = hidden.clone()
        wanted[[0, -1]] = True
        nodes = expanded_states(model.model, ids[places].long(), places, copies)[wanted[places]]
        homes = wanted.cumsum(0)[places][wanted[places]]
        scores = (nodes @ own["query.weight"].T) @ (nodes @ own["key.weight"].T).T / nodes.shape[1] ** 0.5
        emissions = model.decoder(model.head(nodes)).log_softmax(1)[:, right[wanted].long()].T
        likelihood = over_all_paths(scores - SKIP_PENALTY * (homes - homes[:, None] - 1).abs(), emissions)
        losses += [-likelihood / len(emissions)] if hidden.any() else []
    expected = torch.stack(losses).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, "modernbert", MASKED_LM, model, "encoder.")
    for name, array in own.items():
        assert array.grad.any()
        np.testing.assert_allclose(ours[f"extras.{name}"], array.grad, atol=1e-6, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("hidden", [np.arange(48) >= 0, np.arange(48) == 0, np.arange(48) == 5])
def test_gradients_are_finite_whatever_is_hidden(tiny_modernbert, hidden, path):
    objective = objective_of(tiny_modernbert, 2, lambda rows, *_: Masked(rows.ids, hidden & (rows.documents >= 0)))
    rows = packed_rows(objective.tokenizer)
    rows.documents[0, 0] = 9  # a document of one token
    loss, found = gradients(objective, objective.batch(rows, DRAW))
    assert 0 < loss < 20 and all(np.isfinite(array).all() for array in found.values())


def test_a_run_has_few_shapes(tiny_modernbert):
    objective = objective_of(tiny_modernbert, 4)
    rows, shapes = packed_rows(objective.tokenizer, 128), set()
    for seed in range(50):
        leaves = tree_flatten(objective.batch(rows, Draw(seed, DRAW.epochs)).arrays)
        shapes.add(tuple(getattr(leaf, "shape", leaf) for _, leaf in leaves))
    assert len(shapes) <= 2
