"""Time and memory of building a token store, against the bare ``tokenizers`` library.

    python scripts/benchmark_tokenize.py --text notes.txt --cases 100 1000 line:100

A case is a size in MB, made by repeating the lines of --text; ``line:`` joins them into one line. Each case runs in
a process of its own, in a temporary folder, which needs about twice the case's size on disk. The bare rate is that
of ``encode_batch_fast`` on lines already in memory, with its result thrown away, on a sample before and after.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tokenizers
from huggingface_hub import hf_hub_download

from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.packing import pack
from mlx_mlm.pretrained.tokenizer import Tokenizer

MB = 1_000_000


def load(path):
    backend = tokenizers.Tokenizer.from_file(path)
    angled = backend.token_to_id("<mask>") is not None
    return Tokenizer(backend, {f"{r}_token": f"<{r}>" if angled else f"[{r.upper()}]" for r in ("mask", "pad")})


def lines_of(text, size):
    """The lines of ``text``, over and over, numbered by pass so that none is a duplicate, up to ``size`` bytes."""
    lines = [line.strip() for line in text.read_text("utf-8").split("\n") if line.strip()]
    if not lines:
        sys.exit(f"{text} holds no text.")
    number = 0
    while size > 0:
        line = f"{number // len(lines)} {lines[number % len(lines)]}"
        size -= len(line.encode()) + 1
        number += 1
        yield line


def bare_rate(backend, sample):
    """MB/s, in batches of about a megabyte."""
    size = sum(len(line.encode()) + 1 for line in sample)
    step = max(1, len(sample) * MB // size)
    started = time.perf_counter()
    for first in range(0, len(sample), step):
        backend.encode_batch_fast(sample[first : first + step], add_special_tokens=False)
    return size / MB / (time.perf_counter() - started)


def measure(case, text, tokenizer_file, sample_mb):
    tokenizer = load(tokenizer_file)
    sample = list(lines_of(text, sample_mb * MB))
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MLX_MLM_CACHE"] = folder
        path = Path(folder) / "corpus.txt"
        end = " " if case.startswith("line:") else "\n"
        with path.open("w", encoding="utf-8") as handle:
            handle.writelines(line + end for line in lines_of(text, float(case.removeprefix("line:")) * MB))
        size = path.stat().st_size / MB

        rates = [bare_rate(tokenizer.backend, sample)]
        started = time.perf_counter()
        load_corpus([str(path)], tokenizer, ReadOptions(split_by="line"), valid_fraction=0)
        first = time.perf_counter() - started
        rates.append(bare_rate(tokenizer.backend, sample))

        started = time.perf_counter()
        documents = load_corpus([str(path)], tokenizer, ReadOptions(split_by="line")).train
        rows = pack(documents, tokenizer, 512, "documents")
        second = time.perf_counter() - started
    # The peak of resident memory, mapped pages included, is an upper bound on the heap.
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "case": case,
        "tokens": documents.tokens,
        "seconds": round(first, 2),
        "mb_per_second": round(size / first, 2),
        "bare_mb_per_second": [round(rate, 2) for rate in rates],
        "share_of_bare": round(size / first / statistics.harmonic_mean(rates), 2),
        "reopen_split_and_pack_seconds": round(second, 2),
        "fill": round(rows.fill, 4),
        "peak_mb": round(peak / MB),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", type=Path, required=True, help="UTF-8 text with a document per line")
    parser.add_argument("--model", default="answerdotai/ModernBERT-base", help="a Hub id, or a folder")
    parser.add_argument("--cases", nargs="+", default=["100", "1000", "line:100"])
    parser.add_argument("--sample", type=float, default=10, help="MB on which the bare rate is measured, twice")
    args = parser.parse_args()
    local = Path(args.model) / "tokenizer.json"
    tokenizer_file = str(local) if local.exists() else hf_hub_download(args.model, "tokenizer.json")
    for case in args.cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(measure, case, args.text, tokenizer_file, args.sample).result()
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
