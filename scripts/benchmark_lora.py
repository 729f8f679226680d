"""LoRA on ModernBERT-base at 512 tokens: its speed against full fine-tuning, and the peak memory of the command."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.workers import Worker
from bench.workloads import MODERNBERT, Workload, write_documents

GB = 2**30


def speed(args, folder):
    workload = Workload("LoRA", MODERNBERT, "medquad", args.rows, 512, full=True)
    text = folder / "text.txt"
    write_documents(workload, args.text, text)
    with Worker("ours", workload, text) as full, Worker("ours", workload, text, lora_rank=args.rank) as lora:
        rounds = [(full.measure(index), lora.measure(index)) for index in range(-1, args.rounds)][1:]
    for name, results in zip(("full", "LoRA"), zip(*rounds, strict=True), strict=True):
        rate = statistics.median(result["tokens"] / result["seconds"] for result in results)
        print(f"{name:<5} {rate:.0f} tokens/s, peak {results[-1]['memory'] / GB:.2f} GB")
    ratios = [first["seconds"] / second["seconds"] for first, second in rounds]
    print(f"LoRA is {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


def memory(args, folder):
    """The whole command: loading, evaluation, steps of the default batch, a checkpoint, merging and saving."""
    text = folder / "text.txt"
    text.write_text("\n".join(args.text.read_text(encoding="utf-8").split("\n")[:100]), encoding="utf-8")
    options = ["--model", MODERNBERT, "--data", text, "--output", folder / "run", "--steps", args.steps]
    options += ["--max-seq-length", 512, "--lora-rank", args.rank]
    options += ["--quantize", args.quantize] if args.quantize else []
    process = subprocess.Popen([sys.executable, "-m", "mlx_mlm", "train", *map(str, options)])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("The run failed.")
    print(f"Peak resident memory: {usage.ru_maxrss * (1 if sys.platform == 'darwin' else 1024) / GB:.2f} GB")
    for path in sorted((folder / "run").rglob("*.safetensors")):
        print(f"{path.stat().st_size / 2**20:6.1f} MB  {path.relative_to(folder)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("text", type=Path, help="real text, a document to a line")
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--rows", type=int, default=4, help="speed: rows in a step")
    parser.add_argument("--rounds", type=int, default=3, help="speed: interleaved rounds, after a warm-up")
    parser.add_argument("--steps", type=int, default=1, help="memory: steps in the run")
    parser.add_argument("--quantize", type=int, choices=[4, 8], help="memory: the bits of the base")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        {"speed": speed, "memory": memory}[args.measure](args, Path(folder))


if __name__ == "__main__":
    main()
