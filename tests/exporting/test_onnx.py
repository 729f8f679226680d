"""ONNX exports in ONNX Runtime, against transformers and sentence-transformers."""

import shutil

import numpy as np
import onnx
import pytest
import torch
import transformers

import mlx_mlm
from mlx_mlm.data.general import SAMPLE
from mlx_mlm.pretrained.settings import POOLINGS
from tests.support.checkpoints import read_json
from tests.support.exports import HEADS, TEXTS, run_onnx, with_head
from tests.support.sentences import make_embedder, their_vectors
from tests.support.tiny import make_tiny


def assert_as_transformers(model, folder, *, pairs=False):
    """At three batch sizes and lengths, with the exported tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for texts in (TEXTS, TEXTS[:2], TEXTS[1:2]):
        inputs = tokenizer(texts, texts[::-1] if pairs else None, padding=True, truncation=True, return_tensors="pt")
        with torch.no_grad():
            expected = model(**inputs)
        found, real = run_onnx(folder, inputs), inputs["attention_mask"].numpy() == 1
        assert found.keys() == expected.keys()
        for name, values in found.items():
            kept = real if values.shape[:2] == real.shape and (values.ndim == 3 or name != "logits") else slice(None)
            assert np.isfinite(values).all()
            np.testing.assert_allclose(values[kept], expected[name].numpy()[kept], atol=1e-4, rtol=0)


def test_a_masked_lm_of_every_family_gives_the_logits_of_transformers(tiny, tmp_path):
    plain, quantized = mlx_mlm.export(tiny, tmp_path, to="onnx", quantize=8).files
    for file in (plain, quantized):
        onnx.checker.check_model(file.path, full_check=True)
    assert_as_transformers(transformers.AutoModelForMaskedLM.from_pretrained(tiny).eval(), tmp_path, pairs=True)

    # In 8 bits the logits are close, and a text's do not depend on the rest of its batch.
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    (expected,), (alone,) = (
        run_onnx(tmp_path, tokenizer(TEXTS[:1]), f.path.name)["logits"] for f in (plain, quantized)
    )
    in_batch = run_onnx(tmp_path, tokenizer(TEXTS, padding=True, truncation=True), quantized.path.name)["logits"]
    assert 1e-3 < np.linalg.norm(alone - expected) / np.linalg.norm(expected) < 0.04
    assert np.linalg.norm(alone - in_batch[0, : len(alone)]) < np.linalg.norm(alone - expected) / 2
    assert quantized.bytes < 0.8 * plain.bytes


@pytest.mark.hub
def test_modernbert_base_keeps_its_top_fills_in_eight_bits(tmp_path):
    """Its large activations make it the hard case: one scale for all of a layer's inputs keeps about 81%."""
    name, texts = "answerdotai/ModernBERT-base", SAMPLE.read_text("utf-8").splitlines()
    (tmp_path / "text.txt").write_text(texts[0], encoding="utf-8")
    mlx_mlm.export(name, tmp_path / "out", quantize=8, data=tmp_path / "text.txt")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    length = 160  # past the window of 128
    ids = tokenizer(" ".join(texts), add_special_tokens=False, verbose=False).input_ids[: 10 * length]
    ids = np.pad(np.reshape(ids, (-1, length)), [(0, 0), (1, 1)])
    ids[:, 0], ids[:, -1], ids[:, 1:-1:5] = tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id
    masked = ids == tokenizer.mask_token_id
    found = run_onnx(tmp_path / "out", {"input_ids": ids, "attention_mask": np.ones_like(ids)}, "model_quantized.onnx")
    model = transformers.AutoModelForMaskedLM.from_pretrained(name).eval()
    with torch.no_grad():
        expected = model.decoder(model.head(model.model(torch.tensor(ids)).last_hidden_state[masked])).numpy()
    same = found["logits"][masked].argmax(1) == expected.argmax(1)
    assert len(same) == 320 and same.mean() >= 0.97
    shutil.rmtree(tmp_path / "out")  # 730 MB


@pytest.mark.parametrize(
    ("family", "head"),
    [
        *((family, head) for family in ("bert", "modernbert") for head in HEADS),
        *((family, "classifier") for family in ("distilbert", "roberta", "electra", "deberta-v2")),
    ],
)
def test_every_head_gives_the_logits_of_transformers(tiny_of, family, head, tmp_path):
    pooling = {"classifier_pooling": "mean"} if (family, head) == ("modernbert", "classifier") else {}
    model = with_head(tiny_of(family), head, tmp_path / "model", **pooling)
    assert mlx_mlm.export(tmp_path / "model", tmp_path / "out").checked
    assert_as_transformers(model, tmp_path / "out", pairs=True)


@pytest.mark.parametrize(
    "options",
    [
        {"conv_kernel_size": 3, "conv_act": "gelu", "share_att_key": False, "type_vocab_size": 2},
        {"pos_att_type": "p2c", "position_buckets": -1, "position_biased_input": True, "embedding_size": 16},
    ],
)
def test_debertas_other_options(options, tmp_path):
    folder = make_tiny("deberta-v2", tmp_path / "model", **options)
    mlx_mlm.export(folder, tmp_path / "out")
    assert_as_transformers(transformers.AutoModelForMaskedLM.from_pretrained(folder).eval(), tmp_path / "out")


def test_an_embedder_pools_in_the_graph_as_sentence_transformers_does(tiny_bert, tmp_path):
    model = make_embedder(tiny_bert, tmp_path / "model", list(POOLINGS), "Normalize", truncate_dim=190)
    assert mlx_mlm.export(model, tmp_path / "out").agreement > 0.99999
    tokenizer, expected = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), their_vectors(model, TEXTS)
    for side in ("right", "left"):
        outputs = run_onnx(tmp_path / "out", tokenizer(TEXTS, padding=True, padding_side=side, truncation=True))
        np.testing.assert_allclose(outputs["sentence_embedding"], expected, atol=1e-5)
        assert outputs["last_hidden_state"].shape == (len(TEXTS), 24, 32)
    for name in ("modules.json", "1_Pooling/config.json"):
        assert read_json(tmp_path / "out" / name) == read_json(model / name)


def test_an_embedder_that_skips_its_prompt_gives_only_states(tiny_bert, tmp_path):
    model = make_embedder(tiny_bert, tmp_path / "model", include_prompt=False, length=100, prompts={"query": "Is it: "})
    assert "outputs.last_hidden_state" in mlx_mlm.export(model, tmp_path / "out").usage
    outputs = run_onnx(tmp_path / "out", transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(TEXTS[:1]))
    assert outputs.keys() == {"last_hidden_state"}
    expected = their_vectors(model, TEXTS[0], output_value="token_embeddings")
    np.testing.assert_allclose(outputs["last_hidden_state"][0], expected, atol=1e-4)


def test_weights_beyond_the_limit_of_protobuf_go_in_a_second_file(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.setattr("mlx_mlm.exporting.to_onnx.MAX_BYTES", 1000)
    (file,) = mlx_mlm.export(tiny_bert, tmp_path / "out").files
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    graph, weights = ((moved / "onnx" / name).stat().st_size for name in ("model.onnx", "model.onnx_data"))
    assert graph < weights and file.bytes == graph + weights
    options = read_json(moved / "config.json")["transformers.js_config"]
    assert options["use_external_data_format"] == {"model.onnx": True}
    assert_as_transformers(transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert).eval(), moved)
