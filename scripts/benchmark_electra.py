#!/usr/bin/env python3
"""An ELECTRA-small training step against transformers on PyTorch, in float32, by the method of benchmark.py.

Rows are full, so packing earns nothing here. Run it with nothing else going on.
"""

import argparse
import tempfile
from pathlib import Path

from bench.workers import Worker
from bench.workloads import BERT, Workload, write_documents
from benchmark import comparison, interleaved

WORKLOAD = Workload("ELECTRA-small, 16 full rows of 128", BERT, "medquad", 16, 128, full=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--medquad", required=True, help="MedQuAD's answers, one to a line")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--generator-size", type=float, default=0.25, choices=(0.25, 0.5, 1.0))
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.txt"
        write_documents(WORKLOAD, arguments.medquad, text)
        with (
            Worker("electra_ours", WORKLOAD, text, share=arguments.generator_size) as ours,
            Worker("electra_peer", WORKLOAD, text, share=arguments.generator_size) as peer,
        ):
            if ours.facts["trained"] != peer.facts["trained"]:
                raise SystemExit(f"The two sides train different models: {ours.facts} and {peer.facts}.")
            results = interleaved([ours, peer], arguments.rounds)
    print(f"{WORKLOAD.title}, generator of {arguments.generator_size:g} the width; {ours.facts['device']}")
    print(f"  Peer: {peer.facts}")
    print(f"  mlx-mlm: {comparison(*results)}")
    print("  Last loss: {:.2f} against {:.2f}".format(*(side[-1]["loss"] for side in results)))


if __name__ == "__main__":
    main()
