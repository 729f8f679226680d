"""What is peculiar to the published checkpoints of these two families."""

import logging

import numpy as np
import pytest
import torch
import transformers

from mlx_mlm import MlxMlmError, convert, fill_mask, train
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.loading import load
from tests.support.checkpoints import copy, read_tensors
from tests.support.gradients import assert_same_logits_and_gradients

ALBERT = "albert/albert-base-v2"


@pytest.mark.hub
def test_the_published_albert_matches_transformers_with_its_trained_bias_and_survives_a_round_trip(tmp_path, caplog):
    pretrained, stored = load(ALBERT), read_tensors(find_model(ALBERT))
    trained = stored["predictions.bias"]
    assert trained.any() and not stored["predictions.decoder.bias"].any()
    assert "Using predictions.bias" in caplog.text

    texts = ["The capital of France is [MASK] .", "He poured milk into his [MASK] ."]
    ids = np.array([pretrained.tokenizer.backend.encode(text).ids for text in texts])
    reference = transformers.AutoModelForMaskedLM.from_pretrained(ALBERT)
    reference.predictions.decoder.bias.data = trained.clone()  # transformers 5 would apply the zeros.
    assert_same_logits_and_gradients(pretrained, reference, ids, tolerance=1e-3)

    back = convert(convert(ALBERT, tmp_path / "mlx"), tmp_path / "hf", to="hf")
    written = read_tensors(back)
    assert all(torch.equal(tensor, stored[name]) for name, tensor in written.items())
    with torch.no_grad():
        again = transformers.AutoModelForMaskedLM.from_pretrained(back)(torch.tensor(ids)).logits
        assert torch.allclose(again, reference(torch.tensor(ids)).logits, atol=1e-4)


def test_a_discriminator_cannot_fill_masks_until_training_gives_it_a_head(tiny_of, corpus, tmp_path, caplog):
    folder = copy(tiny_of("electra"), tmp_path / "discriminator")
    transformers.ElectraForPreTraining.from_pretrained(folder).save_pretrained(folder)
    with pytest.raises(MlxMlmError, match="no masked-LM head"):
        fill_mask("The [MASK] sat.", model=folder)
    with caplog.at_level(logging.WARNING):
        output = train(model=folder, data=corpus, output=tmp_path / "run", steps=1, max_seq_length=32).output
    assert "starts a new one" in caplog.text
    _, report = transformers.AutoModelForMaskedLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values())
    assert fill_mask("The [MASK] sat.", model=output)[0].masks[0]
