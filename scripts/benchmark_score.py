"""Pseudo-log-likelihood against minicons (`pip install minicons`): the same model, sentences and scores.

A round's sentences are neighbours in order of length, so minicons pads next to nothing. They are the first texts of
different pairs, so mlx-mlm gains nothing from the copies that a pair shares.
"""

import argparse
import multiprocessing
import os
import platform
import random
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache

METRICS = {"pll": "original", "pll-word-l2r": "within_word_l2r"}
TOLERANCE = 0.01  # of a sentence's score


@cache
def our_model(name):
    import mlx_mlm

    return mlx_mlm.load(name)


@cache
def their_model(name):
    import torch
    from minicons.scorer import MaskedLMScorer

    scorer = MaskedLMScorer(name, "mps" if torch.backends.mps.is_available() else "cpu")
    scorer.tokenizer.batch_encode_plus = scorer.tokenizer  # minicons calls it by a name that transformers 5 dropped
    return scorer


def ours(args, sentences):
    from mlx_mlm.inference.score import score

    return [result.score for result in score(sentences, model=our_model(args.model), method=args.method)]


def theirs(args, sentences, size):
    scorer, options = (
        their_model(args.model),
        {"reduction": lambda x: x.sum().item(), "PLL_metric": METRICS[args.method]},
    )
    batches = (sentences[first : first + size] for first in range(0, len(sentences), size))
    return [score for batch in batches for score in scorer.sequence_score(batch, **options)]


def draw(args):
    """For each round, its sentences and their mean number of tokens. The rounds lie at even quantiles of length."""
    from mlx_mlm.data.minimal_pairs import read_pairs

    sentences = sorted({pair.first for pair in read_pairs([args.pairs])})
    random.Random(0).shuffle(sentences)
    backend = our_model(args.model).tokenizer.backend
    lengths = {text: len(backend.encode(text, add_special_tokens=False)) for text in sentences}
    sentences.sort(key=lengths.get)
    spare = max(0, len(sentences) - args.sentences)
    rounds = [sentences[int(spare * (n + 0.5) / args.rounds) :][: args.sentences] for n in range(args.rounds)]
    return [(texts, statistics.mean(map(lengths.get, texts))) for texts in rounds]


def timed(function, *arguments):
    time.sleep(0.2)  # The other side's threads spin for a moment after their last op.
    began = time.perf_counter()
    scores = function(*arguments)
    return time.perf_counter() - began, scores


def measure(args, our_side, their_side):
    rounds = our_side.submit(draw, args).result()
    middle, _ = rounds[len(rounds) // 2]
    our_side.submit(ours, args, middle).result()
    their_side.submit(theirs, args, middle[:4], 4).result()
    size = args.batch_sizes[0]
    if len(args.batch_sizes) > 1:
        tried = {size: their_side.submit(timed, theirs, args, middle, size).result()[0] for size in args.batch_sizes}
        print("minicons by batch size:", ", ".join(f"{size}: {seconds:.2f} s" for size, seconds in tried.items()))
        size = min(tried, key=tried.get)

    print(f"Tokens  mlx-mlm  minicons  Ratio  Difference   (sentences a second; minicons in batches of {size})")
    ratios = []
    for sentences, length in rounds:
        our_seconds, found = our_side.submit(timed, ours, args, sentences).result()
        their_seconds, expected = their_side.submit(timed, theirs, args, sentences, size).result()
        difference = max(abs(one - other) for one, other in zip(found, expected, strict=True))
        if not difference <= TOLERANCE:
            sys.exit(f"The scores differ by {difference}, so the times cannot be compared.")
        ratios.append(their_seconds / our_seconds)
        rates = f"{len(sentences) / our_seconds:8.2f} {len(sentences) / their_seconds:9.2f}"
        print(f"{length:6.1f} {rates} {ratios[-1]:6.2f} {difference:11.5f}", flush=True)
    print(f"mlx-mlm is {statistics.median(ratios):.2f} times as fast ({min(ratios):.2f} to {max(ratios):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", help="a file of minimal pairs, such as BLiMP.zip")
    parser.add_argument("--model", default="google-bert/bert-base-cased")
    parser.add_argument("--method", choices=METRICS, default="pll")
    parser.add_argument("--sentences", type=int, default=32, help="in a round")
    parser.add_argument("--rounds", type=int, default=5, help="interleaved, after a warm-up")
    parser.add_argument(
        "--batch-sizes", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32], help="minicons gets its best"
    )
    args = parser.parse_args()
    core = os.environ.get("OPENBLAS_CORETYPE", "unset")
    print(f"{args.model}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores, OPENBLAS_CORETYPE {core}")
    # A process for each side, so that neither library's threads or BLAS affect the other.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as our_side, ProcessPoolExecutor(1, context) as their_side:
        measure(args, our_side, their_side)


if __name__ == "__main__":
    main()
