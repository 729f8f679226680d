"""ONNX exports in ONNX Runtime, against transformers and sentence-transformers."""

import numpy as np
import onnx
import pytest
import torch
import transformers

import mlx_mlm
from tests.support.exports import HEADS, TEXTS, run_onnx, with_head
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
    result = mlx_mlm.export(tiny, tmp_path, to="onnx")
    assert result.checked and result.agreement > 0.99
    onnx.checker.check_model(tmp_path / "onnx" / "model.onnx", full_check=True)
    assert_as_transformers(transformers.AutoModelForMaskedLM.from_pretrained(tiny).eval(), tmp_path, pairs=True)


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
