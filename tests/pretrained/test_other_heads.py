"""Heads and classes that are not ours: they are recognised, carried along, or named."""

import json
import logging

import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm import MlxMlmError
from tests.support.checkpoints import bits, copy, edit_json, read_json, read_tensors, write_tensors

TEXT = "the cat is happily eating pizza"


def saved_as(kind, source, folder, **options):
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(source, initializer_range=0.3, **options)
    model.save_pretrained(copy(source, folder))
    return folder


def add_crf(folder):
    extra = {"crf.transitions": torch.randn(3, 3), "crf.scale": torch.tensor(2.0), "crf.steps": torch.tensor(2**40)}
    write_tensors(folder, read_tensors(folder) | extra | {"crf.allowed": torch.eye(3, dtype=torch.bool)})
    edit_json(folder / "config.json", architectures=["BertCrfForTokenClassification"], crf={"reduction": "sum"})


@pytest.mark.parametrize(
    ("family", "kind", "crf"),
    [
        *((family, "ForMultipleChoice", False) for family in ("bert", "roberta", "modernbert", "deberta-v2")),
        *((family, "ForPreTraining", False) for family in ("bert", "albert")),
        *((family, "", False) for family in ("bert", "roberta", "albert")),
        *(("bert", kind, True) for kind in ("ForTokenClassification", "ForMaskedLM", "")),
    ],
)
def test_every_tensor_and_key_comes_back_from_a_conversion_in_place(family, kind, crf, tiny_of, tmp_path):
    folder = saved_as(kind, tiny_of(family), tmp_path / "model", id2label=dict(enumerate("abc")))
    if crf:
        add_crf(folder)
    tensors, keys = bits(read_tensors(folder)), read_json(folder / "config.json")
    for layout in ("hf", "mlx", "mlx", "hf"):
        mlx_mlm.convert(folder, folder, to=layout, overwrite=True)
    assert bits(read_tensors(folder)) == tensors
    after = read_json(folder / "config.json")
    assert all(after.get(key) == keys.get(key) for key in ("architectures", "id2label", "crf"))


def test_a_classifier_beside_a_masked_lm_head_keeps_both_when_it_is_quantised(tiny_bert, tmp_path):
    folder = saved_as("ForSequenceClassification", tiny_bert, tmp_path / "both")
    write_tensors(folder, read_tensors(tiny_bert) | read_tensors(folder))
    small = mlx_mlm.convert(folder, tmp_path / "small", quantize=8)
    for run in (
        lambda model: mlx_mlm.predict(TEXT, model=model)[0].score,
        lambda model: mlx_mlm.score(TEXT, model=model)[0].score,
    ):
        assert run(small) == pytest.approx(run(folder), rel=0.02)


def test_a_tagger_is_not_run_without_its_crf_and_training_says_that_it_is_left_out(tiny_bert, tmp_path, caplog):
    folder = saved_as("ForTokenClassification", tiny_bert, tmp_path / "crf")
    add_crf(folder)
    with pytest.raises(MlxMlmError, match=r"cannot run: 'crf\.allowed'"):
        mlx_mlm.predict(TEXT, model=folder)
    with caplog.at_level(logging.INFO):
        mlx_mlm.load(folder, training=True)
    assert "'crf.transitions'" in caplog.text and "'classifier.weight'" in caplog.text


@pytest.mark.parametrize("family", ["bert", "roberta", "modernbert"])
@pytest.mark.parametrize(
    ("kind", "labels", "classes"),
    [
        ("ForSequenceClassification", "abc", ["MyForMultiLabelSequenceClassification", "Sentiment", None]),
        ("ForTokenClassification", ["O", "B-X", "I-X"], ["MyForTokenClassification", "Entities", None]),
    ],
)
def test_a_head_is_recognised_whatever_its_class_is_called(family, kind, labels, classes, tiny_of, tmp_path):
    folder = saved_as(kind, tiny_of(family), tmp_path / "model", id2label=dict(enumerate(labels)))
    expected = mlx_mlm.predict(TEXT, model=folder), mlx_mlm.task_of(str(folder))
    of_base = read_json(tiny_of(family) / "config.json")["architectures"][0]
    for name in (of_base, *classes):
        edit_json(folder / "config.json", architectures=name and [name])
        assert (mlx_mlm.predict(TEXT, model=folder), mlx_mlm.task_of(str(folder))) == expected
    assert mlx_mlm.predict(TEXT, model=mlx_mlm.convert(folder, tmp_path / "mlx")) == expected[0]
    assert read_json(tmp_path / "mlx" / "config.json")["architectures"] is None


