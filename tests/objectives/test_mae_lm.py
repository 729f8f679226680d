import dataclasses

import numpy as np
import pytest
import torch
import transformers

from mlx_mlm import load
from mlx_mlm.data.masking.masker import Masked
from mlx_mlm.data.masking.strategies import TokenMasker
from mlx_mlm.objectives.base import Draw
from mlx_mlm.tasks.mae_lm import Decoder, MaeLM
from tests.objectives.packed import DRAW, packed_rows, spans_of


def objective_of(folder, masker=None, rate=0.3):
    pretrained = load(folder, dropout=0.0)
    model, tokenizer = pretrained.model, pretrained.tokenizer
    decoder = Decoder(model, model.pop("head"), layers=2, length=128, seed=1)
    masker = masker or TokenMasker(tokenizer, rate=rate, mask_share=1, random_share=0)
    return MaeLM(model, tokenizer, decoder, masker=masker)


def logits(objective, rows):
    inputs, full, _ = objective.batch(rows, DRAW).arrays
    features = objective.extras.restored(objective.encoder(inputs), full)
    matrix, bias = objective.extras.vocabulary()
    return np.array(features @ matrix.T + bias)


@pytest.mark.parametrize("family", ["bert", "roberta", "albert", "modernbert", "deberta-v2"])
def test_the_states_are_those_of_a_whole_pass_with_the_deleted_tokens_hidden(tiny_of, family, path):
    objective = objective_of(tiny_of(family))
    rows = packed_rows(objective.tokenizer)
    left = ~objective.mask(rows, DRAW).targets
    reference, expected = transformers.AutoModelForMaskedLM.from_pretrained(tiny_of(family)).base_model, []
    for row, span in spans_of(rows.documents):
        ids, seen = (torch.tensor(array[row, span])[None].long() for array in (rows.ids, left))
        expected.append(reference(ids, attention_mask=seen)[0][0, left[row, span]].detach())
    inputs, full, _ = objective.batch(rows, DRAW).arrays
    states = np.array(objective.encoder(inputs))[np.array(full.ids)[(left & (rows.documents >= 0)).ravel()]]
    np.testing.assert_allclose(states, np.concatenate(expected), atol=1e-4)


def test_changing_a_deleted_token_changes_no_logit_and_another_only_its_documents(tiny_modernbert):
    rows = packed_rows(load(tiny_modernbert).tokenizer)
    deleted = (np.arange(48) % 4 == 2) & (rows.documents >= 0)
    objective = objective_of(tiny_modernbert, lambda rows, *_: Masked(rows.ids, deleted))
    before = logits(objective, rows)[: deleted.sum()]
    other = dataclasses.replace(rows, ids=np.where(deleted, 77, rows.ids))
    np.testing.assert_array_equal(logits(objective, other)[: len(before)], before)
    rows.ids[0, 1] = 77
    changed = (logits(objective, rows)[: len(before)] != before).any(axis=1)
    assert changed.tolist() == ((rows.documents == 0) & (np.arange(3) == 0)[:, None])[deleted].tolist()


@pytest.mark.parametrize(("rate", "usual"), [(0.15, 112), (0.4, 84)])
def test_the_encoder_reads_shorter_rows_of_few_lengths_and_never_a_mask(tiny_bert, rate, usual):
    objective = objective_of(tiny_bert, rate=rate)
    rows = packed_rows(objective.tokenizer, 128)
    batches = [objective.batch(rows, Draw(seed, DRAW.epochs)) for seed in range(20)]
    lengths = {batch.arrays[0].layout.length for batch in batches}
    assert min(lengths) == usual and max(lengths) < 128 and len(lengths) <= 2
    assert not any(objective.tokenizer.mask_id in batch.arrays[0].ids.tolist() for batch in batches)
    encoder, decoder = objective.passes(batches[0].arrays)
    assert encoder.tokens < decoder.tokens == 3 * 128 and not encoder.predicted
    assert decoder.predicted >= batches[0].counts["mlm"]
