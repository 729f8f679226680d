import dataclasses
import json
import re
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import mlx_mlm
from mlx_mlm.common.units import parse_size
from mlx_mlm.models.config import ModernBertConfig
from mlx_mlm.models.modernbert import ModernBert
from mlx_mlm.objectives.base import Pass
from mlx_mlm.ops import device, dispatch
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.loading import named_parameters
from mlx_mlm.tasks import scratch
from mlx_mlm.tasks.memory import parameter_count
from mlx_mlm.tasks.presets import ARCHITECTURES
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training import plan as planning
from mlx_mlm.training.plan import Footprint, choose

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
    passes=(Pass(CONFIG, ModernBert.saved_activations, layers=22, tokens=1000, selected=300, predicted=300),),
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


ON_GPU = dataclasses.replace(BASE, dtype=mx.bfloat16, native=False, on_gpu=True)


def plan(limit, length=512, rows=16, earlier=None, model=BASE, **options):
    model = dataclasses.replace(model, length=length)
    return choose(TrainSettings(data="text", **options), model, rows, round(limit * GB), earlier)


def refusal_of(limit, **options):
    try:
        plan(limit, **options)
    except mlx_mlm.MlxMlmError as error:
        return str(error)
    return None


def test_less_memory_means_fewer_rows_at_once_and_checkpointing_comes_last():
    plans = [plan(limit, length=256) for limit in np.arange(12, 3.99, -0.05)]
    sizes = [each.micro_batch_size for each in plans]
    assert sizes == sorted(sizes, reverse=True) and len(set(sizes)) > 1
    assert all(each.peak == sum(each.memory.values()) < each.limit and not each.checkpointing for each in plans)
    assert not plan(20, 8192, 1).checkpointing and plan(7, 8192, 1).checkpointing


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


