from contextlib import contextmanager, nullcontext

import mlx.core as mx
import numpy as np
import pytest

from mlx_mlm.ops.dispatch import reference_path
from mlx_mlm.training import step
from mlx_mlm.training.step import Stepper
from tests.support.checkpoints import read_json
from tests.support.fusion import enable_compile
from tests.support.runs import Job, column, weights


@contextmanager
def uncompiled_reference():
    """On a CPU, MLX would call a C++ compiler for every chain of ops in every dtype, which takes a minute."""
    mx.disable_compile()
    try:
        with reference_path():
            yield
    finally:
        enable_compile()


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@pytest.mark.parametrize("path", [nullcontext, uncompiled_reference], ids=["fast", "reference"])
def test_half_precision_tracks_the_float32_curve(tiny_of, corpus, tmp_path, family, path):
    job = Job(tiny_of(family), corpus, tmp_path, steps=25, valid_fraction=0, micro_batch_size=2)
    with path():
        folders = {dtype: job(dtype, dtype=dtype).output for dtype in ("float32", "bfloat16", "float16")}
    exact = np.array(column(folders["float32"], "loss"))
    assert exact[-5:].mean() < exact[:5].mean() - 0.5
    for dtype, tolerance in (("bfloat16", 0.05), ("float16", 0.01)):
        assert 0 < np.abs(column(folders[dtype], "loss") - exact).max() < tolerance, dtype
        norms = column(folders[dtype], "grad_norm")
        assert norms == pytest.approx(column(folders["float32"], "grad_norm"), rel=3 * tolerance), dtype
        assert {array.dtype for array in weights(folders[dtype]).values()} == {np.dtype("float32")}


def test_updates_too_small_for_bfloat16_still_add_up(tiny_bert, corpus, tmp_path):
    result = Job(tiny_bert, corpus, tmp_path)(dtype="bf16", learning_rate=2e-5, valid_fraction=0)
    name = "bert.embeddings.LayerNorm.weight"
    assert 0 < np.abs(weights(result.output)[name] - weights(tiny_bert)[name]).min() < 1e-3


def test_the_loss_scale_falls_on_overflow_without_losing_a_step_and_rises_again(
    tiny_bert, corpus, tmp_path, monkeypatch
):
    scales, real = [], Stepper.__call__

    def spy(self, batch, rate, state):
        if state.step in (0, 1):
            state.loss_scale = (2.0**30, 4.0)[state.step]
        outcome = real(self, batch, rate, state)
        scales.append(state.loss_scale)
        return outcome

    monkeypatch.setattr(Stepper, "__call__", spy)
    monkeypatch.setattr(step, "STEPS_BEFORE_DOUBLING", 2)
    folder = Job(tiny_bert, corpus, tmp_path)(dtype="fp16", valid_fraction=0).output
    assert 2**10 < scales[0] < 2**24
    assert scales[1:] == [4, 8, 8, 16, 16]
    assert not column(folder, "skipped")
    assert read_json(folder / "checkpoints/step-0000006/state.json")["state"]["loss_scale"] == 16
