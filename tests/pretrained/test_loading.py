import logging

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm import MlxMlmError, convert
from mlx_mlm.pretrained.loading import as_masked_lm, load, named_parameters
from mlx_mlm.pretrained.saving import save
from tests.support.checkpoints import (
    assert_same_parameters,
    copy,
    edit_json,
    our_logits,
    read_json,
    read_tensors,
    their_logits,
    write_tensors,
)
from tests.support.tiny import make_tiny

EMBEDDING, DECODER = "bert.embeddings.word_embeddings.weight", "cls.predictions.decoder.weight"
BIAS, ALIAS = "cls.predictions.bias", "cls.predictions.decoder.bias"
QUERY = "bert.encoder.layer.1.attention.self.query.weight"


def test_every_family_loads_to_the_logits_of_transformers(tiny):
    np.testing.assert_allclose(our_logits(load(tiny)), their_logits(tiny), atol=1e-4)


@pytest.mark.parametrize("keep_first", [True, False], ids=["both names", "the decoder's names"])
def test_a_tied_pair_loads_under_either_name(keep_first, bert, tiny_bert):
    tensors = read_tensors(bert)
    take = tensors.get if keep_first else tensors.pop
    tensors.update({DECODER: take(EMBEDDING), ALIAS: take(BIAS)})
    write_tensors(bert, tensors)
    assert_same_parameters(load(bert), load(tiny_bert))


def test_a_tied_pair_that_differs_is_untied_as_transformers_does(bert, tmp_path, caplog):
    tensors = read_tensors(bert)
    write_tensors(bert, tensors | {DECODER: tensors[EMBEDDING].flip(0), ALIAS: tensors[BIAS].flip(0)})
    pretrained, expected = load(bert), their_logits(bert)
    assert "untied" in caplog.text
    np.testing.assert_allclose(our_logits(pretrained), expected, atol=1e-4)
    save(pretrained, tmp_path / "out")
    np.testing.assert_array_equal(their_logits(tmp_path / "out"), expected)


def test_a_second_bias_of_zeros_does_not_replace_the_trained_one(bert, tiny_bert):
    tensors = read_tensors(bert)
    write_tensors(bert, tensors | {ALIAS: tensors[BIAS] * 0})
    assert_same_parameters(load(bert), load(tiny_bert))


def test_an_untied_model_with_one_bias_uses_it(tmp_path):
    folder = make_tiny("bert", tmp_path, tie_word_embeddings=False)
    expected = their_logits(folder)
    write_tensors(folder, {name: tensor for name, tensor in read_tensors(folder).items() if name != ALIAS})
    np.testing.assert_allclose(our_logits(load(folder)), expected, atol=1e-4)


def test_old_norm_names_and_pretraining_leftovers_load(bert, tiny_bert):
    import torch

    tensors = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in read_tensors(bert).items()
    }
    tensors |= {"bert.embeddings.position_ids": torch.arange(160), "bert.pooler.dense.bias": torch.ones(32)}
    write_tensors(bert, tensors | {"cls.seq_relationship.bias": torch.ones(2)})
    assert_same_parameters(load(bert), load(tiny_bert))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(QUERY), f"lacks '{QUERY}'"),
        (lambda t: t.pop(BIAS), f"lacks '{BIAS}'"),
        (lambda t: t.update({"bert.layer_scale.gamma": t[BIAS]}), "no place for 'bert.layer_scale.gamma'"),
        (lambda t: t.update({QUERY: t[QUERY][:5]}), rf"'{QUERY}' has the shape \(5, 32\), not \(32, 32\)"),
        (lambda t: t.update({QUERY: t[QUERY].char()}), f"'{QUERY}' has the dtype I8"),
        (lambda t: t.update({QUERY.removeprefix("bert."): t[QUERY]}), f"'{QUERY}' twice"),
    ],
)
@pytest.mark.parametrize("training", [False, True])
def test_a_tensor_that_does_not_fit_is_named(change, named, training, bert):
    tensors = read_tensors(bert)
    change(tensors)
    write_tensors(bert, tensors)
    with pytest.raises(MlxMlmError, match=named):
        load(bert, training=training)


