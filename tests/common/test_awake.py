"""A stand-in for caffeinate, on a machine that claims to be a Mac."""

import os
import platform
import subprocess

import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from mlx_mlm.models.layers import MaskedLM
from tests.support.runs import Job


@pytest.fixture
def job(tiny_bert, corpus, tmp_path):
    return Job(tiny_bert, corpus, tmp_path, steps=2, valid_fraction=0)


@pytest.fixture
def started(tmp_path, monkeypatch):
    """Every caffeinate process that has been started."""
    program, processes = tmp_path / "bin" / "caffeinate", []
    program.parent.mkdir()
    program.write_text("#!/bin/sh\nexec sleep 60\n")
    program.chmod(0o755)

    class Noted(subprocess.Popen):
        def __init__(self, arguments, **options):
            super().__init__(arguments, **options)
            if arguments[0] == "caffeinate":
                processes.append(self)

    monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(subprocess, "Popen", Noted)
    return processes


def running(processes):
    return [process.args for process in processes if process.poll() is None]


def test_train_keeps_the_mac_awake_until_it_ends_however_it_ends(job, started):
    seen = []
    job(callback=lambda _: seen.append(running(started)))
    assert seen == [[["caffeinate", "-i", "-w", str(os.getpid())]]] * 2
    job.halted(1, "halted")
    assert len(started) == 2 and not running(started)


@pytest.mark.parametrize("command", ["train", "score"])
def test_a_command_keeps_the_mac_awake_with_one_process(job, tiny_bert, started, monkeypatch, command):
    seen, real = set(), MaskedLM.states
    monkeypatch.setattr(MaskedLM, "states", lambda *given: seen.add(len(running(started))) or real(*given))
    flags = job.flags() if command == "train" else ["score", "--model", str(tiny_bert), "The cat sat."]
    assert CliRunner().invoke(main, flags).exit_code == 0
    assert seen == {1} and not running(started)


def test_another_system_starts_nothing(job, started, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    job()
    assert not started


def test_without_caffeinate_a_command_warns_and_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setenv("PATH", str(tmp_path))
    done = CliRunner().invoke(main, ["score", "--help"])
    assert done.exit_code == 0 and "This Mac may sleep" in done.stderr
