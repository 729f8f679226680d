"""The speed of tokenizing and of masking."""

import functools
import itertools
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import click
import numpy as np
import tokenizers
from measuring import (
    FILE,
    MODERNBERT,
    TINY,
    benchmark,
    interleaved,
    model_file,
    ratios,
    read_lines,
    resident_peak,
    rounds_option,
    seconds_of,
    spread,
    text_argument,
    worker,
)

import mlx_mlm
from mlx_mlm import masking
from mlx_mlm.data.corpus import load_corpus
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.packing import pack
from mlx_mlm.data.tokenizing import load_tokenizer
from mlx_mlm.pretrained.tokenizer import Tokenizer

MEGABYTE = 1_000_000
ROWS, LENGTH, BATCHES = 32, 128, 8
MASKERS = {
    "token": masking.TokenMasker,
    "word": masking.WordMasker,
    "span": masking.SpanMasker,
    "ngram": masking.NgramMasker,
}


def repeated(text, megabytes):
    """The lines of ``text`` over and over, up to this size. Each has the number of its pass, so none is a duplicate."""
    lines, left = [line.strip() for line in read_lines(text)], megabytes * MEGABYTE
    for number in itertools.count():
        if left <= 0:
            return
        line = f"{number // len(lines)} {lines[number % len(lines)]}"
        left -= len(line.encode()) + 1
        yield line