@pytest.mark.parametrize(
    ("keys", "named"),
    [
        ({"num_hidden_layers": 1}, "no place for 'bert.encoder.layer.1"),
        ({"vocab_size": 99_000_000}, "has the shape"),
        ({"tie_word_embeddings": False}, f"lacks '{DECODER}'"),
    ],
)
def test_the_config_of_another_model_is_refused(keys, named, bert):
    edit_json(bert / "config.json", **keys)
    with pytest.raises(MlxMlmError, match=named):
        load(bert)


@pytest.mark.parametrize("kind", ["AutoModel", "AutoModelForSequenceClassification"])
def test_without_a_head_inference_refuses_and_training_says_it_starts_one(kind, tiny, tmp_path, caplog):
    import transformers

    folder = copy(tiny, tmp_path / "headless")
    getattr(transformers, kind).from_pretrained(tiny).save_pretrained(folder)
    with pytest.raises(MlxMlmError, match="no masked-LM head"):
        load(folder)
    with caplog.at_level(logging.WARNING):
        first, same, other = (load(folder, training=True, seed=seed) for seed in (1, 1, 2))
    assert "starts a new one" in caplog.text
    assert_same_parameters(first, same)
    assert not mx.array_equal(first.model.head.dense.weight, other.model.head.dense.weight)
    whole = named_parameters(load(tiny).model)
    for name, array in named_parameters(first.model).items():
        assert bool(mx.array_equal(array, whole[name])) != name.startswith("head."), name


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_tensors_say_their_dtype_whatever_the_config_does_and_training_widens_them(dtype, bert):
    import torch

    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in read_tensors(bert).items()}
    write_tensors(bert, tensors)
    assert load(bert).model.head.bias.dtype == getattr(mx, dtype.replace("64", "32"))
    trained = load(bert, training=True).model
    assert {array.dtype for array in named_parameters(trained).values()} == {mx.float32}
    np.testing.assert_array_equal(trained.layers[1].query.weight, tensors[QUERY].float())
    np.testing.assert_allclose(our_logits(load(bert)), their_logits(bert), atol=1e-4)


def test_dropout_is_overridden_for_the_run_but_not_in_what_is_saved(tiny, tmp_path):
    pretrained = load(tiny, training=True, dropout=0.37)
    assert {rate for name, rate in vars(pretrained.model.config).items() if "dropout" in name} == {0.37}
    save(pretrained, tmp_path)
    before, after = (read_json(folder / "config.json") for folder in (tiny, tmp_path))
    assert all(after[key] == before[key] for key in before if "dropout" in key)


def test_loaded_weights_do_not_depend_on_their_file(bert, tiny_bert):
    pretrained = load(bert)
    path = bert / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_same_parameters(pretrained, load(tiny_bert))


def test_the_fingerprint_follows_content_and_not_place(bert, tiny_bert):
    seen = [load(bert).fingerprint]
    assert seen == [load(tiny_bert).fingerprint]
    tensors = read_tensors(bert)
    tensors[QUERY][-1, -1] += 1
    write_tensors(bert, tensors)
    seen.append(load(bert).fingerprint)
    for name, keys in [("config.json", {"layer_norm_eps": 0.1}), ("tokenizer_config.json", {"do_lower_case": False})]:
        edit_json(bert / name, **keys)
        seen.append(load(bert).fingerprint)
    assert len(set(seen)) == 4


def test_a_tokenizer_with_ids_beyond_the_table_is_refused(bert):
    model = read_json(bert / "tokenizer.json")["model"]
    model["vocab"]["cat"] = 5000  # no more tokens than before
    edit_json(bert / "tokenizer.json", model=model)
    with pytest.raises(MlxMlmError, match="ids up to 5000"):
        load(bert)


@pytest.mark.parametrize("form", [{"to": "hf"}, {"dtype": "float16"}, {"dtype": "bfloat16"}, {"quantize": 4}])
def test_mapped_weights_equal_copied_ones(tiny_modernbert, form, tmp_path):
    folder = convert(tiny_modernbert, tmp_path / "model", **form)
    copied, mapped = (named_parameters(as_masked_lm(folder, mapped=mapped).model) for mapped in (False, True))
    assert copied.keys() == mapped.keys() and all(mx.array_equal(copied[name], mapped[name]) for name in copied)
