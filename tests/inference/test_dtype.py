"""Inference in 16 bits."""

import json

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.models import layers
from mlx_mlm.pretrained.loading import named_parameters
from mlx_mlm.pretrained.saving import save
from tests.support.inference import TEXTS, Jobs
from tests.support.sentences import their_vectors
from tests.support.t5 import make_t5

pytestmark = pytest.mark.pretend_gpu

CLOSE = {"float16": 0.02, "bfloat16": 0.15}


def overflowing(model):
    """Every weight is within the range of float16, and one layer's output is not."""
    layer = model.model.layers[0].mlp_out
    layer.weight = layer.weight * (60_000 / mx.abs(layer.weight).max())
    return model


def notices(caplog):
    return caplog.text.count("overflows float16")


@pytest.mark.parametrize("name", Jobs.NAMES)
def test_16_bits_follow_float32_and_leave_the_model_as_it_was(jobs, name, caplog):
    model = jobs.load(name)
    expected, weights = jobs.run(name, model), named_parameters(model.model)
    for dtype, close in CLOSE.items():
        assert 0 < np.abs(jobs.run(name, model, dtype=dtype) - expected).max() < close
    assert all(array is weights[key] for key, array in named_parameters(model.model).items())
    assert {module.dtype for module in model.model.modules() if hasattr(module, "dtype")} == {mx.float32}
    assert not notices(caplog)


@pytest.mark.parametrize("name", ["embed", "fill-mask", "classify"])
def test_products_get_matrices_that_are_cast_already(jobs, name, monkeypatch):
    seen, linear = set(), layers.linear

    def noting(x, weight, *rest, **options):
        seen.update([x.dtype, weight.dtype])
        return linear(x, weight, *rest, **options)

    monkeypatch.setattr(layers, "linear", noting)
    jobs.run(name, jobs.load(name), dtype="float16")
    assert seen == {mx.float16}


def test_the_command_writes_float32_vectors_near_those_of_sentence_transformers(tiny_bert, tmp_path):
    flags = ["embed", *TEXTS, "--model", str(tiny_bert), "--output", str(tmp_path / "out.npy"), "--dtype"]
    assert "--dtype must be one of float32, float16, bfloat16" in CliRunner().invoke(main, [*flags, "int8"]).stderr
    assert CliRunner().invoke(main, [*flags, "float16"]).exit_code == 0
    vectors = np.load(tmp_path / "out.npy")
    assert vectors.dtype == np.float32
    assert 1e-5 < np.abs(vectors - their_vectors(tiny_bert, TEXTS)).max() < 0.01


def test_a_quantised_model_computes_in_16_bits(jobs, tmp_path):
    model = mlx_mlm.load(mlx_mlm.convert(jobs.source, tmp_path / "small", quantize=8))
    difference = jobs.run("fill-mask", model, dtype="float16") - jobs.run("fill-mask", model)
    assert 0 < np.abs(difference).max() < CLOSE["float16"]


@pytest.mark.parametrize("name", [*Jobs.NAMES, "eval-task"])
def test_an_overflow_of_float16_is_done_again_in_bfloat16_and_said_once(jobs, name, tmp_path, caplog):
    save(overflowing(jobs.load(name)), tmp_path)
    expected = jobs.run(name, tmp_path, dtype="bfloat16")
    assert np.isfinite(expected).all()
    for _ in range(2):
        np.testing.assert_allclose(jobs.run(name, tmp_path, dtype="float16"), expected, atol=1e-5)
    assert notices(caplog) == 1


def test_max_pooling_does_not_hide_an_overflow(jobs):
    model = overflowing(jobs.load("embed"))
    ours, expected = (jobs.run("embed", model, pooling="max", dtype=dtype) for dtype in CLOSE)
    np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_t5_searches_again_when_its_decoder_overflows(tmp_path):
    model = mlx_mlm.load(make_t5(tmp_path / "t5"))
    model.model.decoder_layers[0].mlp_out.weight *= 1e5
    save(model, tmp_path / "wide")
    flags = ["fill-mask", "The [MASK] sat.", "--model", str(tmp_path / "wide"), "--max-pieces", "2", "--json"]
    ours, expected = (CliRunner().invoke(main, [*flags, "--dtype", dtype]) for dtype in CLOSE)
    assert json.loads(ours.stdout) == json.loads(expected.stdout)
    assert [run.stderr.count("overflows float16") for run in (ours, expected)] == [1, 0]


def test_damaged_weights_are_not_taken_for_an_overflow(jobs, tmp_path, caplog):
    model = jobs.load("embed")
    model.name = str(tmp_path)
    model.model.layers[0].mlp_out.weight[0] = mx.nan
    with pytest.raises(mlx_mlm.MlxMlmError, match="its weights are damaged"):
        jobs.run("embed", model, dtype="float16")
    assert not notices(caplog)
