"""Small training runs, in this process or in one of their own, and what they leave behind."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

import mlx_mlm

SMALL = {"steps": 6, "batch_size": 4, "max_seq_length": 32, "learning_rate": 3e-3, "eval_every": 0}


class Halt(BaseException):
    """Ends a run with no chance to save."""


class Job:
    """One model and corpus, trained into folders under ``root``. An option of None is left at its default."""

    def __init__(self, model, data, root, task=None, **options):
        self.task = task  # of `finetune`; None for `train`
        self.root, self.options = root, SMALL | {"model": model, "data": data} | options

    def settings(self, name="run", **changes):
        chosen = self.options | {"output": self.root / name} | changes
        return {key: value for key, value in chosen.items() if value is not None}

    def __call__(self, name="run", **changes):
        settings = self.settings(name, **changes)
        return mlx_mlm.finetune(self.task, **settings) if self.task else mlx_mlm.train(**settings)

    def halted(self, step, name="run", **changes):
        """Lose the run just after ``step``, before any checkpoint of that step."""

        def halt(entry):
            if entry["step"] == step:
                raise Halt

        try:
            self(name, callback=halt, **changes)
        except Halt:
            return self.root / name
        raise AssertionError(f"The run ended before step {step}.")

    def flags(self, name="run", **changes):
        flags = ["finetune", self.task] if self.task else ["train"]
        for key, value in self.settings(name, **changes).items():
            flags += [f"--{key.replace('_', '-')}", *([] if value is True else [str(value)])]
        return flags

    def spawn(self, name="run", *, prelude="", env=None, **changes):
        """The command in a new process, after the Python statements of ``prelude``."""
        code = f"import mlx_mlm.cli\n{prelude}\nmlx_mlm.cli.main()"
        return subprocess.Popen(
            [sys.executable, "-c", code, *self.flags(name, **changes)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | (env or {}),
        )


def before_step(number, statement):
    """A prelude that runs ``statement`` within that step, before it is computed."""
    return f"""
import os, signal
from mlx_mlm.training.step import Stepper
def step(self, batch, rate, state, real=Stepper.__call__):
    if state.step + 1 == {number}:
        {statement}
    return real(self, batch, rate, state)
Stepper.__call__ = step
"""


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_weights(first, second, tolerance=0):
    """Bit for bit, except on a GPU, whose sums come in no fixed order."""
    from mlx_mlm.ops import device

    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys()
    for name, array in ours.items():
        assert np.abs(array - theirs[name]).max() <= max(tolerance, 1e-3 * device.on_gpu()), name


def metrics(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def column(folder, key):
    return [entry[key] for entry in metrics(folder) if key in entry]


def history(folder):
    """Each line's step, and whether it is an evaluation."""
    return [(entry["step"], "eval_loss" in entry) for entry in metrics(folder)]


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in (Path(folder) / "checkpoints").glob("step-*"))


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}
