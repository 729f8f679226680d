"""Inference with ``--quantize 8``."""

import json

import mlx.core as mx
import numpy as np
import pytest
from click.testing import CliRunner
from mlx.utils import tree_flatten

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.ops.frozen_linear import LowRank
from mlx_mlm.pretrained import matrices
from mlx_mlm.pretrained.loading import named_parameters
from tests.support.inference import TEXTS, Jobs
from tests.support.sentences import their_vectors
from tests.support.t5 import make_t5

pytestmark = pytest.mark.pretend_gpu

CLOSE = 0.1


@pytest.mark.parametrize("name", [*Jobs.NAMES, "eval-task"])
def test_8_bits_follow_float32_and_leave_the_model_as_it_was(jobs, name):
    loaded = jobs.load(name)
    model, weights = jobs.folder(name) if name == "eval-task" else loaded, named_parameters(loaded.model)
    expected = jobs.run(name, model)
    assert 1e-6 < np.abs(jobs.run(name, model, quantize=8) - expected).max() < CLOSE
    assert all(array is weights[key] for key, array in named_parameters(loaded.model).items())
    assert len(tree_flatten(loaded.model.trainable_parameters())) == len(weights)
    np.testing.assert_allclose(jobs.run(name, model), expected, atol=1e-5)


def test_every_family_is_near_its_float32_states(tiny):
    model = mlx_mlm.load(tiny)
    ours, expected = (np.concatenate(model.hidden_states(TEXTS, quantize=bits)) for bits in (8, None))
    assert 1e-5 < np.linalg.norm(ours - expected) / np.linalg.norm(expected) < 0.03


def test_t5_fills_gaps_in_8_bits(tmp_path):
    flags = ["fill-mask", "The [MASK] sat.", "--model", str(make_t5(tmp_path / "t5")), "--target", "cat", "--json"]
    ours, expected = (json.loads(CliRunner().invoke(main, flags + more).stdout) for more in (["--quantize", "8"], []))
    assert 1e-6 < abs(np.log(ours["masks"][0][0]["score"] / expected["masks"][0][0]["score"])) < 0.3


def test_a_loaded_model_is_quantised_once_and_again_when_it_has_new_weights(jobs, monkeypatch):
    model, calls, quantize = jobs.load("embed"), [], matrices.quantize
    monkeypatch.setattr(matrices, "quantize", lambda *arguments: calls.append(1) or quantize(*arguments))
    before, count = model.embed(TEXTS, quantize=8), len(calls)
    np.testing.assert_allclose(model.embed(TEXTS, quantize=8), before, atol=1e-5)
    assert len(calls) == count > 0
    model.model.layers[0].attention_out.set_adapter(LowRank(mx.eye(32), mx.eye(32), 3.0))
    after = model.embed(TEXTS, quantize=8)
    assert np.abs(after - model.embed(TEXTS)).max() < CLOSE < np.abs(after - before).max()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_model_that_is_stored_quantised_keeps_its_levels(jobs, tmp_path, bits, monkeypatch):
    model = mlx_mlm.load(mlx_mlm.convert(jobs.source, tmp_path / "small", quantize=bits))
    monkeypatch.delattr(matrices, "quantize")
    assert np.abs(model.embed(TEXTS, quantize=8) - model.embed(TEXTS)).max() < CLOSE


def test_the_command_takes_8_bits_and_no_others(tiny_bert, tmp_path):
    flags = ["embed", *TEXTS, "--model", str(tiny_bert), "--output", str(tmp_path / "out.npy"), "--quantize"]
    assert "--quantize must be one of 8" in CliRunner().invoke(main, [*flags, "4"]).stderr
    assert CliRunner().invoke(main, [*flags, "8", "--dtype", "float16"]).exit_code == 0
    assert 1e-5 < np.abs(np.load(tmp_path / "out.npy") - their_vectors(tiny_bert, TEXTS)).max() < CLOSE


@pytest.mark.hub
def test_a_real_embedder_keeps_its_vectors():
    model = mlx_mlm.load("sentence-transformers/all-MiniLM-L6-v2")
    assert (model.embed(TEXTS, quantize=8) * model.embed(TEXTS)).sum(axis=1).min() > 0.999
