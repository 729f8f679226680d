#!/usr/bin/env python3
"""The memory plan against what runs really take: each case is `mlx-mlm train --dry-run` in a process of its own."""

import argparse
import json
import subprocess
import sys

from bench.workloads import BERT, MODERNBERT, TINY

# Model, row length, rows in a step, and --max-memory.
CASES = [
    *[(TINY, length, 16, None) for length in (128, 256, 512)],
    *[(BERT, length, rows, None) for length, rows in ((128, 4), (256, 4), (512, 4))],
    *[(MODERNBERT, length, rows, None) for length, rows in ((128, 4), (512, 2), (2048, 1))],
    (BERT, 512, 6, "2.8GB"),
    (MODERNBERT, 2048, 1, "3.4GB"),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="a corpus")
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    arguments = parser.parse_args()
    for model, length, rows, limit in (CASES[index] for index in arguments.cases):
        command = [sys.executable, "-m", "mlx_mlm", "train", "--dry-run", "--json", "--data", arguments.data]
        command += ["--model", model, "--max-seq-length", str(length), "--batch-size", str(rows)]
        done = subprocess.run([*command, *(["--max-memory", limit] if limit else [])], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(done.stderr)
        result = json.loads(done.stdout)
        plan, measured = result["plan"], result["peak_memory"]
        print(
            f"{model}, {rows} x {length}{f' under {limit}' if limit else ''}: {plan['micro_batch_size']} at a time"
            f"{', checkpointing' * plan['checkpointing']}; predicted {plan['peak'] / 2**20:,.0f} MB, "
            f"measured {measured / 2**20:,.0f} MB, {plan['peak'] / measured - 1:+.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
