"""MLX's messages for a failure of Metal, raised at each place where one can arrive."""

import itertools
import shlex

import mlx.core as mx
import pytest
from click.testing import CliRunner

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Objective
from mlx_mlm.training import checkpoints as checkpoint_files
from mlx_mlm.training import train as training
from mlx_mlm.training.optimizers import AdamW
from mlx_mlm.training.reporters import report
from mlx_mlm.training.step import Stepper
from tests.support.runs import Job, assert_same_weights, checkpoints, contents, history

FAILED = "[METAL] Command buffer execution failed: "
WATCHDOG = FAILED + "Impacting Interactivity (0000000e:kIOGPUCommandBufferCallbackErrorImpactingInteractivity)."
MEMORY = FAILED + "Insufficient Memory (00000008:kIOGPUCommandBufferCallbackErrorOutOfMemory)."
OPTIONS = {"steps": 4, "eval_every": None, "save_every": 0}


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path, **OPTIONS)


@pytest.fixture(scope="module")
def whole(tiny_bert, corpus, tmp_path_factory):
    return Job(tiny_bert, corpus, tmp_path_factory.mktemp("whole"), **OPTIONS)().output


@pytest.fixture
def fail(monkeypatch):
    """Make one call of a function raise, counted from 1."""

    def install(owner, name, call, message=WATCHDOG):
        real, calls = getattr(owner, name), itertools.count(1)

        def failing(*arguments, **options):
            if next(calls) == call:
                raise RuntimeError(message)
            return real(*arguments, **options)

        monkeypatch.setattr(owner, name, failing)

    return install


def error_of(*arguments):
    done = CliRunner().invoke(main, list(map(str, arguments)))
    assert isinstance(done.exception, SystemExit) and done.exit_code == 1, done.exception
    assert done.stderr.count("Error: ") == 1 and "Warning" not in done.stderr
    return done.stderr.partition("Error: ")[2]


def assert_the_printed_command_finishes(message, folder, whole):
    command = shlex.split(message.partition("To go on: mlx-mlm ")[2])
    assert CliRunner().invoke(main, command).exit_code == 0
    assert_same_weights(folder, whole)
    assert history(folder) == history(whole)


@pytest.mark.parametrize(
    ("owner", "name", "call", "kept"),
    [
        (report, "fill_examples", 1, None),
        (Objective, "tally", 1, None),
        (Stepper, "gradients", 1, None),
        (Stepper, "gradients", 3, 2),
        (Objective, "tally", 2, 4),
        (checkpoint_files, "write_tensors", 1, 4),
        (training, "save_result", 1, 4),
    ],
    ids=["the report", "first evaluation", "first step", "a step", "last evaluation", "a checkpoint", "the result"],
)
def test_the_last_whole_step_is_saved_and_the_printed_command_resumes(job, whole, fail, owner, name, call, kept):
    fail(owner, name, call)
    message, folder = error_of(*job.flags()), job.root / "run"
    assert "AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1" in message and "display off" in message
    assert (f"The checkpoint of step {kept} is kept" if kept else "no checkpoint yet") in message
    assert checkpoints(folder) == ([kept] if kept else [])
    assert_the_printed_command_finishes(message, folder, whole)


def test_weights_of_a_failed_update_are_not_saved_even_if_the_error_comes_late(job, whole, monkeypatch):
    """As on Metal: the evaluation returns wrong values, and the next wait for the GPU raises."""
    real, errors = AdamW.update, []

    def spoiling(self, *arrays, step, **options):
        parameters = real(self, *arrays, step=step, **options)
        if step < 4:
            return parameters
        errors.append(RuntimeError(MEMORY))
        return {name: mx.zeros_like(value) for name, value in parameters.items()}

    def synchronize():
        if errors:
            raise errors.pop()

    with monkeypatch.context() as patch:
        patch.setattr(AdamW, "update", spoiling)
        patch.setattr(mx, "synchronize", synchronize)
        message = error_of(*job.flags(save_every=2))
    assert "were not saved. The checkpoint of step 2 is kept" in message and "--micro-batch-size 2" in message
    assert checkpoints(job.root / "run") == [2]
    assert_the_printed_command_finishes(message, job.root / "run", whole)


def test_a_rescue_that_fails_too_leaves_the_earlier_checkpoint_as_it_was(job, fail):
    folder = job.halted(3, save_every=2, keep_checkpoints=1)
    before = contents(folder / "checkpoints")
    fail(Stepper, "gradients", 2)
    fail(checkpoint_files, "write_tensors", 1, "[malloc] Unable to allocate 4096 bytes.")
    with pytest.raises(MlxMlmError, match=r"Saving step 3 failed too \(\[malloc.*The checkpoint of step 2 is kept"):
        mlx_mlm.train(output=folder, resume=True)
    assert contents(folder / "checkpoints") == before


@pytest.mark.parametrize(
    ("said", "remedy"),
    [
        (WATCHDOG, "AGX_RELAX"),
        (MEMORY, "not enough memory"),
        (FAILED + "Caused GPU Timeout Error (00000002:kIOGPUCommandBufferCallbackErrorTimeout).", "took too long"),
        (FAILED + "Discarded (victim of GPU error/recovery)", "try again"),
        ("[metal::malloc] Resource limit (499000) exceeded.", "A new process"),
        ("[metal::malloc] Attempting to allocate 9 bytes which is greater than the maximum allowed buffer size", "fit"),
        ("[metal::Device] Unable to build metal library from source\nline 1: Timeout", "could not build"),
        ("[metal::load_device] No Metal device available.", "sandbox"),
    ],
)
def test_other_commands_and_their_functions_name_the_remedy(tiny_bert, fail, said, remedy):
    fail(MaskedLM, "states", 1, said)
    message = error_of("fill-mask", "--model", tiny_bert, "The [MASK] sat.")
    assert remedy in message and said.splitlines()[0] in message and len(message.splitlines()) == 2
    fail(MaskedLM, "states", 1, said)
    with pytest.raises(MlxMlmError, match=remedy):
        mlx_mlm.score(["The cat sat."], model=tiny_bert)


def test_a_bug_is_not_taken_for_a_failure_of_the_gpu(job, fail):
    fail(Stepper, "gradients", 2, "[gather] something else")
    with pytest.raises(RuntimeError, match="something else"):
        job()
