"""DeBERTa's options and heads against transformers. The tests of every family cover v3's masked LM."""

import logging

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from mlx_mlm import MlxMlmError, convert, fill_mask
from mlx_mlm.models.deberta import distance_rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.pretrained.config_files import read_config
from mlx_mlm.pretrained.families.base import ENCODER, SEQUENCE, TOKEN
from mlx_mlm.pretrained.loading import load, load_for
from mlx_mlm.pretrained.saving import save
from mlx_mlm.tasks.scratch import preset_config
from tests.support.checkpoints import IDS, copy, edit_json, our_logits, read_tensors, their_logits, write_tensors
from tests.support.gradients import assert_same_logits_and_gradients
from tests.support.tiny import make_tiny

FAMILY = "deberta-v2"
V2 = {"conv_kernel_size": 3, "conv_act": "gelu", "attention_head_size": 8}
VARIANTS = {
    "v2": V2,
    "own projections": {"share_att_key": False, "position_buckets": -1, "max_relative_positions": 9}
    | {"position_biased_input": True, "type_vocab_size": 2, "embedding_size": 24, "norm_rel_ebd": "none"},
    "keys alone": {"pos_att_type": ["c2p"], "share_att_key": False, "tie_word_embeddings": False},
    "queries alone": {"pos_att_type": ["p2c"], "conv_kernel_size": 5, "num_hidden_layers": 1},
    "absolute": {"relative_attention": False, "position_biased_input": True, "norm_rel_ebd": "none"},
}


@pytest.fixture
def deberta(tiny_of, tmp_path):
    return copy(tiny_of(FAMILY), tmp_path / "deberta")


@pytest.mark.parametrize("name", VARIANTS)
def test_every_option_gives_the_logits_and_gradients_of_transformers(name, path, tmp_path):
    folder = make_tiny(FAMILY, tmp_path / "source", **VARIANTS[name])
    pretrained = load(folder)
    pretrained.model.checkpointing = name in ("v2", "keys alone")
    assert_same_logits_and_gradients(pretrained, transformers.AutoModelForMaskedLM.from_pretrained(folder), IDS)
    save(pretrained, tmp_path / "saved")
    np.testing.assert_array_equal(their_logits(tmp_path / "saved"), their_logits(folder))


def test_buckets_end_where_they_do_in_transformers_at_the_published_size():
    config = preset_config("base", FAMILY, 512)
    expected = make_log_bucket_position(torch.arange(600, -601, -1), 256, 512).long() + 256
    np.testing.assert_array_equal(distance_rows(config, 600), expected.clamp(0, 511))


def test_tokens_with_gaps_between_them_act_as_if_the_others_were_hidden(path, tmp_path):
    folder = make_tiny(FAMILY, tmp_path, **V2 | {"conv_kernel_size": 5, "position_biased_input": True})
    kept = np.random.default_rng(0).random(IDS.shape) < 0.7
    rows, places = np.nonzero(kept)
    inputs = Inputs.of(IDS[kept][None], rows[None])
    ours = load(folder).model(inputs._replace(layout=inputs.layout.with_positions(places[None])))
    theirs = transformers.AutoModel.from_pretrained(folder)(torch.tensor(IDS), torch.tensor(kept).long())
    np.testing.assert_allclose(ours, theirs.last_hidden_state.detach()[kept], atol=1e-4)


@pytest.mark.parametrize(
    ("task", "kind"), [(SEQUENCE, "ForSequenceClassification"), (TOKEN, "ForTokenClassification"), (ENCODER, "")]
)
def test_every_head_is_read_and_written_as_in_transformers(task, kind, deberta, tmp_path):
    auto = getattr(transformers, f"AutoModel{kind}")
    torch.manual_seed(0)
    theirs = auto.from_pretrained(deberta, num_labels=3, initializer_range=0.3).requires_grad_(False)
    theirs.save_pretrained(deberta)
    pretrained = load_for(deberta, None)
    states = pretrained.model(Inputs.of(IDS))
    ours = states if task == ENCODER else pretrained.model.classifier(states[:: 40 if task == SEQUENCE else 1])
    expected = theirs(torch.tensor(IDS))[0]
    assert pretrained.task == task
    np.testing.assert_allclose(ours.reshape(expected.shape), expected, atol=1e-4)
    back = convert(convert(deberta, tmp_path / "mlx"), tmp_path / "hf", to="hf")
    assert torch.equal(auto.from_pretrained(back)(torch.tensor(IDS))[0], expected)


def test_the_newer_layout_of_the_head_is_read_and_saved_in_the_older(tmp_path):
    folder = make_tiny(FAMILY, tmp_path / "source", legacy=False)
    assert "lm_predictions.lm_head.bias" in read_tensors(folder)
    pretrained = load(folder)
    np.testing.assert_allclose(our_logits(pretrained), their_logits(folder), atol=1e-4)
    save(pretrained, tmp_path / "saved")
    np.testing.assert_allclose(their_logits(tmp_path / "saved"), their_logits(folder), atol=1e-5)


@pytest.mark.parametrize("keys", [{}, {"legacy": False}])
def test_a_checkpoint_laid_out_as_microsofts_has_no_head_to_fill_masks_with(keys, tmp_path, caplog):
    folder = make_tiny(FAMILY, tmp_path, legacy=False)
    expected = load(folder).model(Inputs.of(IDS))
    extra = [f"mask_predictions.{part}.weight" for part in ("dense", "LayerNorm", "classifier")]
    extra += [f"deberta.embeddings.{name}" for name in ("position_embeddings.weight", "word_embeddings._weight")]
    write_tensors(folder, read_tensors(folder) | dict.fromkeys(extra, torch.ones(4)))
    edit_json(folder / "config.json", drop=["legacy", "architectures"], **keys)
    with pytest.raises(MlxMlmError, match="no masked-LM head"):
        fill_mask("The [MASK] sat.", model=folder)
    with caplog.at_level(logging.WARNING):
        pretrained = load(folder, training=True)
    assert "starts a new one" in caplog.text
    assert mx.array_equal(pretrained.model(Inputs.of(IDS)), expected)


def test_a_quantised_model_computes_what_its_dequantised_copy_does(tmp_path):
    small = convert(make_tiny(FAMILY, tmp_path / "source", **V2), tmp_path / "small", quantize=4)
    assert load(small).model.layers[0].key.bits == 4
    expected = their_logits(convert(small, tmp_path / "back", to="hf"))
    np.testing.assert_allclose(our_logits(load(small)), expected, atol=1e-3)


@pytest.mark.parametrize(
    "keys",
    [
        {"pos_att_type": "c2p|p2p"},
        {"pos_att_type": 3},
        {"norm_rel_ebd": "batch_norm"},
        {"conv_groups": 2, "conv_kernel_size": 3},
        {"conv_kernel_size": 4},
        {"conv_act": "mish"},
        {"attention_head_size": 16},
        {"pooler_hidden_size": 16},
        {"position_buckets": 200},
        {"position_buckets": "many"},
        {"legacy": "no"},
    ],
)
def test_what_is_not_supported_is_refused_by_name(keys, deberta):
    edit_json(deberta / "config.json", **keys)
    with pytest.raises(MlxMlmError, match=f"{next(iter(keys))} is"):
        read_config(deberta / "config.json")
