#!/usr/bin/env python3
"""Each fine-tuning task against the same recipe on PyTorch: the test score, and the time. See docs/finetuning.md.

DATA has a folder for each data set, with its files as published. Run it with nothing else going on.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MODEL = "google/bert_uncased_L-2_H-128_A-2"


class Task(NamedTuple):
    train: str
    test: str
    metrics: tuple[str, ...]
    epochs: int = 3
    learning_rate: float = 3e-4
    batch_size: int = 32
    max_seq_length: int = 128


TASKS = {
    "classify": Task("chemprot/train.txt", "chemprot/test.txt", ("accuracy", "macro_f1"), learning_rate=5e-4),
    "ner": Task("ncbi-disease/train.tsv", "ncbi-disease/test.tsv", ("f1",), learning_rate=5e-4, max_seq_length=256),
    "embed": Task("stsb/stsb-en-train.csv", "stsb/stsb-en-test.csv", ("spearman",)),
    "rerank": Task("trecqa/train.csv", "trecqa/test.csv", ("mrr", "map"), epochs=2),
}


def timed(command):
    """What a command prints as JSON, with the time of its whole process."""
    began = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1]) | {"whole": time.perf_counter() - began}


def both_sides(name, arguments, seed):
    task = TASKS[name]
    flags = [name, "--model", arguments.model, "--seed", seed]
    flags += ["--data", arguments.data / task.train, "--valid-data", arguments.data / task.test]
    for setting in ("epochs", "learning_rate", "batch_size", "max_seq_length"):
        flags += [f"--{setting.replace('_', '-')}", getattr(task, setting)]
    with tempfile.TemporaryDirectory() as folder:
        commands = {
            "mlx-mlm": ["-m", "mlx_mlm", "finetune", *flags, "--output", f"{folder}/ours", "--eval-every", 0, "--json"],
            "peer": [Path(__file__).parent / "bench" / "finetune_peer.py", *flags, "--output", f"{folder}/peer"],
        }
        return {side: timed(commands[side]) for side in list(commands)[:: -1 if seed % 2 else 1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    for name in arguments.tasks:
        runs = [both_sides(name, arguments, seed) for seed in arguments.seeds]
        print(name)
        for metric in TASKS[name].metrics:
            for side in ("mlx-mlm", "peer"):
                scores = [100 * run[side][metric] for run in runs]
                print(f"  {metric}, {side}: {statistics.mean(scores):.1f} ({', '.join(f'{s:.1f}' for s in scores)})")
        for part, words in (("seconds", "the steps"), ("whole", "the whole command")):
            ratios = [run["peer"][part] / run["mlx-mlm"][part] for run in runs]
            ours, theirs = (statistics.median(run[side][part] for run in runs) for side in ("mlx-mlm", "peer"))
            print(
                f"  {words}: {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f}); "
                f"{ours:.1f} s against {theirs:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
