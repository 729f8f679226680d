"""The speed of the maskers, against transformers' collator and against a training step.

    python scripts/benchmark_masking.py --text notes.txt --terms glossary.txt

Against the collator: both get the same lists of 32 examples of 128 ids, and return padded NumPy or PyTorch arrays.
The collator is timed with and without a ready special_tokens_mask, and the ratio is to the faster of the two.
Against a step: the time to mask 32 packed rows of 128, over the time of a whole step with token masking.
Rounds are interleaved, and every figure is a median over them.
"""

import argparse
import functools
import itertools
import json
import statistics
import tempfile
import time
import warnings

import numpy as np

import mlx_mlm
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.masking import MASKERS, PmiMasker, TermMasker
from mlx_mlm.data.masking.phrases import find_collocations
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.packing import pack
from mlx_mlm.data.tokenizing import load_tokenizer

ROWS, LENGTH, BATCHES = 32, 128, 8


def interleaved(jobs, rounds):
    """For each job, a function and its batches, the milliseconds a batch took in each round but the first."""
    times = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, (function, batches) in jobs.items():
            started = time.perf_counter()
            for batch in batches:
                function(batch)
            times[name].append(1000 * (time.perf_counter() - started) / len(batches))
    return {name: np.array(values[1:]) for name, values in times.items()}


def median(values):
    return round(statistics.median(values), 2)


def against_collator(model, text, rounds):
    import transformers

    warnings.simplefilter("ignore")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    with open(text, encoding="utf-8") as lines:  # noqa: PTH123
        texts = list(itertools.islice((line for line in lines if len(line.split()) >= LENGTH), ROWS * BATCHES))
    encoded = tokenizer(
        texts, truncation=True, max_length=LENGTH, return_special_tokens_mask=True, return_offsets_mapping=True
    )

    def batches(*keys):
        examples = [{key: encoded[key][number] for key in ("input_ids", *keys)} for number in range(len(texts))]
        return [examples[first : first + ROWS] for first in range(0, len(examples), ROWS)]

    for name, needed in (("token", ()), ("word", ("offset_mapping",))):
        theirs = transformers.DataCollatorForLanguageModeling(tokenizer, whole_word_mask=name == "word")
        jobs = {
            "ours": (MASKERS[name](tokenizer).collate, batches()),
            "plain": (theirs, batches(*needed)),
            "helped": (theirs, batches(*needed, "special_tokens_mask")),
        }
        times = interleaved(jobs, rounds)
        best = min(times["plain"], times["helped"], key=median)
        yield {
            "masking": name,
            "ms": median(times["ours"]),
            "collator_ms": median(best),
            "times_as_fast": median(best / times["ours"]),
        }


def step_milliseconds(model, text):
    moments = []
    with tempfile.TemporaryDirectory() as folder:
        options = {"steps": 16, "batch_size": ROWS, "max_seq_length": LENGTH, "mask_rate": 0.15, "valid_fraction": 0}
        mlx_mlm.train(
            text, model=model, output=folder, callback=lambda _: moments.append(time.perf_counter()), **options
        )
    return median(1000 * np.diff(moments[3:]))


def against_step(model, text, terms, rounds):
    tokenizer, _ = load_tokenizer(model)
    documents = load_corpus([text], tokenizer, ReadOptions(), valid_fraction=0).train
    packed = pack(documents, tokenizer, LENGTH, "documents")
    batches = [packed.take(indices) for indices in np.resize(packed.order(0, 0), (BATCHES, ROWS))]
    started = time.perf_counter()
    collocations = find_collocations(tokenizer, documents)
    seconds = round(time.perf_counter() - started, 1)
    yield {"tokens": documents.tokens, "collocations": len(collocations), "mining_seconds": seconds}

    maskers = {name: MASKERS[name](tokenizer) for name in ("token", "word", "span", "ngram")}
    maskers |= {"pmi": PmiMasker(tokenizer, collocations), "terms": TermMasker(tokenizer, terms)}
    step = step_milliseconds(model, text)
    jobs = {name: (functools.partial(masker, seed=0), batches) for name, masker in maskers.items()}
    for name, times in interleaved(jobs, rounds).items():
        yield {"masking": name, "ms": median(times), "step_ms": step, "percent_of_step": median(100 * times / step)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", required=True, help="UTF-8 text with a document per line, some of 128 words or more")
    parser.add_argument("--terms", required=True, help="a glossary")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="a Hub id, or a folder")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for result in itertools.chain(
        against_step(args.model, args.text, args.terms, args.rounds),
        against_collator(args.model, args.text, args.rounds),
    ):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
