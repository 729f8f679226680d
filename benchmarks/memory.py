"""The memory of whole runs."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import mlx_mlm

# isort: split
import click
import mlx.core as mx
from measuring import (
    BERT,
    COUNT,
    GB,
    MAXRSS_UNIT,
    MB,
    MODERNBERT,
    TINY,
    benchmark,
    read_lines,
    run_json,
    text_argument,
    write_lines,
)

# Model, row length, rows in a step, and --max-memory.
PLANS = [
    *[(TINY, length, 16, None) for length in (128, 256, 512)],
    *[(BERT, length, 4, None) for length in (128, 256, 512)],
    *[(MODERNBERT, length, rows, None) for length, rows in ((128, 4), (512, 2), (2048, 1))],
    (BERT, 512, 6, "2.8GB"),
    (MODERNBERT, 2048, 1, "3.4GB"),
]
SAMPLES = 100  # of the memory of a long run


@benchmark
@text_argument
@click.option("--cases", type=click.IntRange(0, len(PLANS) - 1), multiple=True, default=list(range(len(PLANS))))
def memory_plan(text, cases):
    """The memory plan against what runs really take. Each case is `mlx-mlm train --dry-run` in its own process."""
    for model, length, rows, limit in (PLANS[index] for index in cases):
        flags = ["--data", text, "--model", model, "--max-seq-length", length, "--batch-size", rows]
        flags += ["--max-memory", limit] if limit else []
        _, result = run_json("-m", "mlx_mlm", "train", "--dry-run", "--json", *flags)
        plan, measured = result["plan"], result["peak_memory"]
        yield {
            "case": f"{model}, {rows} rows of {length}" + (f", under {limit}" if limit else ""),
            "micro_batch_size": plan["micro_batch_size"],
            "checkpointing": plan["checkpointing"],
            "predicted_mb": plan["peak"] / MB,
            "measured_mb": measured / MB,
            "error": plan["peak"] / measured - 1,
        }


@benchmark
@text_argument
@click.option("--rank", type=COUNT, default=8)
@click.option("--steps", type=COUNT, default=1)
@click.option("--quantize", type=click.Choice(["4", "8"]), help="The bits of the base model.")
def lora_memory(text, rank, steps, quantize):
    """The peak of a whole LoRA command on ModernBERT-base: loading, evaluation, steps, a checkpoint and merging."""
    with tempfile.TemporaryDirectory() as folder:
        text, output = write_lines(Path(folder, "text.txt"), read_lines(text)[:100]), Path(folder, "run")
        flags = ["--model", MODERNBERT, "--data", text, "--output", output, "--steps", steps]
        flags += ["--max-seq-length", 512, "--lora-rank", rank]
        flags += ["--quantize", quantize] if quantize else []
        process = subprocess.Popen([sys.executable, "-m", "mlx_mlm", "train", *map(str, flags)], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise click.ClickException("The run failed.")
        files = sorted(output.rglob("*.safetensors"))
        yield {
            "case": f"rank {rank}" + (f", {quantize} bits" if quantize else ""),
            "peak_gb": usage.ru_maxrss * MAXRSS_UNIT / GB,
            "files_mb": {str(path.relative_to(output)): path.stat().st_size / MB for path in files},
        }


def _resident():
    """Bytes in memory now. The peak would hide a slow leak that stays below an early high."""
    statm = Path("/proc/self/statm")
    if statm.exists():
        return int(statm.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 1024 * int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(os.getpid())]))


def _tiny_model(folder):
    """Made in another process, so that PyTorch's memory is not counted."""
    code = "import sys; from tests.support.tiny import make_tiny; make_tiny('bert', sys.argv[1])"
    subprocess.run([sys.executable, "-c", code, folder], cwd=Path(__file__).parents[1], check=True)
    return folder


@benchmark
@text_argument
@click.option("--model", help="Default: the tests' tiny BERT.")
@click.option("--steps", type=click.IntRange(SAMPLES), default=5000)
@click.option("--batch-size", type=COUNT, default=2)
@click.option("--max-seq-length", type=COUNT, default=64)
@click.option("--most-growth", default=0.05, help="Fail above this share of the second tenth's memory.")
def long_run(text, model, steps, most_growth, **sizes):
    """Whether memory stays flat over a long run of small steps, with evaluations and checkpoints.

    The first tenth of the run compiles and fills caches, so growth is counted from the second.
    """
    tenths = [[] for _ in range(10)]

    def sample(entry):
        if "loss" in entry and entry["step"] % (steps // SAMPLES) == 0:
            tenths[(entry["step"] - 1) * 10 // steps].append((_resident(), mx.get_active_memory()))

    with tempfile.TemporaryDirectory() as folder:
        options = {"steps": steps, "eval_every": steps // 10, "save_every": steps // 10, "valid_fraction": 0.01}
        model = model or _tiny_model(Path(folder, "model"))
        result = mlx_mlm.train(text, model=model, output=Path(folder, "run"), callback=sample, **options, **sizes)
    resident, arrays = ([statistics.median(pair[side] for pair in tenth) / MB for tenth in tenths] for side in (0, 1))
    growth = max(each[-1] / each[1] - 1 for each in (resident, arrays))
    yield {
        "case": f"{result.steps:,} steps, by tenths",
        "resident_mb": resident,
        "mlx_arrays_mb": arrays,
        "growth": growth,
        "seconds": result.seconds,
    }
    if growth > most_growth:
        raise click.ClickException(f"Memory grew by {growth:.1%} from the second tenth to the last.")