class TokenStore:
    """One case of the tokenize benchmark."""

    def __init__(self, tokenizer_file):
        backend = tokenizers.Tokenizer.from_file(tokenizer_file)
        angled = backend.token_to_id("<mask>") is not None
        specials = {f"{role}_token": f"<{role}>" if angled else f"[{role.upper()}]" for role in ("mask", "pad")}
        self.tokenizer = Tokenizer(backend, specials)

    def bare_rate(self, sample):
        """MB/s, in batches of about a megabyte."""
        size = sum(len(line.encode()) + 1 for line in sample)
        step = max(1, len(sample) * MEGABYTE // size)
        began = time.perf_counter()
        for first in range(0, len(sample), step):
            self.tokenizer.backend.encode_batch_fast(sample[first : first + step], add_special_tokens=False)
        return size / MEGABYTE / (time.perf_counter() - began)

    def measure(self, case, text, path, sample_size):
        sample, options = list(repeated(text, sample_size)), ReadOptions(split_by="line")
        end = " " if case.startswith("line:") else "\n"
        with path.open("w", encoding="utf-8") as file:
            file.writelines(line + end for line in repeated(text, float(case.removeprefix("line:"))))

        bare_rates = [self.bare_rate(sample)]
        seconds = seconds_of(load_corpus, [str(path)], self.tokenizer, options, valid_fraction=0, near_copies=False)
        bare_rates.append(self.bare_rate(sample))

        began = time.perf_counter()
        documents = load_corpus([str(path)], self.tokenizer, options, near_copies=False).train
        rows = pack(documents, self.tokenizer, 512, "documents")
        reopening = time.perf_counter() - began
        rate = path.stat().st_size / MEGABYTE / seconds
        return {
            "case": f"{case} MB",
            "tokens": documents.tokens,
            "seconds": seconds,
            "mb_per_second": rate,
            "bare_mb_per_second": bare_rates,
            "share_of_bare": rate / statistics.harmonic_mean(bare_rates),
            "reopen_split_and_pack_seconds": reopening,
            "fill": float(rows.fill),
            "peak_mb": resident_peak() / MEGABYTE,  # Mapped pages are included, so this is an upper bound on the heap.
        }


@benchmark
@text_argument
@click.option("--model", default=MODERNBERT)
@click.option("--cases", multiple=True, default=["100", "1000", "line:100"], help="Sizes in MB; line: makes one line.")
@click.option("--sample", default=10.0, help="MB on which the bare rate is measured, before and after.")
def tokenize(text, model, cases, sample):
    """Building a token store, against the bare `tokenizers` library on lines that are already in memory.

    A case repeats the lines of TEXT, and needs about twice its size on disk.
    """
    tokenizer_file = model_file(model, "tokenizer.json")
    for case in cases:
        with (
            tempfile.TemporaryDirectory() as folder,
            worker("text.TokenStore", tokenizer_file, environment={"MLX_MLM_CACHE": folder}) as side,
        ):
            yield side.measure(case, text, Path(folder, "corpus.txt"), sample)


def _milliseconds_a_batch(function, batches, _round):
    began = time.perf_counter()
    for batch in batches:
        function(batch)
    return 1000 * (time.perf_counter() - began) / len(batches)


def _timed(jobs, rounds):
    """A job is a function and its batches."""
    return interleaved({name: functools.partial(_milliseconds_a_batch, *job) for name, job in jobs.items()}, rounds)


def _against_collator(model, text, rounds):
    """Both get lists of 32 examples of 128 ids. The collator counts at its faster: with or without a ready mask."""
    import transformers

    warnings.simplefilter("ignore")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = [line for line in read_lines(text) if len(line.split()) >= LENGTH][: ROWS * BATCHES]
    if not texts:
        raise click.ClickException(f"{text} has no line of {LENGTH} words or more.")
    encoded = tokenizer(
        texts, truncation=True, max_length=LENGTH, return_special_tokens_mask=True, return_offsets_mapping=True
    )

    def batches(*keys):
        examples = [{key: encoded[key][number] for key in ("input_ids", *keys)} for number in range(len(texts))]
        return [examples[first : first + ROWS] for first in range(0, len(examples), ROWS)]

    for name, needed in (("token", ()), ("word", ("offset_mapping",))):
        collator = transformers.DataCollatorForLanguageModeling(tokenizer, whole_word_mask=name == "word")
        jobs = {
            "ours": (MASKERS[name](tokenizer).collate, batches()),
            "plain": (collator, batches(*needed)),
            "with mask": (collator, batches(*needed, "special_tokens_mask")),
        }
        ours, *others = _timed(jobs, rounds).values()
        theirs = min(others, key=statistics.median)
        yield {
            "case": f"{name}, against the collator",
            "ms": spread(ours),
            "other_ms": spread(theirs),
            "times_as_fast": ratios(theirs, ours),
        }


def _step_milliseconds(model, text):
    moments = []
    options = {"steps": 16, "batch_size": ROWS, "max_seq_length": LENGTH, "mask_rate": 0.15, "valid_fraction": 0}
    with tempfile.TemporaryDirectory() as folder:
        mlx_mlm.train(
            text, model=model, output=folder, callback=lambda _: moments.append(time.perf_counter()), **options
        )
    return float(np.median(1000 * np.diff(moments[3:])))


def _against_step(model, text, terms, rounds):
    """The time to mask 32 packed rows of 128, against that of a whole step with token masking."""
    tokenizer, _ = load_tokenizer(model)
    documents = load_corpus([str(text)], tokenizer, ReadOptions(), valid_fraction=0).train
    packed = pack(documents, tokenizer, LENGTH, "documents")
    batches = [packed.take(indices) for indices in np.resize(packed.order(0, 0), (BATCHES, ROWS))]
    began = time.perf_counter()
    collocations = masking.find_collocations(tokenizer, documents)
    seconds = time.perf_counter() - began
    yield {"case": "finding collocations", "tokens": documents.tokens, "found": len(collocations), "seconds": seconds}

    maskers = {name: kind(tokenizer) for name, kind in MASKERS.items()}
    maskers |= {"pmi": masking.PmiMasker(tokenizer, collocations), "terms": masking.TermMasker(tokenizer, str(terms))}
    step = _step_milliseconds(model, text)
    jobs = {name: (functools.partial(masker, seed=0), batches) for name, masker in maskers.items()}
    for name, times in _timed(jobs, rounds).items():
        yield {"case": name, "ms": spread(times), "step_ms": step, "share_of_step": statistics.median(times) / step}


@benchmark
@text_argument
@click.option("--terms", type=FILE, required=True, help="A glossary.")
@click.option("--model", default=TINY)
@rounds_option(9)
def masking_speed(text, terms, model, rounds):
    """Each masker against a training step, and against transformers' collator."""
    yield from _against_step(model, text, terms, rounds)
    yield from _against_collator(model, text, rounds)
