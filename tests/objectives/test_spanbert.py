import itertools

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten
from torch.nn import functional

from mlx_mlm import load
from mlx_mlm.data.masking.masker import Masked
from mlx_mlm.data.masking.strategies import SpanMasker
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.tasks.spanbert import SpanBert
from tests.objectives.packed import DRAW, assert_same_gradients, gradients, packed_rows, spans_of


def runs(targets):
    for chosen, run in itertools.groupby(range(len(targets)), key=targets.__getitem__):
        if chosen:
            yield list(run)


@pytest.mark.parametrize(("family", "head"), [("bert", "cls"), ("albert", "predictions")])
def test_both_losses_and_their_gradients_are_those_of_each_document_alone_in_pytorch(tiny_of, family, head):
    pretrained = load(tiny_of(family), dropout=0.0)
    rows = packed_rows(pretrained.tokenizer)
    masker = SpanMasker(pretrained.tokenizer, rate=0.3)
    objective, masked = SpanBert(pretrained.model, pretrained.tokenizer, masker=masker), masker(rows, DRAW.seed)
    loss, ours = gradients(objective, objective.batch(rows, DRAW))

    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny_of(family))
    own = {n: torch.tensor(np.array(a), requires_grad=True) for n, a in tree_flatten(objective.extras.parameters())}
    inside, outside = [], []
    for row, span in spans_of(rows.documents):
        states = model.base_model(torch.tensor(masked.ids[row, span])[None].long())[0][0]
        for run in runs(masked.targets[row, span]):
            for place, token in enumerate(run):
                right = torch.tensor(rows.ids[row, span][token]).long()
                inside.append(functional.cross_entropy(getattr(model, head)(states[token]), right))
                x = torch.cat([states[run[0] - 1], states[run[-1] + 1], own["places.weight"][place]])
                for i in range(2):
                    x = functional.gelu(functional.linear(x, own[f"dense.{i}.weight"], own[f"dense.{i}.bias"]))
                    x = functional.layer_norm(x, x.shape, own[f"norms.{i}.weight"], own[f"norms.{i}.bias"], 1e-12)
                outside.append(functional.cross_entropy(model.get_output_embeddings()(x), right))
    expected = torch.stack(inside).mean() + torch.stack(outside).mean()
    expected.backward()
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    assert_same_gradients(ours, family, MASKED_LM, model, "encoder.")
    for name, array in own.items():
        np.testing.assert_allclose(ours[f"extras.{name}"], array.grad, atol=1e-4, rtol=1e-3, err_msg=name)


def test_the_boundary_loss_has_no_gradient_inside_a_span_and_nothing_else_is_computed(tiny_bert):
    pretrained = load(tiny_bert)
    rows, masker = packed_rows(pretrained.tokenizer), SpanMasker(pretrained.tokenizer)
    objective, targets = SpanBert(pretrained.model, pretrained.tokenizer, masker=masker), masker(rows, 3).targets
    inputs, slots, spans = objective.batch(rows, DRAW).arrays

    def boundary_loss(states):
        return objective.token_loss(pretrained.model, objective.extras(states, spans), slots, training=True).loss

    moved = np.array(mx.grad(boundary_loss)(pretrained.model(inputs))).any(axis=1)
    beside = (np.roll(targets, 1) | np.roll(targets, -1)) & ~targets
    index = np.array(inputs.selection.index)
    assert index[moved].tolist() == np.flatnonzero(beside).tolist()
    assert np.unique(index).tolist() == np.flatnonzero(beside | targets).tolist()


def test_a_span_is_skipped_at_the_edge_of_its_document_and_after_fifteen_tokens(tiny_bert):
    pretrained = load(tiny_bert)
    rows = packed_rows(pretrained.tokenizer)
    rows.documents[:] = [[0] * 10 + [1] * 30 + [2] * 8, [-1] * 48, [0] * 48]
    targets = np.zeros((3, 48), bool)
    # Across two documents, a long one, a short one, and both ends of a row.
    targets[0, 8:12] = targets[0, 15:35] = targets[0, 42:44] = targets[2, :2] = targets[2, -1] = True
    objective = SpanBert(pretrained.model, pretrained.tokenizer, masker=lambda rows, *_: Masked(rows.ids, targets))
    batch = objective.batch(rows, DRAW)
    inputs, _, spans = batch.arrays
    counted, index = np.array(spans.weights) > 0, np.array(inputs.selection.index)
    assert batch.counts == {"mlm": 29, "boundary": 17}
    found = [index[np.array(column)[counted]].tolist() for column in (spans.own, spans.before, spans.after)]
    assert found == [[*range(15, 30), 42, 43], [14] * 15 + [41] * 2, [35] * 15 + [44] * 2]
