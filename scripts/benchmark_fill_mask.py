"""Time `mlx-mlm fill-mask` from process start to exit, against the transformers pipeline, on a cached model."""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

PIPELINE = """
import sys
from transformers import pipeline
fill = pipeline("fill-mask", model=sys.argv[1])
print([answer["token"] for answer in fill(sys.argv[2].replace("[MASK]", fill.tokenizer.mask_token))])
"""


def timed(command, **environment):
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, json.loads(done.stdout)


def spread(values):
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google-bert/bert-base-uncased")
    parser.add_argument("--text", default="The capital of France is [MASK].", help="with one mask")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    ours = [Path(sys.executable).with_name("mlx-mlm"), "fill-mask", "--json", "--model", args.model, args.text]
    theirs = [sys.executable, "-c", PIPELINE, args.model, args.text]

    pairs = []
    for _ in range(args.rounds + 1):  # the first round fills the caches and is not counted
        our_seconds, result = timed(ours)
        # Offline, so that the pipeline's time does not depend on the network.
        their_seconds, expected = timed(theirs, HF_HUB_OFFLINE="1")
        if (got := [fill["token_id"] for fill in result["masks"][0]]) != expected:
            sys.exit(f"The fills differ: {got} against {expected}.")
        pairs.append((our_seconds, their_seconds))
    del pairs[0]
    print(f"{args.model}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    print(f"Median and range of {args.rounds} interleaved rounds")
    print(f"mlx-mlm       {spread([pair[0] for pair in pairs])} s")
    print(f"transformers  {spread([pair[1] for pair in pairs])} s")
    print(f"ratio         {spread([pair[1] / pair[0] for pair in pairs])}")


if __name__ == "__main__":
    main()