def test_a_multiple_choice_model_is_not_taken_for_a_reranker(tiny_bert, tmp_path):
    assert mlx_mlm.task_of(str(saved_as("ForMultipleChoice", tiny_bert, tmp_path / "model", num_labels=1))) is None


@pytest.mark.parametrize(("family", "options"), [("bert", {}), ("roberta", {"lora_rank": 2})])
def test_the_pooler_outlives_training_and_fine_tuning_an_embedder(family, options, tiny_of, corpus, tmp_path):
    base = saved_as("", tiny_of(family), tmp_path / "base")
    options = {"steps": 1, "batch_size": 2, "max_seq_length": 16, "valid_fraction": 0, **options}
    mlx_mlm.train(corpus, model=base, output=tmp_path / "trained", **options)
    mlx_mlm.train(output=tmp_path / "trained", resume=True, steps=2)
    mlx_mlm.finetune("embed", corpus, model=tmp_path / "trained", output=tmp_path / "embedder", **options)
    expected = bits(transformers.AutoModel.from_pretrained(base).pooler.state_dict())
    for name in ("trained", "embedder"):
        model, report = transformers.AutoModel.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not report["missing_keys"]
        assert bits(model.pooler.state_dict()) == expected


def test_a_head_is_kept_for_labels_that_differ_in_case_order_or_spacing(tiny_bert, tmp_path):
    labels = ["REPAIR", "Credit Card", "B"]
    base = saved_as("ForSequenceClassification", tiny_bert, tmp_path / "base", id2label=dict(enumerate(labels)))
    texts = {"b": "the cat", "credit_card": "we eat pizza", "repair": "it is ok"}
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for label, text in texts.items()))
    options = {"steps": 1, "learning_rate": 1e-9, "valid_data": data}
    result = mlx_mlm.finetune("classify", data, model=base, output=tmp_path / "out", **options)
    assert list(read_json(result.output / "config.json")["id2label"].values()) == labels
    inputs = transformers.AutoTokenizer.from_pretrained(base)(list(texts.values()), padding=True, return_tensors="pt")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    assert result.after["loss"] == pytest.approx(model(**inputs, labels=torch.tensor([2, 1, 0])).loss.item(), abs=1e-4)


def test_a_taggers_head_is_kept_for_types_that_differ_in_case_or_spacing(tiny_bert, tmp_path):
    labels = ["B-PET_NAME", "I-PET_NAME", "O", "B-FOOD", "I-FOOD"]
    base = saved_as("ForTokenClassification", tiny_bert, tmp_path / "base", id2label=dict(enumerate(labels)))
    data = tmp_path / "tags.jsonl"
    data.write_text(json.dumps({"tokens": ["cat", "eat", "pizza"], "ner_tags": ["B-PetName", "O", "B-food"]}))
    options = {"steps": 1, "learning_rate": 1e-9, "valid_data": data}
    result = mlx_mlm.finetune("ner", data, model=base, output=tmp_path / "out", **options)
    assert list(read_json(result.output / "config.json")["id2label"].values()) == labels
    inputs = transformers.AutoTokenizer.from_pretrained(base)("cat eat pizza", return_tensors="pt")
    model = transformers.AutoModelForTokenClassification.from_pretrained(base)
    expected = model(**inputs, labels=torch.tensor([[-100, 0, 2, 3, -100]])).loss.item()
    assert result.after["loss"] == pytest.approx(expected, abs=1e-4)
