#!/usr/bin/env python3
"""A step of span corruption against the same step in transformers on PyTorch: the same full rows and the same spans.

Both sides use float32, dropout, clipping and AdamW. Run it with nothing else going on.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from bench.workers import Worker
from bench.workloads import Workload, write_documents
from benchmark import comparison, interleaved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", required=True, help="a document on each line")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--length", type=int, default=128, help="tokens in a row, before spans are removed")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    title = f"{arguments.model}, {arguments.rows} full rows of {arguments.length}"
    workload = Workload(title, arguments.model, "text", arguments.rows, arguments.length, full=True)
    with tempfile.TemporaryDirectory() as folder:
        text, batches = Path(folder) / "text.txt", f"{folder}/batches.npz"
        write_documents(workload, arguments.text, text)
        with (
            Worker("t5_ours", workload, text, rounds=arguments.rounds, batches=batches) as ours,
            Worker("t5_peer", workload, text, batches=batches) as peer,
        ):
            results = interleaved([ours, peer], arguments.rounds)
    losses = [statistics.mean(result["loss"] for result in own) for own in results]
    print(f"{title}: sources of {ours.facts['source']} and targets of {ours.facts['target']} tokens")
    print(f"  Peer: {peer.facts}")
    print(f"  mlx-mlm: {comparison(*results)}")
    print(f"  Mean loss, with different dropout: {losses[0]:.3f} against {losses[1]:.3f}")


if __name__ == "__main__":
    main()
