"""What the benchmarks share: a process for each side, rounds that take turns, and medians of ratios.

Both sides import this module, so it imports neither MLX nor PyTorch.
"""

import importlib
import io
import json
import os
import pickle
import resource
import runpy
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import click

BERT = "google-bert/bert-base-uncased"
BERT_CASED = "google-bert/bert-base-cased"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
FLAN_T5 = "google/flan-t5-small"
MODERNBERT = "answerdotai/ModernBERT-base"
T5 = "google-t5/t5-small"
TINY = "google/bert_uncased_L-2_H-128_A-2"

MB, GB = 2**20, 2**30
MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
COUNT = click.IntRange(1)

text_argument = click.argument("text", type=FILE)


def at_toy_size():
    """Under --toy the figures mean nothing, so the sides share this process where they can, to save imports."""
    return "MLX_MLM_TOY_BENCHMARKS" in os.environ


def rounds_option(default):
    return click.option("--rounds", type=COUNT, default=default, help="Rounds that are counted, after the warm-up.")


class Benchmark(click.Command):
    """A command whose repeatable options also take several values at once: ``--lengths 128 512``."""

    def parse_args(self, ctx, args):
        repeatable = {flag for option in self.params if option.multiple for flag in option.opts}
        words, flag = [], None
        for word in args:
            if word.startswith("--"):
                flag = word if word in repeatable else None
            elif flag and words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_args(ctx, words)


def benchmark(function):
    return click.command(cls=Benchmark, context_settings={"show_default": True})(function)


@dataclass
class Spread:
    median: float
    least: float
    most: float


def spread(values):
    values = [float(value) for value in values]
    return Spread(statistics.median(values), min(values), max(values))


def ratios(numerators, denominators):
    """The ratio of each round. The machine's speed drifts, and a ratio within one round cancels that."""
    return spread(top / bottom for top, bottom in zip(numerators, denominators, strict=True))


def interleaved(jobs, rounds, *, warm_ups=1, alternate=False):
    """Call each job once in every round, and return each job's results under its name.

    A job is given the number of the round, which is negative in a warm-up. ``alternate`` reverses every other round.
    """
    results = {name: [] for name in jobs}
    for index in range(-warm_ups, rounds):
        for name in reversed(jobs) if alternate and index % 2 else jobs:
            result = jobs[name](index)
            if index >= 0:
                results[name].append(result)
    return results


def seconds_of(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def resident_peak():
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would start from the size of the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def read_lines(path):
    lines = [line for line in Path(path).read_text(encoding="utf-8").split("\n") if line.strip()]
    if not lines:
        raise click.ClickException(f"{path} holds no text.")
    return lines


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def model_file(model, name):
    """A file of a model's folder, or of its repository on the Hub."""
    from huggingface_hub import hf_hub_download

    return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)


def run_python(*arguments, environment=None):
    """Run ``python ARGUMENTS``. Returns the seconds from start to exit, and the last line of its output."""
    arguments = [str(argument) for argument in arguments]
    began = time.perf_counter()
    if at_toy_size():
        output = _run_in_this_process(arguments)
    else:
        command = [sys.executable, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (environment or {}))
        if done.returncode:
            raise click.ClickException(done.stderr)
        output = done.stdout
    return time.perf_counter() - began, output.splitlines()[-1]


def _run_in_this_process(arguments):
    run, argv = (runpy.run_module, arguments[1:]) if arguments[0] == "-m" else (runpy.run_path, arguments)
    with patch("sys.argv", argv), redirect_stdout(io.StringIO()) as output, redirect_stderr(io.StringIO()) as errors:
        try:
            run(argv[0], run_name="__main__")
        except SystemExit as stop:
            if stop.code:
                raise click.ClickException(errors.getvalue()) from None
    return output.getvalue()


def run_json(*arguments, environment=None):
    seconds, line = run_python(*arguments, environment=environment)
    return seconds, json.loads(line)


def _build(name, arguments, options):
    module, _, kind = name.rpartition(".")
    return getattr(importlib.import_module(module), kind)(*arguments, **options)


@contextmanager
def worker(name, *arguments, environment=None, isolated=False, **options):
    """Build the class ``name`` in a process of its own, apart from the other side's threads, BLAS and memory.

    Yields an object with the same methods. ``isolated`` asks for a process even at toy size.
    """
    if at_toy_size() and not (isolated or environment):
        yield _build(name, arguments, options)
        return
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__], env=os.environ | (environment or {}), **pipes) as process:
        remote = _Remote(process)
        remote.ask(name, arguments, options)
        yield remote


class _Remote:
    def __init__(self, process):
        self.process = process

    def ask(self, *request):
        pickle.dump(request, self.process.stdin)
        self.process.stdin.flush()
        try:
            return pickle.load(self.process.stdout)
        except EOFError:
            raise click.ClickException(f"A benchmark process ended with status {self.process.wait()}.") from None

    def __getattr__(self, method):
        def call(*arguments):
            time.sleep(0 if at_toy_size() else 0.2)  # The other side's threads spin for a moment after their last op.
            return self.ask(method, arguments)

        return call


def _serve():
    requests, answers = sys.stdin.buffer, sys.stdout.buffer
    sys.stdout = sys.stderr
    side = _build(*pickle.load(requests))
    answer = None
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        if not requests.peek(1):
            return
        method, arguments = pickle.load(requests)
        answer = getattr(side, method)(*arguments)


if __name__ == "__main__":
    _serve()
