"""Quantised checkpoints: MLX's own layers read their tensors, and transformers their dequantised form."""

import json

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from click.testing import CliRunner

from mlx_mlm import MlxMlmError, convert, evaluate, fill_mask
from mlx_mlm.cli import main
from mlx_mlm.pretrained.loading import load
from tests.support.checkpoints import assert_same_parameters, copy, our_logits, read_json, read_tensors, their_logits
from tests.support.tiny import make_tiny

LAYER = "layers.0.mlp_in"


@pytest.fixture(scope="module")
def quantized(tiny_modernbert, tmp_path_factory):
    return convert(tiny_modernbert, tmp_path_factory.mktemp("quantized"), quantize=4)


def rewritten(folder, to, change):
    tensors, metadata = mx.load(str(folder / "model.safetensors"), return_metadata=True)
    change(tensors)
    mx.save_safetensors(str(copy(folder, to) / "model.safetensors"), tensors, metadata)
    return to


@pytest.mark.parametrize(("family", "bits"), [("modernbert", 4), ("modernbert", 8), ("bert", 4), ("roberta", 8)])
def test_a_quantised_model_is_its_dequantised_form_in_transformers(tiny_of, family, bits, path, tmp_path):
    tiny = tiny_of(family)
    small = convert(tiny, tmp_path / "small", quantize=bits)
    back = convert(small, tmp_path / "back", to="hf")
    np.testing.assert_allclose(our_logits(load(small)), their_logits(back), atol=1e-4)
    assert read_json(small / "config.json")["quantization"] == {"bits": bits, "group_size": 32, "mode": "affine"}
    assert "quantization" not in read_json(back / "config.json")
    original = read_tensors(tiny)
    errors = [(t - original[name]).abs().max() / original[name].abs().max() for name, t in read_tensors(back).items()]
    assert 0.2 / 2**bits < max(errors) < 2.2 / 2**bits  # at most one level of the whole range


def test_an_untied_half_precision_model_is_quantised_in_groups_of_64(tmp_path):
    source = make_tiny("bert", tmp_path / "wide", hidden_size=64, intermediate_size=128, tie_word_embeddings=False)
    small = convert(source, tmp_path / "small", quantize=8, dtype="float16")
    tensors = mx.load(str(small / "model.safetensors"))
    assert tensors["head.decoder.scales"].shape[1] == 1
    assert {tensor.dtype for tensor in tensors.values()} == {mx.uint32, mx.float16}
    np.testing.assert_allclose(our_logits(load(small)), their_logits(source), atol=0.15)
    back = convert(small, tmp_path / "back", to="hf")
    assert read_json(back / "config.json")["dtype"] == "float16"
    np.testing.assert_allclose(our_logits(load(small)), their_logits(back), atol=0.02)


def test_the_tensors_are_those_of_mlx_s_own_quantised_layer(quantized, tiny_modernbert):
    layer = nn.Linear(32, 112, bias=False)
    layer.weight = load(tiny_modernbert).model.layers[0].mlp_in.weight
    tensors = mx.load(str(quantized / "model.safetensors"))
    for name, expected in layer.to_quantized(group_size=32, bits=4).parameters().items():
        assert mx.array_equal(tensors[f"{LAYER}.{name}"], expected), name


def test_eval_and_fill_mask_read_it(quantized, corpus, tmp_path):
    back = convert(quantized, tmp_path / "back", to="hf")
    ours, theirs = (evaluate(corpus, model=model) for model in (quantized, back))
    assert ours.loss == pytest.approx(theirs.loss, abs=1e-4)
    ours, theirs = (fill_mask("The [MASK] is ok.", model=model)[0].masks[0] for model in (quantized, back))
    assert {f.token: f.score for f in ours} == pytest.approx({f.token: f.score for f in theirs}, abs=1e-5)


@pytest.mark.parametrize("bits", [None, 4])
def test_converting_it_again_loses_nothing(quantized, bits, tmp_path):
    assert_same_parameters(load(convert(quantized, tmp_path / "again", quantize=bits)), load(quantized))


def test_other_bits_come_with_a_warning(quantized, tmp_path, caplog):
    again = convert(quantized, tmp_path / "again", quantize=8)
    assert "in 4 bits already" in caplog.text
    assert read_json(again / "config.json")["quantization"]["bits"] == 8


def test_the_command_names_the_folder_for_its_bits(tiny_bert, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written = CliRunner().invoke(main, ["convert", str(tiny_bert), "--quantize", "8"]).stdout.strip()
    assert written == f"weights/{tiny_bert.name}-mlx-8bit"
    assert json.loads((tmp_path / written / "config.json").read_text())["quantization"]["bits"] == 8


def test_what_cannot_be_quantised_is_refused(bert, tmp_path):
    for options, message in [({"quantize": 3}, "one of 4, 8"), ({"quantize": 4, "to": "hf"}, "cannot read")]:
        with pytest.raises(MlxMlmError, match=message):
            convert(bert, tmp_path / "out", **options)
    with pytest.raises(MlxMlmError, match="does not replace"):
        convert(bert, bert, quantize=4, overwrite=True)
    with pytest.raises(MlxMlmError, match="multiple of 32"):
        convert(make_tiny("bert", tmp_path / "odd", hidden_size=24), tmp_path / "out", quantize=4)

    def spoil(tensors):
        tensors["bert.encoder.layer.1.attention.self.key.weight"][3, 3] = mx.nan

    with pytest.raises(MlxMlmError, match=r"layers\.1\.key holds NaN"):
        convert(rewritten(bert, tmp_path / "nan", spoil), tmp_path / "out", quantize=4)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("scales", None, "dtype U32"),
        ("biases", None, "lacks 'layers.0.mlp_in.biases'"),
        ("weight", lambda t: t[:, :3], "not 32 columns of 4 or 8 bits"),
        ("weight", lambda t: t[:5], "has the shape"),
        ("weight", lambda t: t.astype(mx.float32), "has scales, but is not quantised"),
        ("scales", lambda t: mx.tile(t, 2), "groups of 32, 64 or 128"),
        ("biases", lambda t: t[1:], "has the shape"),
    ],
)
def test_parts_that_do_not_fit_are_refused(quantized, tmp_path, part, change, message):
    def spoil(tensors):
        tensor = tensors.pop(f"{LAYER}.{part}")
        if change:
            tensors[f"{LAYER}.{part}"] = change(tensor)

    with pytest.raises(MlxMlmError, match=message):
        load(rewritten(quantized, tmp_path / "spoilt", spoil))
