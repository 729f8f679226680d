"""The encoders against transformers."""

import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from mlx.utils import tree_flatten

from mlx_mlm.models.inputs import Inputs
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import load
from tests.support.tiny import make_tiny

SIZES = [[61, 9, 30], [5], [100]]  # of the documents in each row of 100
VARIANTS = [
    ("bert", {"tie_word_embeddings": False, "hidden_act": "silu"}),
    ("albert", {"tie_word_embeddings": False, "num_hidden_groups": 1, "embedding_size": 32}),
    ("electra", {"tie_word_embeddings": False, "embedding_size": 32}),
    ("roberta", {"tie_word_embeddings": False}),
    ("distilbert", {"sinusoidal_pos_embds": True, "activation": "gelu"}),
    ("modernbert", {"tie_word_embeddings": False, "decoder_bias": False, "local_attention": 5, "num_hidden_layers": 1}),
    (
        "modernbert",
        dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
        | {"hidden_activation": "silu", "classifier_activation": "relu", "global_attn_every_n_layers": 3},
    ),
]


def packed(pretrained):
    ordinary = [i for i in range(pretrained.tokenizer.size) if i not in pretrained.tokenizer.special_ids]
    documents = np.full((len(SIZES), 100), -1)
    for row, sizes in zip(documents, SIZES, strict=True):
        row[: sum(sizes)] = np.repeat(np.arange(len(sizes)), sizes)
    ids = np.random.default_rng(0).choice(ordinary, documents.shape)
    return np.where(documents < 0, pretrained.tokenizer.pad_id, ids), documents


def check_logits(folder):
    pretrained, reference = load(folder), transformers.AutoModelForMaskedLM.from_pretrained(folder)
    ids, documents = packed(pretrained)
    alone = [row[numbers == n] for row, numbers in zip(ids, documents, strict=True) for n in range(numbers.max() + 1)]
    with torch.no_grad():
        expected = np.concatenate([reference(torch.tensor(document)[None]).logits[0] for document in alone])
    real = documents.reshape(-1) >= 0
    np.testing.assert_allclose(np.array(pretrained.model.logits(Inputs.of(ids, documents)))[real], expected, atol=1e-4)
    chosen = (np.arange(ids.size) % 7 == 3) & real
    at_targets = pretrained.model.logits(Inputs.of(ids, documents, chosen.reshape(ids.shape)))
    np.testing.assert_allclose(at_targets, expected[chosen[real]], atol=1e-4)


def test_packed_and_padded_documents_score_as_they_do_alone_in_transformers(tiny, path):
    check_logits(tiny)


@pytest.mark.parametrize(("family", "options"), VARIANTS)
def test_every_option_of_a_config_is_followed(family, options, path, tmp_path):
    check_logits(make_tiny(family, tmp_path, **options))


def test_a_document_of_the_greatest_length_matches(tiny):
    pretrained = load(tiny)
    ids = np.resize(packed(pretrained)[0][2], (1, pretrained.config.max_length))
    expected = transformers.AutoModelForMaskedLM.from_pretrained(tiny)(torch.tensor(ids)).logits[0].detach()
    np.testing.assert_allclose(pretrained.model.logits(Inputs.of(ids)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("family", "rate"),
    [
        *[("bert", rate) for rate in ("hidden_dropout_prob", "attention_probs_dropout_prob")],
        *[(family, "hidden_dropout_prob") for family in ("albert", "nomic_bert", "gte")],
        *[("distilbert", rate) for rate in ("dropout", "attention_dropout")],
        *[("modernbert", rate) for rate in ("embedding_dropout", "attention_dropout", "mlp_dropout")],
    ],
)
def test_dropout_disturbs_the_logits_as_much_as_in_transformers(family, rate, tmp_path):
    off = {
        "bert": ["hidden_dropout_prob", "attention_probs_dropout_prob"],
        "distilbert": ["dropout", "attention_dropout"],
    }
    folder = make_tiny(family, tmp_path, **dict.fromkeys(off.get(family, []), 0.0) | {rate: 0.1})
    pretrained, reference = load(folder), transformers.AutoModelForMaskedLM.from_pretrained(folder)
    ids = np.repeat(packed(pretrained)[0][2:, :12], 600, axis=0)
    inputs = Inputs.of(ids)._replace(noise=mx.arange(ids.size, dtype=mx.uint32))
    torch.manual_seed(0)
    with torch.no_grad():
        expected = reference.train()(torch.tensor(ids)).logits.var(dim=0).mean().item()
    ours = np.array(pretrained.model.logits(inputs)).reshape(*ids.shape, -1)
    assert ours.var(axis=0).mean() == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
def test_a_new_model_is_drawn_as_transformers_draws_it(family, tmp_path):
    folder = make_tiny(
        family, tmp_path, hidden_size=128, intermediate_size=128, initializer_range=0.05, tie_word_embeddings=False
    )
    pretrained = load(folder)
    model = type(pretrained.model)(pretrained.config)
    model.initialize(3)
    torch.manual_seed(0)
    reference = transformers.AutoModelForMaskedLM.from_config(
        transformers.AutoConfig.from_pretrained(folder)
    ).state_dict()
    for name, value in tree_flatten(model.parameters()):
        ours, theirs = np.array(value), reference[FAMILIES[family].hf_name(name)].numpy()
        if ours.ndim == 1:
            np.testing.assert_array_equal(ours, theirs, name)
            continue
        assert ours.std() == pytest.approx(theirs.std(), rel=5 / ours.size**0.5), name
        np.testing.assert_array_equal(ours.any(axis=1), theirs.any(axis=1), name)  # padding's row is zero
        if family == "modernbert":
            assert np.abs(ours).max() == pytest.approx(np.abs(theirs).max(), rel=0.01), name
