import dataclasses
import re

import mlx.core as mx
import numpy as np
import pytest

import mlx_mlm
from mlx_mlm.common.units import parse_size
from mlx_mlm.models.config import ModernBertConfig
from mlx_mlm.models.modernbert import ModernBert
from mlx_mlm.objectives.base import Pass
from mlx_mlm.ops import device
from mlx_mlm.training.footprint import Footprint
from mlx_mlm.training.plan import choose
from mlx_mlm.training.settings import TrainSettings

GB = 2**30
WEIGHTS = 4 * 149_655_232
CONFIG = ModernBertConfig(
    model_type="modernbert",
    vocab_size=50368,
    hidden_size=768,
    num_hidden_layers=22,
    num_attention_heads=12,
    intermediate_size=1152,
    max_position_embeddings=8192,
    layer_types=("full_attention",) * 22,
)
BASE = Footprint(
    passes=(Pass(CONFIG, ModernBert.kept, layers=22, tokens=1000, selected=300, predicted=300),),
    sampled=1000,
    length=512,
    program=200 * 2**20,
    weights=WEIGHTS,
    trained=WEIGHTS,
    trained_vocabulary=4 * 50368 * 768,
    dtype=mx.float32,
    native=True,
    machines=1,
)


def plan(limit, length=512, rows=16, earlier=None, **options):
    settings = TrainSettings(data="text", **options)
    return choose(settings, dataclasses.replace(BASE, length=length), rows, round(limit * GB), earlier)


def test_less_memory_means_fewer_rows_at_once_and_checkpointing_comes_last():
    plans = [plan(limit, length=256) for limit in np.arange(12, 3.69, -0.05)]
    sizes = [each.micro_batch_size for each in plans]
    assert sizes == sorted(sizes, reverse=True) and len(set(sizes)) > 1
    assert all(each.peak == sum(each.memory.values()) < each.limit and not each.checkpointing for each in plans)
    assert not plan(20, 8192, 1).checkpointing and plan(6, 8192, 1).checkpointing


def test_what_the_user_chose_is_kept_but_evened_out():
    assert plan(20, micro_batch_size=8, grad_checkpoint=True)[:2] == (8, True)
    assert plan(20, rows=10, micro_batch_size=8).micro_batch_size == 5


def test_a_resumed_run_keeps_its_plan_while_it_fits():
    assert plan(20, earlier=[2, True])[:2] == (2, True)
    assert not plan(20, earlier=[1000, True]).checkpointing


@pytest.mark.parametrize(
    ("limit", "options", "flag"),
    [
        (3.2, {"length": 8192, "rows": 1}, "--max-seq-length"),
        (6, {"micro_batch_size": 16, "grad_checkpoint": False}, "--micro-batch-size"),
    ],
)
def test_a_refusal_names_settings_that_do_fit(limit, options, flag):
    with pytest.raises(mlx_mlm.MlxMlmError, match="needs about") as refusal:
        plan(limit, **options)
    value = int(re.search(rf"{flag} (\d+)", str(refusal.value))[1])
    assert plan(limit, **options | {"length" if "length" in flag else "micro_batch_size": value}).fits
    if enough := re.search(r"--max-memory (\w+)", str(refusal.value)):
        assert plan(parse_size(enough[1]) / GB, **options).fits


def test_a_model_too_large_to_train_whole_is_pointed_to_lora():
    with pytest.raises(mlx_mlm.MlxMlmError, match="--lora-rank"):
        plan(2)


@pytest.mark.parametrize(("total", "usable"), [(8, 5.5), (16, 12)])
def test_room_is_left_for_the_desktop(monkeypatch, total, usable):
    monkeypatch.setattr(device, "total_memory", lambda: total * GB)
    monkeypatch.setattr(mx, "device_info", dict)
    assert device.usable_memory() == usable * GB


def test_a_run_that_cannot_fit_is_refused_before_anything_is_written(tiny_bert, corpus, tmp_path, caplog):
    with pytest.raises(mlx_mlm.MlxMlmError, match="--max-memory is 10MB"):
        mlx_mlm.train(corpus, model=tiny_bert, output=tmp_path / "run", max_memory="10MB")
    assert not (tmp_path / "run").exists() and "this process has held" in caplog.text


def test_a_tight_limit_changes_the_plan_but_not_what_is_learned(tiny_modernbert, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "present_memory", lambda: 0)  # Otherwise the size of this process would decide.
    options = {"model": tiny_modernbert, "max_seq_length": 256, "batch_size": 8, "steps": 3, "learning_rate": 1e-3}
    options |= {"valid_fraction": 0, "dtype": "float32", "adam_epsilon": 1e-4}
    roomy = mlx_mlm.train(corpus, output=tmp_path / "a", dry_run=True, **options).estimate.plan
    limit = f"{0.85 * roomy.peak / 2**20:.2f}MB"
    tight = mlx_mlm.train(corpus, output=tmp_path / "b", dry_run=True, max_memory=limit, **options).estimate.plan
    assert tight.micro_batch_size < roomy.micro_batch_size
    callers, during = mx.set_cache_limit(12345), []
    options["callback"] = lambda _: during.append(mx.set_cache_limit(0))
    mlx_mlm.train(corpus, output=tmp_path / "b", max_memory=limit, **options)
    assert (during[0], mx.set_cache_limit(callers)) == (tight.memory["cache"], 12345)
    mlx_mlm.train(corpus, output=tmp_path / "a", **options)
    first, second = (mx.load(str(tmp_path / name / "model.safetensors")) for name in "ab")
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-5, err_msg=name)
