"""Real processes, really killed."""

import random
import signal
import time

import pytest

import mlx_mlm
from tests.support.checkpoints import copy, read_json
from tests.support.runs import Job, assert_same_weights, before_step, checkpoints, history


def kill_at(count, after=""):
    """A prelude that kills its process at that use of a file of the run, counting from the first named ``after``."""
    return f"""
import os, sys
left, armed, folder = {count}, False, sys.argv[sys.argv.index("--output") + 1]
def watch(event, arguments):
    global left, armed
    if event in ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"):
        path = str(arguments[0])
        armed = armed or (path.startswith(folder) and {after!r} in path)
        left -= armed and (path.startswith(folder) or event == "os.remove")
        if not left:
            os.kill(os.getpid(), 9)
sys.addaudithook(watch)
"""


def killed(process):
    _, errors = process.communicate(timeout=100)
    assert process.returncode == -signal.SIGKILL, errors
    assert "damaged" not in errors


@pytest.fixture(scope="module")
def job(tiny_bert, corpus, tmp_path_factory):
    return Job(tiny_bert, corpus, tmp_path_factory.mktemp("kills"), steps=16, dropout=0.1, eval_every=5, save_every=1)


@pytest.fixture(scope="module")
def whole(job):
    return job("whole").output


def test_a_run_killed_again_and_again_while_saving_ends_as_an_unbroken_one(job, whole):
    rng, folder, torn = random.Random(0), job.root / "saving", 0
    for _ in range(5):
        killed(job.spawn("saving", resume=True, prelude=kill_at(rng.randrange(1, 130), after=".step-")))
        torn += any((folder / "checkpoints").glob(".step-*"))
    assert torn and checkpoints(folder)
    job("saving", resume=True)
    assert_same_weights(folder, whole)
    assert history(folder) == history(whole)
    assert not list(folder.rglob("*.partial*"))


def test_so_does_one_killed_from_outside_at_any_moment(job, whole):
    rng = random.Random(1)
    for first, pause in ((2, 6), (7, 11), (12, 16)):  # However slow this process is, the run must not finish.
        process = job.spawn("outside", resume=True, log_every=1, prelude=before_step(pause, "signal.pause()"))
        next(line for line in process.stderr if line.startswith(f"Step {first}/"))
        time.sleep(rng.uniform(0, 0.04))
        process.kill()
        killed(process)
    folder = job("outside", resume=True).output
    assert_same_weights(folder, whole)
    assert history(folder) == history(whole)


def test_a_kill_during_overwrite_leaves_the_old_run_or_the_new_one_and_never_a_mixture(job, whole):
    options, rng, outcomes = {"steps": 3, "seed": 7}, random.Random(2), []
    new = job("new", **options).output
    for count in (2, rng.randrange(5, 12), rng.randrange(12, 25), rng.randrange(25, 40)):
        folder = copy(whole, job.root / f"overwritten-{count}")
        killed(job.spawn(folder.name, overwrite=True, prelude=kill_at(count, after=".run.partial"), **options))
        outcomes.append(new if read_json(folder / "run.json")["settings"]["seed"] == 7 else whole)
        mlx_mlm.train(output=folder, resume=True)
        assert_same_weights(folder, outcomes[-1])
        assert history(folder) == history(outcomes[-1])
    assert set(outcomes) == {whole, new}


def test_ctrl_c_saves_even_when_it_has_ended_the_reader_of_the_output(job):
    hang_up = "r, w = os.pipe(); os.dup2(w, 2); os.close(r); os.kill(os.getpid(), signal.SIGINT)"
    process = job.spawn("piped", save_every=0, log_every=1, prelude=before_step(3, hang_up))
    process.communicate(timeout=100)
    assert process.returncode != 0
    assert checkpoints(job.root / "piped") == [3]


def test_sigterm_is_answered_and_ends_with_its_own_status(job):
    process = job.spawn("ended", save_every=0, prelude=before_step(3, "os.kill(os.getpid(), signal.SIGTERM)"))
    output, errors = process.communicate(timeout=100)
    assert (process.returncode, output) == (128 + signal.SIGTERM, "")
    assert "Stopping after this step." in errors
    assert f"To go on: mlx-mlm train --output {job.root / 'ended'} --resume" in errors
    assert checkpoints(job.root / "ended") == [3]


def test_a_write_that_the_system_really_refuses_is_one_clear_message(job):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))"
    process = job.spawn("full", prelude=before_step(3, limit))
    _, errors = process.communicate(timeout=100)
    assert process.returncode == 1
    assert "Traceback" not in errors
    assert "The checkpoint of step 2 is kept." in errors
