"""``export`` as a command: what it reads, what it refuses, its check, and what it leaves behind."""

import json
import shutil
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.exporting.onnx_graph import OnnxBuilder
from mlx_mlm.exporting.to_onnx import Onnx
from mlx_mlm.pretrained.loading import load
from mlx_mlm.pretrained.matrices import add_adapters, quantize_model, targeted
from mlx_mlm.pretrained.saving import save
from tests.support.checkpoints import IDS, copy, edit_json, read_json, their_logits
from tests.support.corpus import lines
from tests.support.exports import run_onnx, with_head
from tests.support.finetuned import write_jsonl
from tests.support.sentences import make_embedder
from tests.support.t5 import make_t5

RELEASED = Path(__file__).parents[1] / "released"


def run(*arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments)])


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "notes.csv"
    path.write_text("id,body\n" + "".join(f'{number},"{line}"\n' for number, line in enumerate(lines(5))))
    return path


def test_it_prints_the_agreement_and_size_of_each_file(tiny_bert, data, tmp_path):
    arguments = (tiny_bert, tmp_path, "--to", "onnx", "--quantize", 8, "--data", data, "--text-field", "body")
    result = json.loads(run(*arguments, "--json").stdout)
    written = contents(tmp_path)
    graphs = ["onnx/model.onnx", "onnx/model_quantized.onnx"]
    assert sorted(written) == ["config.json", *graphs, "tokenizer.json", "tokenizer_config.json"]
    assert (result["path"], result["checked"], result["texts"]) == (str(tmp_path), True, 5)
    assert result["bytes"] == sum(map(len, written.values()))
    assert [file["bytes"] for file in result["files"]] == [len(written[name]) for name in graphs]
    plain, quantized = result["files"]
    assert plain["error"] < 1e-5 < 1e-3 < quantized["error"] and result["agreement"] == quantized["agreement"]

    assert "--overwrite" in run(*arguments).stderr
    shown = run(*arguments, "--overwrite").stdout
    assert "model.onnx: " in shown and "same top fills 100.0%" in shown and result["usage"] in shown
    assert run(tiny_bert, tmp_path, "--overwrite").exit_code == 0
    assert "onnx/model_quantized.onnx" not in contents(tmp_path)
    assert read_json(tmp_path / "config.json")["transformers.js_config"]["dtype"] == "fp32"


@pytest.mark.parametrize("kind", ["masked", "classifier", "reranker", "tagger", "qa", "embedder"])
def test_an_export_that_disagrees_is_not_kept(kind, tiny_bert, data, tmp_path, monkeypatch):
    model = tiny_bert if kind == "masked" else tmp_path / "model"
    if kind == "embedder":
        make_embedder(tiny_bert, model)
    elif kind != "masked":
        with_head(tiny_bert, kind, model)
    mlx_mlm.export(model, tmp_path / "old", data=data)
    before = contents(tmp_path / "old")
    monkeypatch.setattr("mlx_mlm.exporting.onnx_graph.MASKED", -1.0)  # Padding is now attended to.
    for dest in ("old", "new"):
        with pytest.raises(MlxMlmError, match=r"disagrees with .* was not kept"):
            mlx_mlm.export(model, tmp_path / dest, data=data, overwrite=True)
    assert contents(tmp_path / "old") == before and not (tmp_path / "new").exists()


def test_nan_is_a_disagreement(tiny_bert, data, tmp_path, monkeypatch):
    monkeypatch.setattr(OnnxBuilder, "activation", lambda self, x, name: self.op("Log", x))
    with pytest.raises(MlxMlmError, match="disagrees"):
        mlx_mlm.export(tiny_bert, tmp_path, data=data)


