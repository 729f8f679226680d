"""Where float16 is the default, and how a run leaves it."""

import shutil

import mlx.core as mx
import pytest
from click.testing import CliRunner
from safetensors.numpy import save_file

import mlx_mlm
from mlx_mlm.cli import main
from mlx_mlm.ops import device
from mlx_mlm.training.step import Stepper
from tests.support.checkpoints import read_json
from tests.support.runs import Job, assert_same_weights, column, history, weights
from tests.support.t5 import make_t5

SWITCH = "goes on in bfloat16"


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path, steps=3)


@pytest.fixture(scope="module")
def loud(tiny_bert, tmp_path_factory):
    """A sound model whose first MLP gives about a million. The norm after it takes that back."""
    folder = shutil.copytree(tiny_bert, tmp_path_factory.mktemp("loud") / "model")
    tensors = weights(folder)
    for name in ("intermediate", "output"):
        tensors[f"bert.encoder.layer.0.{name}.dense.weight"] *= 1e3
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def chip(monkeypatch):
    """Give the device a GPU's name and defaults. The CPU's own kernels still do the work, since they need no build."""

    def pretend(name):
        monkeypatch.setattr(device, "on_gpu", lambda: True)
        monkeypatch.setattr(mx, "device_info", lambda: {"device_name": name})

    return pretend


def dtype_of(folder):
    return read_json(folder / "run.json")["settings"]["dtype"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("Apple M1", "float16"), ("Apple M2 Max", "float16"), ("Apple M3 Pro", "bfloat16"), ("Apple M10", "bfloat16")],
)
def test_the_default_dtype_follows_the_chip(job, chip, name, dtype):
    chip(name)
    assert dtype_of(job(steps=1, valid_fraction=0).output) == dtype


def test_t5_never_gets_float16_by_default(job, chip, tmp_path):
    chip("Apple M1")
    t5 = make_t5(tmp_path / "t5", "1.1", num_layers=1, num_decoder_layers=1)
    assert dtype_of(job(model=t5, objective="span-corruption", steps=1, valid_fraction=0).output) == "bfloat16"


def test_a_run_keeps_its_dtype_on_another_chip(job, chip):
    chip("Apple M3")
    whole, folder = job("whole").output, job.halted(2, save_every=1)
    chip("Apple M1")
    mlx_mlm.train(output=folder, resume=True)
    assert dtype_of(folder) == "bfloat16"
    assert_same_weights(folder, whole, 1e-9)


@pytest.mark.parametrize(
    ("options", "what"),
    [({"valid_fraction": 0}, "The loss of step 1"), ({}, "The held-out loss at step 0")],
    ids=["a step", "the first evaluation"],
)
def test_an_overflow_gives_the_run_that_bfloat16_would_have(job, chip, loud, options, what):
    chip("Apple M1")
    job.options |= {"model": loud} | options
    done = CliRunner().invoke(main, job.flags())
    assert done.exit_code == 0, done.output
    assert done.stderr.count(SWITCH) == 1 and f"{what} is not finite in float16" in done.stderr
    folder, expected = job.root / "run", job("expected", dtype="bfloat16").output
    assert_same_weights(folder, expected)
    assert history(folder) == history(expected) and not column(folder, "skipped")
    fills = [read_json(each / "run.json").get("examples", {}).get("before", []) for each in (folder, expected)]
    assert len(fills[0]) == len(fills[1])
    assert "float16, then bfloat16 from step 1" in (folder / "README.md").read_text()


def test_a_teacher_that_overflows_is_switched_too_and_the_run_resumes_in_bfloat16(job, loud, caplog):
    job.options |= {"teacher": loud, "dtype": "float16", "valid_fraction": 0}
    expected, folder = job("expected", dtype="bfloat16").output, job.halted(2, save_every=1)
    job(resume=True)
    assert caplog.text.count(SWITCH) == 1
    assert_same_weights(folder, expected)


def test_a_gradient_that_overflows_at_every_loss_scale_ends_float16_too(job, monkeypatch, caplog):
    real, scales = Stepper.gradients, []

    def overflowing(self, batch, scale):
        sums, gradients, norm = real(self, batch, scale)
        scales.append(scale)
        return sums, gradients, float("inf") if len(scales) > 1 and self.objective.encoder.dtype == mx.float16 else norm

    monkeypatch.setattr(Stepper, "gradients", overflowing)
    folder = job(dtype="float16", valid_fraction=0).output
    assert scales[-4:] == [2, 1, 1, 1]
    assert "The gradient of step 2 is not finite in float16" in caplog.text
    assert not column(folder, "skipped")
    assert read_json(folder / "checkpoints/step-0000003/state.json")["state"]["bfloat16_from"] == 2
