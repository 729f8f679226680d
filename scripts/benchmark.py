#!/usr/bin/env python3
"""Speed and memory against transformers on PyTorch, in float32. docs/performance.md gives the method.

On a Mac, MLX uses the GPU and PyTorch uses MPS. Run it with nothing else going on.
"""

import argparse
import dataclasses
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

from bench.workers import Worker
from bench.workloads import ABLATION, WORKLOADS, write_documents

PARTS = [*WORKLOADS, "ablation", "long"]
# What is off on both sides, and then what is off on one. A GPU has no native kernels, so block attention is
# compared with dense attention where both are plain MLX.
ABLATIONS = [((), name) for name in ("packing", "targets-only last layer", "fused loss", "native kernels")]
ABLATIONS += [(("native kernels",), "block attention")]
BEST_RATES = {}  # of one large product so far, in each environment


def interleaved(workers, rounds):
    """For each worker, a measurement from each round."""
    for worker in workers:
        first = worker.measure(-1)
        if worker.facts["device"] == "mps":  # It compiles for each shape.
            for index in range(rounds):
                worker.measure(index)
        elif first["seconds"] < 5:
            worker.measure(-1)
    results = [[] for _ in workers]
    for index in range(rounds):
        for place in range(len(workers))[:: -1 if index % 2 else 1]:
            results[place].append(workers[place].measure(index))
    return results


def rates(results):
    return [result["tokens"] / result["seconds"] for result in results]


def comparison(ours, other):
    ratios = [a / b for a, b in zip(rates(ours), rates(other), strict=True)]
    mine, theirs = ours[-1]["memory"], other[-1]["memory"]
    speeds = [share(results, "tokens", "seconds") for results in (ours, other)]
    return (
        f"{statistics.median(ratios):.2f} x ({min(ratios):.2f} to {max(ratios):.2f}); "
        f"in all {speeds[0] / speeds[1]:.2f} x ({speeds[0]:,.0f} against {speeds[1]:,.0f} tokens/s); "
        f"memory {mine / theirs:.2f} ({mine / 2**30:.2f} against {theirs / 2**30:.2f} GB)"
    )


def share(results, part, whole):
    return sum(result[part] for result in results) / sum(result[whole] for result in results)


def against_peer(workload, text, arguments):
    environments = {"": {}} | {f" with {item}": dict([item.split("=", 1)]) for item in arguments.also}
    with ExitStack() as stack:
        ours = [stack.enter_context(Worker("ours", workload, text, env)) for env in environments.values()]
        for grouped in (False,) if workload.full else (False, True):
            with Worker("peer", workload, text, rounds=arguments.rounds, grouped=grouped) as peer:
                *results, theirs = interleaved([*ours, peer], arguments.rounds)
            kind = "length-grouped" if grouped else "full" if workload.full else "padded"
            print(f"  Peer: {kind} batches, {share(theirs, 'tokens', 'slots'):.0%} real tokens; {peer.facts}")
            for label, worker, own in zip(environments, ours, results, strict=True):
                peak = BEST_RATES[label] = max(BEST_RATES.get(label, 0), *(result["product_rate"] for result in own))
                useful = share(own, "flops", "seconds")
                print(f"    mlx-mlm{label}: {comparison(own, theirs)}")
                print(
                    f"      useful GFLOP/s: {useful / 1e9:.0f}, {useful / peak:.0%} of {peak / 1e9:.0f}; "
                    f"preparing batches: {share(own, 'preparing', 'seconds'):.2%}; {worker.facts['device']}",
                    flush=True,
                )


def ablation(workload, text, arguments):
    for base, name in ABLATIONS:
        sides = [workload, workload]
        if name == "packing":  # Rows as long as the longest answers, and about as many answers a step on each side.
            sides = [dataclasses.replace(workload, rows=rows, length=512) for rows in (2, 4)]
        with (
            Worker("ours", sides[0], text, without=base) as on,
            Worker("ours", sides[1], text, without=[*base, name]) as off,
        ):
            result = comparison(*interleaved([on, off], arguments.rounds))
        print(f"  {name}{', in plain MLX' if base else ''}, on against off: {result}", flush=True)


def long_rows(workload, text, _arguments):
    for length in (2048, 4096, 8192):
        with Worker("ours", dataclasses.replace(workload, length=length), text, grad_checkpoint=True) as worker:
            result = worker.measure(0)
        working = result["memory"] - worker.facts["resting"]
        print(
            f"  {length:,} tokens: {result['memory'] / 2**30:.2f} GB resident; {working / 2**30:.2f} GB of "
            f"activations and gradients; {result['seconds']:.0f} s",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chemprot", required=True, help="ChemProt's train.txt: JSON Lines with a text field")
    parser.add_argument("--medquad", required=True, help="MedQuAD's answers, one to a line")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--also",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="also run our side with this in its environment",
    )
    arguments = parser.parse_args()
    long = dataclasses.replace(WORKLOADS["modernbert-2048"], title="ModernBERT-base, one row, --grad-checkpoint")
    parts = {name: (against_peer, workload) for name, workload in WORKLOADS.items()}
    parts |= {"ablation": (ablation, ABLATION), "long": (long_rows, long)}
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.only:
            measure, workload = parts[name]
            text = Path(folder) / f"{name}.txt"
            write_documents(workload, getattr(arguments, workload.corpus), text)
            print(workload.title, flush=True)
            measure(workload, text, arguments)


if __name__ == "__main__":
    main()
