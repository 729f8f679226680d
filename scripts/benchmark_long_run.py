"""Whether memory stays flat over a long run of small steps.

    python scripts/benchmark_long_run.py --data notes.txt --steps 5000

It calls the ordinary ``train``, with evaluations and checkpoints, and prints the memory of each tenth of the run.
The first tenth compiles and fills caches, so growth is counted from the second. It fails above --most-growth.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx_mlm

MB = 2**20
SAMPLES = 100


def resident():
    """Bytes in memory now. The peak would hide a slow leak beneath an early high."""
    statm = Path("/proc/self/statm")
    if statm.exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def tiny_model(folder):
    """Made in another process, so that PyTorch's memory is not counted."""
    code = "import sys; from tests.support.tiny import make_tiny; make_tiny('bert', sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, folder], cwd=Path(__file__).parent.parent, check=True)
    return folder


def main():
    import mlx.core as mx

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", help="default: the tests' tiny BERT, which needs the test extra")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--max-seq-length", type=int, default=64)
    parser.add_argument("--most-growth", type=float, default=0.05, help="as a share of the second tenth's memory")
    options = vars(parser.parse_args())
    most_growth, steps = options.pop("most_growth"), options["steps"]
    if steps < SAMPLES:
        parser.error(f"--steps must be at least {SAMPLES}")

    tenths = [[] for _ in range(10)]

    def sample(entry):
        if "loss" in entry and entry["step"] % (steps // SAMPLES) == 0:
            tenths[(entry["step"] - 1) * 10 // steps].append((resident(), mx.get_active_memory()))

    with tempfile.TemporaryDirectory() as folder:
        options["model"] = options["model"] or tiny_model(Path(folder) / "model")
        pauses = {"eval_every": steps // 10, "save_every": steps // 10, "valid_fraction": 0.01}
        result = mlx_mlm.train(output=Path(folder) / "run", callback=sample, **pauses, **options)

    medians = [[statistics.median(values) / MB for values in zip(*tenth, strict=True)] for tenth in tenths]
    print("to step  resident MB  MLX arrays MB")
    for number, (process, arrays) in enumerate(medians, 1):
        print(f"{number * steps // 10:7,}  {process:11.1f}  {arrays:13.1f}")
    growth = max(last / second - 1 for last, second in zip(medians[-1], medians[1], strict=True))
    print(f"{result.steps:,} steps in {result.seconds:.0f} s. Growth from the second tenth to the last: {growth:+.1%}")
    sys.exit(growth > most_growth)


if __name__ == "__main__":
    main()
