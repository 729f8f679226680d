"""Adapt one model under every masking strategy and rate with the same budget, and score all on the same masks.

    python scripts/compare_masking.py --text answers.txt --mentions train.tsv --output comparison

--mentions is a CoNLL file with BIO tags, such as the training set of the NCBI disease corpus. Its mentions are the
glossary, except those written wholly in capitals: an uncased model cannot tell AS or ALL from the common words.

Each result is kept in --output, so the script goes on where it stopped. --at-most 0 writes only the glossary.
"""

import argparse
import itertools
import json
import re
import tempfile
from pathlib import Path

import mlx_mlm
from mlx_mlm.common.files import write_text
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.masking import MASKERS
from mlx_mlm.data.options import STRATEGIES, ReadOptions
from mlx_mlm.data.packing import pack
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.objectives.mlm import EVALUATION_RATE, MaskedLanguageModelling

RATES = (0.15, 0.4, 0.8)
LENGTH = 128
BUDGET = {"batch_size": 16, "max_seq_length": LENGTH, "learning_rate": 1e-3, "warmup": 0.1, "eval_every": 0}
TESTS = ("token", "word")


def mentions(path):
    found = []
    for line in path.read_text("utf-8").split("\n"):
        token, _, tag = line.strip().partition("\t")
        if tag.startswith("B"):
            found.append(token)
        elif tag.startswith("I") and found:
            found[-1] += " " + token
    return sorted({re.sub(r" ([-/']) ", r"\1", mention) for mention in found if not mention.isupper()})


def scores(model, text):
    """The loss on the held-out documents, at 15% of the tokens and at 15% in whole words."""
    pretrained = mlx_mlm.load(model)
    tokenizer = pretrained.tokenizer
    rows = pack(load_corpus([text], tokenizer, ReadOptions()).valid, tokenizer, LENGTH, "documents")
    objective, found = MaskedLanguageModelling(pretrained.model, tokenizer), {}
    for name in TESTS:
        objective.evaluation_masker = MASKERS[name](tokenizer, rate=EVALUATION_RATE)
        sums, counts = total_over(objective, rows)
        found[name] = objective.metrics(sums, counts) | {"targets": counts["mlm"]}
    return found


def adapted(args, masking, rate, seed):
    terms = {"terms": args.output / "glossary.txt"} if masking == "terms" else {}
    options = {"masking": masking, "mask_rate": rate, "seed": seed, "steps": args.steps, **terms, **BUDGET}
    with tempfile.TemporaryDirectory() as folder:
        result = mlx_mlm.train(args.text, model=args.model, output=folder, **options)
        return scores(folder, args.text) | {"tokens": result.tokens, "seconds": result.seconds}


def table(results):
    columns = list(itertools.product(TESTS, RATES))
    lines = [
        "| Trained with | " + " | ".join(f"{test} test, {rate:.0%}" for test, rate in columns) + " |",
        "|---" * (1 + len(columns)) + "|",
    ]
    for masking in STRATEGIES:
        losses = (results[f"{masking} {rate} 0"][test]["loss"] for test, rate in columns)
        lines.append(f"| `{masking}` | " + " | ".join(f"{loss:.3f}" for loss in losses) + " |")
    lines.append("")
    for label, key in (("Before training", "before"), ("token at 15% with seed 1", "token 0.15 1")):
        lines.append(f"{label}: " + ", ".join(f"{test} test {results[key][test]['loss']:.3f}" for test in TESTS))
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, help="the corpus")
    parser.add_argument("--mentions", type=Path, required=True, help="token, tab and BIO tag on each line")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the glossary and the results")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a Hub id, or a folder")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--at-most", type=int, help="stop after this many new results")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    write_text(args.output / "glossary.txt", "\n".join(mentions(args.mentions)) + "\n")

    path, given = args.output / "results.json", [args.text, str(args.mentions), args.model, args.steps]
    results = json.loads(path.read_text("utf-8")) if path.exists() else {"given": given}
    if results["given"] != given:
        parser.error(f"{path} holds results for {results['given']}. Choose another --output.")
    runs = [(), *itertools.product(STRATEGIES, RATES, [0]), ("token", 0.15, 1)]
    waiting = {key: run for run in runs if (key := " ".join(map(str, run)) or "before") not in results}
    for key in list(waiting)[: args.at_most]:
        run = waiting.pop(key)
        results[key] = adapted(args, *run) if run else scores(args.model, args.text)
        write_text(path, json.dumps(results, indent=1))
    print(f"Results still to come: {len(waiting)}." if waiting else table(results))


if __name__ == "__main__":
    main()
