"""Each objective's tokens of text a second and peak memory, relative to plain masked language modelling.

Every run trains a new ModernBERT of one size with BERT's vocabulary, and masks 15%. Span corruption needs a T5, so it
has the T5 of that size, with T5's vocabulary. Each objective takes turns with plain MLM, in a process of its own.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from bench.workers import Worker
from bench.workloads import TINY, Workload

RUNS = {
    "nsp": {"sentence_task": "nsp"},
    "sop": {"sentence_task": "sop"},
    **{name: {"objective": name} for name in ("spanbert", "mae-lm", "exlm", "electra")},
    "span-corruption": {"objective": "span-corruption", "architecture": "t5", "tokenizer": "google-t5/t5-small"},
}
MB = 2**20


def speed(result):
    return result["tokens"] / result["seconds"]


def line(name, worker, results, baseline):
    ratios = [speed(own) / speed(plain) for own, plain in zip(results, baseline, strict=True)]
    memory = results[-1]["memory"]
    return (
        f"| {name} | {worker.facts['trained'] / 1e6:.1f}M | {statistics.median(map(speed, results)):,.0f} "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
        f"| {memory / MB:,.0f} MB | {memory / baseline[-1]['memory']:.2f} | {worker.facts['planned'] / MB:,.0f} MB |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="real text, a document of several sentences to a line")
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS), help="default: all")
    parser.add_argument("--size", default="small", help="as for --from-scratch")
    parser.add_argument("--rows", type=int, default=16, help="in a step")
    parser.add_argument("--length", type=int, default=128, help="of a row")
    parser.add_argument("--rounds", type=int, default=5, help="interleaved steps, after two to warm up")
    args = parser.parse_args()
    workload = Workload("Objectives", TINY, "medquad", args.rows, args.length)
    common = {"from_scratch": args.size, "architecture": "modernbert", "mask_rate": 0.15}
    with tempfile.TemporaryDirectory() as folder:
        text, lines = Path(folder) / "text.txt", args.text.read_text(encoding="utf-8").split("\n")
        text.write_text("\n".join(lines[:: max(1, len(lines) // 1000)]), encoding="utf-8")
        with Worker("objectives", workload, text, **common) as plain:
            print(f"{args.rows} rows of {args.length} tokens in float32, on {plain.facts['device']}\n")
            print("| Objective | Trained | Tokens/s | Relative (range) | Peak memory | Relative | Planned |")
            print("|---" * 7 + "|")
            baselines = []
            for name in args.only:
                with Worker("objectives", workload, text, **common | RUNS[name]) as worker:
                    rounds = [(worker.measure(index), plain.measure(index)) for index in range(-2, args.rounds)][2:]
                results, baseline = zip(*rounds, strict=True)
                baselines += baseline
                print(line(name, worker, results, baseline), flush=True)
            print(line("mlm", plain, baselines, baselines))


if __name__ == "__main__":
    main()
