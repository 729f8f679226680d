import numpy as np
import peft
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.models.inputs import Inputs
from tests.support.checkpoints import IDS, copy, edit_json, our_logits, their_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice about tied embeddings
TEXT = "the cat is happily eating pizza"


def trained(model, folder, **settings):
    """Save an adapter whose every trainable weight has moved."""
    torch.manual_seed(0)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6, **settings})).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted.requires_grad_(False)


def masked_lm(folder):
    return transformers.AutoModelForMaskedLM.from_pretrained(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "fan_in_fan_out": True, "layers_to_transform": [1]},
        {"rank_pattern": {"value": 2}, "alpha_pattern": {r"^bert.encoder.layer.0.*query": 20, "query": 1}},
        {"target_modules": ["word_embeddings", "position_embeddings", "dense"], "bias": "all"},
        {"target_modules": ["word_embeddings", "query"], "ensure_weight_tying": True},
        {"target_modules": ["decoder"], "bias": "lora_only"},
        {"modules_to_save": ["cls", "output.LayerNorm"]},
        {"modules_to_save": ["word_embeddings"]},
        {"modules_to_save": ["word_embeddings"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_an_adapter_alone_gives_pefts_logits_and_converts_to_a_plain_model(settings, tiny_bert, tmp_path):
    expected = trained(masked_lm(tiny_bert), tmp_path / "adapter", **settings)(torch.tensor(IDS)).logits
    np.testing.assert_allclose(our_logits(mlx_mlm.load(tmp_path / "adapter")), expected, atol=2e-4)
    merged = mlx_mlm.convert(tmp_path / "adapter", tmp_path / "merged", to="hf")
    assert not (merged / "adapter_config.json").exists()
    np.testing.assert_allclose(their_logits(merged), expected, atol=2e-4)


def test_an_adapter_beside_full_weights_is_put_on_those_weights(bert, tiny_bert):
    expected = trained(masked_lm(tiny_bert), bert)(torch.tensor(IDS)).logits
    edit_json(bert / "adapter_config.json", base_model_name_or_path="./nowhere")
    np.testing.assert_allclose(masked_lm(bert)(torch.tensor(IDS)).logits.detach(), expected, atol=1e-5)
    np.testing.assert_allclose(our_logits(mlx_mlm.load(bert)), expected, atol=2e-4)
    with pytest.raises(MlxMlmError, match="adapter"):  # It would be applied a second time.
        mlx_mlm.convert(bert, bert, to="hf", overwrite=True)


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert"])
def test_a_classifiers_adapter_predicts_as_peft_does(family, tiny_of, tmp_path):
    base = copy(tiny_of(family), tmp_path / "base")
    if family == "bert":  # Its classifier reads the base's pooler.
        transformers.AutoModelForPreTraining.from_pretrained(base).save_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)
    adapted = trained(model, tmp_path / "adapter", task_type="SEQ_CLS", target_modules="all-linear")
    ids = transformers.AutoTokenizer.from_pretrained(base)(TEXT, return_tensors="pt").input_ids
    expected = adapted(ids).logits.softmax(-1)[0]
    (found,) = mlx_mlm.load(tmp_path / "adapter").predict([TEXT], top_k=3)
    assert found.scores == pytest.approx({f"LABEL_{n}": float(expected[n]) for n in range(3)}, abs=1e-4)
    assert mlx_mlm.task_of(str(tmp_path / "adapter")) == "classify"


def test_an_encoders_adapter_with_new_tokens_and_pickled_weights(bert, tmp_path):
    transformers.AutoModel.from_pretrained(bert).save_pretrained(bert)
    model, tokenizer = transformers.AutoModel.from_pretrained(bert), transformers.AutoTokenizer.from_pretrained(bert)
    tokenizer.add_tokens(["zzyzx"])
    model.resize_token_embeddings(len(tokenizer))
    adapted = trained(model, tmp_path / "unused", task_type="FEATURE_EXTRACTION", target_modules=["dense"])
    adapted.save_pretrained(tmp_path / "adapter", safe_serialization=False)
    tokenizer.save_pretrained(tmp_path / "adapter")
    ids = tokenizer("the zzyzx is", return_tensors="pt").input_ids
    expected = adapted(ids)
    ours = mlx_mlm.load(tmp_path / "adapter").model(Inputs.of(ids.numpy()))
    np.testing.assert_allclose(ours, expected.last_hidden_state[0], atol=2e-4)
    merged = transformers.AutoModel.from_pretrained(mlx_mlm.convert(tmp_path / "adapter", tmp_path / "hf", to="hf"))
    np.testing.assert_allclose(merged(ids).pooler_output.detach(), expected.pooler_output, atol=2e-4)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices"),
        ({"a_future_setting": 1}, "a_future_setting"),
        ({"r": 8}, "rank 8"),
        ({"alpha_pattern": {"(.*)*x": 1}}, "alpha_pattern"),
        ({"base_model_name_or_path": "./moved"}, "base_model_name_or_path"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused_by_name(keys, named, tiny_bert, tmp_path):
    trained(masked_lm(tiny_bert), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **keys)
    with pytest.raises(MlxMlmError, match=named):
        mlx_mlm.load(tmp_path)


def test_a_classifier_whose_pooler_was_never_saved_is_refused(tiny_bert, tmp_path):
    trained(transformers.AutoModelForSequenceClassification.from_pretrained(tiny_bert), tmp_path, task_type="SEQ_CLS")
    with pytest.raises(MlxMlmError, match=r"lacks 'bert\.pooler.*modules_to_save"):
        mlx_mlm.predict(TEXT, model=tmp_path)