@pytest.mark.parametrize("gpu", [False, True])
@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    limit=st.floats(0.01, 8),
    size=st.floats(0.001, 10),
    length=st.sampled_from([64, 512, 8192]),
    rows=st.integers(1, 40),
    micro_batch_size=st.none() | st.integers(1, 40),
    grad_checkpoint=st.none() | st.booleans(),
)
@example(limit=3, size=1, length=512, rows=16, micro_batch_size=None, grad_checkpoint=None)
@example(limit=0.01, size=0.001, length=64, rows=1, micro_batch_size=None, grad_checkpoint=None)
def test_a_suggested_limit_is_accepted_and_is_not_much_too_high(gpu, limit, size, **options):
    weights = round(size * WEIGHTS)
    sizes = {"weights": weights, "trained": weights, "trained_vocabulary": weights // 4}
    options["model"] = dataclasses.replace(ON_GPU if gpu else BASE, **sizes)
    with patch.object(dispatch, "pretend_gpu", gpu), patch.object(device, "total_memory", lambda: 2**50):
        assume(refusal := refusal_of(limit, **options))
        suggested = parse_size(re.search(r"--max-memory (\w+)", refusal)[1]) / GB
        assert refusal_of(suggested, **options) is None
        assert refusal_of(suggested - 40 / 1024, **options)


def with_flags(way):
    """The options that a suggestion stands for."""
    options = {name.replace("-", "_"): int(value) for name, value in re.findall(r"--([a-z-]+) (\d+)\b", way)}
    if "grad-checkpoint" in way:
        options["grad_checkpoint"] = "--no-grad" not in way
    return options


@pytest.mark.parametrize("chosen", [{}, {"micro_batch_size": 8}, {"grad_checkpoint": False, "micro_batch_size": 2}])
@pytest.mark.parametrize("limit", [1.6, 2.4, 3.2, 3.6, 5])
def test_every_suggestion_is_accepted_with_the_flags_that_the_user_gave(limit, chosen):
    refusal = refusal_of(limit, length=8192, **chosen) or ""
    larger = dataclasses.replace(BASE, program=BASE.program + 20 * 2**20)  # as the next process may be
    for way in re.findall(r"--(?!max-memory)[^;]*", refusal.partition("What would fit")[2]):
        options = chosen | with_flags(way)
        lora = dataclasses.replace(larger, trained=4 * 1_689_600, trained_vocabulary=0)
        model = lora if "lora_rank" in options else larger
        assert plan(limit, options.pop("max_seq_length", 8192), model=model, **options).fits


@pytest.mark.parametrize("options", [{"from_scratch": "base"}, {"resume": True}])
def test_nothing_is_suggested_that_such_a_run_would_refuse(options):
    assert "--lora-rank" not in refusal_of(2, **options)
    assert ("--max-seq-length" in refusal_of(3.6, length=8192, **options)) == ("resume" not in options)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_parameters_are_counted_from_the_config(architecture):
    config = scratch.preset_config("small", architecture, 128)
    arrays = named_parameters(FAMILIES[architecture].model(config))
    assert parameter_count(config) == sum(array.size for array in arrays.values())


@pytest.mark.parametrize(
    "sizes", [{"hidden_size": 2**16, "intermediate_size": 2**18}, {"num_hidden_layers": 1000, "hidden_size": 4096}, {}]
)
def test_a_new_model_that_is_too_large_is_refused_before_it_is_built(corpus, tmp_path, monkeypatch, sizes):
    monkeypatch.delattr(scratch, "fresh")
    monkeypatch.delattr(scratch, "read_sample")
    config = {"model_type": "bert", "hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16}
    (tmp_path / "large.json").write_text(json.dumps(config | sizes))
    with pytest.raises(mlx_mlm.MlxMlmError, match=r"needs over .* GB.*smaller --from-scratch"):
        mlx_mlm.train(
            corpus, from_scratch=tmp_path / "large.json", output=tmp_path / "run", max_memory=None if sizes else "2GB"
        )


@pytest.mark.parametrize(("rows", "modelled"), [(1, 1.12), (2, 1.49), (4, 1.98), (8, 2.95), (16, 4.68)])
def test_a_gpu_has_room_for_the_buffers_of_queued_work(monkeypatch, rows, modelled):
    """``modelled`` is the most GB that a step's own arrays take in a simulation of Metal's command buffers."""
    monkeypatch.setattr(planning, "logit_bytes", lambda rows, size, *_: 4 * rows * size)  # as with Metal's kernel
    parts = ON_GPU.parts(rows, checkpointing=False, accumulating=False)
    step = sum(parts.values()) - ON_GPU.program - 3 * WEIGHTS
    assert modelled <= step / GB < modelled + 1
    assert "queued" not in BASE.parts(rows, checkpointing=False, accumulating=False)


def test_the_peak_on_a_gpu_includes_the_cache(monkeypatch):
    monkeypatch.setattr(mx, "get_peak_memory", lambda: 1000 * GB)
    monkeypatch.setattr(mx, "get_cache_memory", lambda: GB)
    for gpu, expected in ((False, 1000), (True, 1001)):
        monkeypatch.setattr(device, "on_gpu", lambda gpu=gpu: gpu)
        assert device.peak_memory() == expected * GB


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
    monkeypatch.setattr(device, "current_memory", lambda: 0)  # Otherwise the size of this process would decide.
    options = {"model": tiny_modernbert, "max_seq_length": 256, "batch_size": 8, "steps": 3, "learning_rate": 1e-3}
    options |= {"valid_fraction": 0, "dtype": "float32", "adam_epsilon": 1e-4}
    roomy = mlx_mlm.train(corpus, output=tmp_path / "a", dry_run=True, **options).estimate.plan
    limit = f"{(roomy.peak - roomy.memory['cache']) / 2**20:.2f}MB"  # A GPU's cache would be most of the peak.
    tight = mlx_mlm.train(corpus, output=tmp_path / "b", dry_run=True, max_memory=limit, **options).estimate.plan
    assert tight.micro_batch_size < roomy.micro_batch_size
    assert ("queued" in tight.memory) == device.on_gpu()
    callers, during = mx.set_cache_limit(12345), []
    options["callback"] = lambda _: during.append(mx.set_cache_limit(0))
    mlx_mlm.train(corpus, output=tmp_path / "b", max_memory=limit, **options)
    assert (during[0], mx.set_cache_limit(callers)) == (tight.memory["cache"], 12345)
    mlx_mlm.train(corpus, output=tmp_path / "a", **options)
    first, second = (mx.load(str(tmp_path / name / "model.safetensors")) for name in "ab")
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=1e-5, err_msg=name)
