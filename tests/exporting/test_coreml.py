"""Core ML packages against transformers: op by op in imitated float16, and on a Mac in Core ML itself."""

import contextlib
import sys

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from tests.support.checkpoints import read_json
from tests.support.exports import TEXTS, with_head
from tests.support.sentences import make_embedder, their_vectors
from tests.support.tiny import make_tiny

pytest.importorskip("coremltools.libmilstoragepython", reason="coremltools has no wheel for this machine")

from mlx_mlm.exporting import to_coreml
from tests.support.coreml import Package

ON_MAC = sys.platform == "darwin"


def export(model, dest, **options):
    result = mlx_mlm.export(model, dest, to="coreml", **options)
    assert result.checked == ON_MAC
    return Package(result.files[0].path)


def predict(package, tokenizer, *texts):
    ids = tokenizer(*texts, truncation=True)["input_ids"]
    length = min(length for _, length in package.shapes if length >= len(ids))
    return package.predict({"input_ids": np.array([ids + [tokenizer.pad_token_id] * (length - len(ids))], np.int32)})


def assert_as_transformers(model, package, folder, *, pairs=False):
    """A text with much padding, and one that is far longer than the tiny ModernBERT's window."""
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for texts in [(text, TEXTS[0]) if pairs else (text,) for text in TEXTS[1:3]]:
        with torch.no_grad():
            expected = model(**tokenizer(*texts, truncation=True, return_tensors="pt"))
        found = predict(package, tokenizer, *texts)
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            assert found[name].dtype == np.float32
            np.testing.assert_allclose(
                found[name][:, : values.shape[1]], values, atol=0.01 * max(1, values.abs().max())
            )


@pytest.mark.parametrize("family", ["bert", "distilbert", "roberta", "modernbert", "albert", "mpnet", "gte"])
def test_a_masked_lm_gives_the_logits_of_transformers(tiny_of, family, tmp_path):
    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny_of(family)).eval()
    assert_as_transformers(model, export(tiny_of(family), tmp_path), tmp_path, pairs=family != "albert")

    # swift-transformers chooses its algorithm by these names, and stops the app if that is not the file's.
    algorithms = {"BertTokenizer": "WordPiece", "XLMRobertaTokenizer": "Unigram", "PreTrainedTokenizerFast": "BPE"}
    named = read_json(tmp_path / "tokenizer_config.json")["tokenizer_class"]
    assert algorithms[named] == read_json(tmp_path / "tokenizer.json")["model"]["type"]
    exported = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    own = transformers.AutoTokenizer.from_pretrained(tiny_of(family))
    assert exported("It is.", "The Cat.").input_ids == own("It is.", "The Cat.").input_ids


@pytest.mark.parametrize(("family", "head"), [("bert", "reranker"), ("bert", "qa"), ("distilbert", "tagger")])
def test_a_head_gives_the_logits_of_transformers(tiny_of, family, head, tmp_path):
    model = with_head(tiny_of(family), head, tmp_path / "model")
    assert_as_transformers(model, export(tmp_path / "model", tmp_path / "out"), tmp_path / "out", pairs=True)


def test_every_pooling_gives_the_vectors_of_sentence_transformers(tiny_bert, tmp_path):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    folder = make_embedder(tiny_bert, tmp_path / "model", modes, "Normalize", truncate_dim=180)
    package, tokenizer = export(folder, tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert package.shapes == [(1, 24)]
    found = [predict(package, tokenizer, text)["sentence_embedding"][0] for text in TEXTS[1:3]]
    np.testing.assert_allclose(found, their_vectors(folder, TEXTS[1:3]), atol=2e-3)


def test_activations_beyond_the_range_of_float16_do_not_overflow(tmp_path):
    folder = make_tiny("modernbert", tmp_path / "model", num_hidden_layers=2, mlp_bias=True, norm_bias=True)
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder).eval()
    with torch.no_grad():
        model.model.layers[1].mlp.Wo.weight *= 20_000
        model.model.layers[1].mlp.Wo.bias[3] = 100_000
    model.save_pretrained(folder)
    package = export(folder, tmp_path / "out")
    assert_as_transformers(model, package, tmp_path / "out")
    assert package.largest / to_coreml.RESIDUAL_SCALE > 1.5 * 65_504


def test_the_package_is_laid_out_for_the_neural_engine(tiny_modernbert, tmp_path):
    dest = tmp_path / 'My "$HOME".mlpackage'
    done = CliRunner().invoke(main, ["export", str(tiny_modernbert), str(dest), "--max-seq-length", "200"])
    assert done.exit_code == 0 and ("not checked" in done.output) != ON_MAC
    assert r"My \u{22}$HOME\u{22}.mlpackage" in done.output and "[32, 64, 128, 200]" in done.output
    package = Package(dest)
    assert package.shapes == [(1, 32), (1, 64), (1, 128), (1, 200)]
    ops = [op for op in package.function.operations if op.op_type != "const"]
    assert not {"shape", "reshape", "matmul"} & {op.op_type for op in ops}
    heavy = [op.outputs[0] for op in ops if op.op_type in ("conv", "einsum", "softmax", "layer_norm", "gelu")]
    assert all(var.rank == 4 and var.shape[2] == 1 and var.dtype.__name__ == "fp16" for var in heavy)
    assert sum(op.op_type == "softmax" for op in ops) == 4 * 2  # layers and heads
    # The decoder is tied, so its matrix is stored once.
    (decoder,) = (op for op in ops if op.op_type == "linear")
    assert sorted(op.op_type for op in decoder.weight.child_ops) == ["gather", "linear"]
    assert not any(str(tmp_path.parent).encode() in path.read_bytes() for path in dest.rglob("*") if path.is_file())


def test_the_check_keeps_a_package_that_agrees_and_no_other(tiny_bert, tmp_path, monkeypatch):
    """The evaluation op by op stands in for Core ML."""
    monkeypatch.setattr(to_coreml, "in_core_ml", lambda path: contextlib.nullcontext(Package(path)))
    monkeypatch.setattr(to_coreml.CoreMl, "max_texts", 2)
    result = mlx_mlm.export(tiny_bert, tmp_path / "right", to="coreml", max_seq_length=70)
    assert result.checked and 0 < result.files[0].error < 0.01
    monkeypatch.setattr(to_coreml.CoreMlBuilder, "activation", lambda self, x, name: x)
    with pytest.raises(MlxMlmError, match="disagrees"):
        mlx_mlm.export(tiny_bert, tmp_path / "wrong", to="coreml", max_seq_length=70)
    assert not (tmp_path / "wrong").exists()


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("deberta-v2", {}, "deberta-v2 model"),
        ("bert", {"quantize": 8}, "Leave out --quantize"),
        ("bert", {"max_seq_length": 161}, "at most 160 tokens"),
        ("bert", {"max_seq_length": 64, "to": "onnx"}, "Only Core ML"),
    ],
)
def test_what_core_ml_cannot_take_is_refused(tiny_of, family, options, message, tmp_path):
    with pytest.raises(MlxMlmError, match=message):
        mlx_mlm.export(tiny_of(family), tmp_path / "out", **{"to": "coreml"} | options)
    assert not (tmp_path / "out").exists()