def test_without_the_runtime_it_says_that_it_did_not_check(tiny_bert, data, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    shown = run(tiny_bert, tmp_path, "--data", data).stdout
    assert "not checked" in shown and "ONNX Runtime is not installed" in shown
    result = mlx_mlm.export(tiny_bert, tmp_path, data=data, overwrite=True)
    assert (result.checked, result.agreement) == (False, None) and (tmp_path / "onnx" / "model.onnx").is_file()


@pytest.mark.parametrize(("extra", "library"), [("onnx", "onnx"), ("gguf", "gguf"), ("coreml", "coremltools")])
def test_without_the_extra_it_says_what_to_install(extra, library, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, f"mlx_mlm.exporting.to_{extra}", raising=False)
    monkeypatch.setitem(sys.modules, library, None)
    assert f"pip install 'mlx-mlm[{extra}]'" in run(tiny_bert, tmp_path / "out", "--to", extra).stderr


@pytest.mark.parametrize(
    ("head", "config", "columns"),
    [
        ("reranker", {}, ("query", "passage")),
        ("qa", {}, ("question", "context")),
        ("classifier", {"finetuning_task": "mnli"}, ("premise", "hypothesis")),
    ],
)
def test_a_model_of_pairs_is_checked_on_the_pairs_of_its_data(head, config, columns, tiny_bert, tmp_path, monkeypatch):
    with_head(tiny_bert, head, tmp_path / "model")
    edit_json(tmp_path / "model" / "config.json", **config)
    pairs = [(f"Is it {number} days?", f"The cat sat for {number} days.") for number in range(3)]
    data = write_jsonl(tmp_path / "pairs.jsonl", [dict(zip(columns, pair, strict=True)) for pair in pairs])
    seen, original = [], Onnx.run
    monkeypatch.setattr(Onnx, "run", lambda self, path, samples: seen.extend(samples) or original(self, path, samples))
    assert mlx_mlm.export(tmp_path / "model", tmp_path / "out", data=data).checked
    assert [sample.texts for sample in seen[:2]] == pairs[:2] and all(sample.types.any() for sample in seen)


@pytest.mark.parametrize("dest", ["model.gguf", "model.mlpackage"])
def test_a_family_is_refused_from_its_config_and_the_suffix_names_the_format(dest, tiny_of, tmp_path):
    if dest.endswith("mlpackage"):
        pytest.importorskip("coremltools.libmilstoragepython")
    model = copy(tiny_of("deberta-v2"), tmp_path / "model")
    (model / "model.safetensors").write_bytes(b"never read")
    message = run(model, tmp_path / dest).stderr
    assert f"cannot be exported to {'GGUF' if dest.endswith('gguf') else 'Core ML'}" in message
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_it_warns_if_javascript_would_find_added_words_inside_others(tiny_bert, data, tmp_path, caplog):
    mlx_mlm.export(tiny_bert, tmp_path / "plain", data=data)
    assert "transformers.js" not in caplog.text
    (tmp_path / "texts.txt").write_text("".join(f"The tumour is {number}.\n" for number in range(30)))
    mlx_mlm.extend_tokenizer(tmp_path / "texts.txt", model=tiny_bert, output=tmp_path / "model", add=1)
    assert mlx_mlm.export(tmp_path / "model", tmp_path / "out", data=tmp_path / "texts.txt").checked
    assert "transformers.js also finds them inside longer words" in caplog.text


def test_refusals_leave_nothing(tiny_bert, tmp_path):
    t5, out, model = make_t5(tmp_path / "t5"), tmp_path / "out", copy(tiny_bert, tmp_path / "model")
    (t5 / "model.safetensors").write_bytes(b"never read")
    (tmp_path / "empty.txt").write_text("\n")
    before = contents(tmp_path)
    for arguments, message in [
        ((t5, out), "of type t5, which cannot be exported"),
        ((model, model, "--overwrite"), "would replace it"),
        ((model, t5, "--overwrite"), "mlx-mlm did not write it"),
        ((model, tmp_path / "empty.txt"), "is a file"),
        ((model, out, "--quantize", 4), "--quantize must be one of 8"),
        ((model, out, "--data", tmp_path / "absent.txt"), "absent.txt"),
        ((model, out, "--data", tmp_path / "empty.txt"), "There is no text"),
    ]:
        result = run(*arguments)
        assert result.exit_code == 1 and message in result.stderr, result.output
    assert contents(tmp_path) == before and not out.exists()


@pytest.mark.parametrize("bits", [None, 4])
def test_adapters_are_merged_and_quantised_weights_are_read(bits, tiny_bert, data, tmp_path):
    pretrained = load(tiny_bert)
    if bits:
        quantize_model(pretrained.model, bits)
    layers = targeted(pretrained.model, ["attention", "mlp"], 0)
    add_adapters(layers, rank=2, alpha=6, seed=0)
    for layer in layers:
        layer.lora_b = 0.1 * mx.random.normal(layer.lora_b.shape, key=mx.random.key(0))
    save(pretrained, tmp_path / "model", layout="mlx")
    mlx_mlm.export(tmp_path / "model", tmp_path / "out", data=data)
    plain = mlx_mlm.convert(tmp_path / "model", tmp_path / "plain", to="hf")
    assert "quantization" not in read_json(tmp_path / "out" / "config.json")
    inputs = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "token_type_ids": np.zeros_like(IDS)}
    np.testing.assert_allclose(run_onnx(tmp_path / "out", inputs)["logits"], their_logits(plain), atol=1e-4)


def test_added_tokens_are_kept(tiny_bert, data, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_bert)
    model = transformers.AutoModelForMaskedLM.from_pretrained(tiny_bert)
    tokenizer.add_tokens(["metformin"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for part in (tokenizer, model):
        part.save_pretrained(tmp_path / "model")
    mlx_mlm.export(tmp_path / "model", tmp_path / "out", data=data)
    text = "It is Metformin, café."
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")([text])
    assert inputs == tokenizer([text]) and len(tokenizer) - 1 in inputs["input_ids"][0]
    assert run_onnx(tmp_path / "out", inputs)["logits"].shape[2] == len(tokenizer)


def test_no_training_text_or_local_path_is_written(data, tmp_path):
    model = shutil.copytree(RELEASED / "8cb962a/ner/checkpoints/step-0000002", tmp_path / "private-folder")
    rules = read_json(model / "config.json")["mlx_mlm_tagger"] | {"exceptions": ["Jane.Doe"]}
    edit_json(model / "config.json", mlx_mlm_tagger=rules, _name_or_path=str(model), vocab_file=str(model / "v.txt"))
    mlx_mlm.export(model, tmp_path / "out", data=data, quantize=8)
    written = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    for secret in ("Jane.Doe", "private-folder", tmp_path.name, lines(1)[0]):
        assert secret.encode() not in written
