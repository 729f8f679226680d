#!/usr/bin/env python3
"""Run a benchmark of mlx-mlm. docs/performance.md gives the methods, the data and the results.

`run.py NAME --help` lists the options of one benchmark. Keep the machine otherwise idle while it runs.
"""

import argparse
import importlib
import json
import os
import platform
import shlex
import sys
from contextlib import nullcontext

import click
import toy
from measuring import Spread

import mlx_mlm

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime would report its use to Microsoft.

# Name: its module, and its arguments under --toy. A module is imported only when it is needed.
BENCHMARKS = {
    "steps": ("steps", "--chemprot chemprot/train.txt --medquad text.txt --only bert-chemprot evaluation tiny-128"),
    "product-share": ("steps", "--chemprot chemprot/train.txt --medquad text.txt --only bert-chemprot"),
    "bfloat16": ("steps", "--chemprot chemprot/train.txt --medquad text.txt --only bert-chemprot"),
    "whole-run": ("steps", "--chemprot chemprot/train.txt --medquad text.txt --only bert-chemprot --tokens 1"),
    "savings": ("steps", "text.txt"),
    "long-rows": ("steps", "text.txt --lengths 1024"),
    "deberta": ("steps", "text.txt --lengths 128"),
    "electra": ("steps", "text.txt --rows 2"),
    "t5": ("steps", "text.txt --rows 2 --length 64"),
    "xlnet": ("permuting", "text.txt --lengths 64"),
    "bart": ("infilling", "chemprot/train.txt"),
    "patterns": ("patterns", "chemprot/train.txt --only causal-full unilm diffusion"),
    "mobilebert": ("compact", "text.txt --rows 2"),
    "distil-steps": ("compact", "chemprot/train.txt"),
    "lora": ("steps", "text.txt --rows 1"),
    "objectives": ("steps", "text.txt --size tiny --rows 2 --length 64"),
    "ops": ("single_ops", "--targets 64 --lengths 512"),
    "graph": ("graph.command", "bert --path kernels --kinds --top 1"),
    "memory-plan": ("memory", "text.txt --cases 0"),
    "lora-memory": ("memory", "text.txt --quantize 8"),
    "long-run": ("memory", "text.txt --model google-bert/bert-base-uncased --steps 100 --most-growth 1"),
    "fill-mask": ("inference", ""),
    "generate": ("generating", "text.txt --length 8 --tokens 4"),
    "embed": ("embedding", "text.txt --texts 4 --batch-sizes 4 --peers float32 int8"),
    "one-text": ("embedding", "text.txt --texts 4"),
    "serve": ("serving", "text.txt --model google-bert/bert-base-uncased --requests 64"),
    "search": ("searching", "--passages 300 --queries 2 --kinds topics"),
    "score": ("inference", "pairs.jsonl --sentences 4"),
    "quantized-quality": ("inference", "text.txt --words 200"),
    "quantized-speed": ("inference", "text.txt --words 50 --forms 8bit"),
    "export": ("exports", "text.txt --masks 20"),
    "tokenize": ("text", "text.txt --cases 0.1 line:0.1 --sample 0.05"),
    "documents": ("documents", "--files 16"),
    "duplicates": ("curating", "text.txt --megabytes 0.1"),
    "select": ("curating", "text.txt --like terms.txt --megabytes 0.1"),
    "masking-speed": ("text", "text.txt --terms terms.txt"),
    "masking-quality": ("quality", "text.txt --mentions ncbi-disease/train.tsv --output comparison --steps 1"),
    "finetune": ("quality", ". --seeds 0"),
    "search-tuning": ("search_tuning", "squad.json --model google-bert/bert-base-uncased --seeds 1"),
    "defaults": ("learning", "text.txt --held-out terms.txt --time 3s --seeds 1"),
    "time-to-loss": ("learning", "text.txt --held-out terms.txt --first-tokens 512 --most-tokens 512"),
    "adapting": ("learning", ". --epochs 1 --shares 1 --seeds 2"),
    "pretraining": (
        "pretraining",
        "text.txt --classify chemprot/train.txt chemprot/test.txt --time 3s --epochs 0.5 --seeds 2",
    ),
    "distil": (
        "small_models",
        "marked --seeds 1 --steps 2 --cases unlabelled --teacher-model google-bert/bert-base-uncased",
    ),
    "distil-encoder": ("compact", "text.txt ncbi-disease --seeds 1 --time 3s --tuning-steps 1 --methods minilm"),
    "few-labels": (
        "small_models",
        ". --sets topics --first-topic 0 --seeds 1 --steps 1 --model google-bert/bert-base-uncased "
        "--zero-shot-models google-bert/bert-base-uncased",
    ),
    "transformers-loss": ("quality", "google-bert/bert-base-uncased --data terms.txt"),
    "unigram-entropy": ("quality", "finished-run"),
}


def command_of(name):
    module = importlib.import_module(BENCHMARKS[name][0])
    return getattr(module, name.replace("-", "_"))


def formatted(value):
    if isinstance(value, Spread):
        return f"{formatted(value.median)} ({formatted(value.least)} to {formatted(value.most)})"
    if isinstance(value, dict):
        return ", ".join(f"{key} {formatted(each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(formatted, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return str(value)


def table(results):
    """A result is a dictionary of figures, and its "case" says what was measured."""
    for result in results:
        yield result.pop("case")
        for key, value in result.items():
            yield f"  {key.replace('_', ' '):<30} {formatted(value)}"


def run(name, arguments, *, as_json, defaults=None):
    """A benchmark is a click command that yields its results. It may have a ``table`` function of its own."""
    command = command_of(name)
    results = command.main(arguments, f"run.py {name}", standalone_mode=False, default_map=defaults)
    if isinstance(results, int):  # It printed its help.
        return
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    if core := os.environ.get("OPENBLAS_CORETYPE"):
        machine += f", OPENBLAS_CORETYPE={core}"
    if as_json:
        whole = {"benchmark": name, "arguments": arguments, "machine": machine, "results": list(results)}
        print(json.dumps(whole, default=vars), flush=True)
        return
    print(f"# {name}, on {machine}", flush=True)
    for line in getattr(command, "table", table)(results):
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, add_help=False, allow_abbrev=False)
    parser.add_argument("name", nargs="?", choices=BENCHMARKS, metavar="NAME", help=", ".join(BENCHMARKS))
    parser.add_argument("--json", action="store_true", help="print one line of JSON for each benchmark")
    parser.add_argument("--toy", action="store_true", help="use tiny made-up models and text; with no NAME, run all")
    options, arguments = parser.parse_known_args()
    if options.name is None and (arguments or not options.toy):
        parser.print_help()
        sys.exit(0 if arguments in (["--help"], ["-h"]) else 2)
    try:
        with toy.made_up_files() if options.toy else nullcontext():
            for name in [options.name] if options.name else BENCHMARKS:
                if options.toy:
                    run(
                        name, shlex.split(BENCHMARKS[name][1]) + arguments, as_json=options.json, defaults={"rounds": 1}
                    )
                else:
                    run(name, arguments, as_json=options.json)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except mlx_mlm.MlxMlmError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
