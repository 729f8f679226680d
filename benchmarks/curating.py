"""The cost of removing duplicates and of selecting text, on made-up corpora whose right answers are known."""

import json
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from measuring import BERT, FILE, benchmark, read_lines, resident_peak, text_argument, worker

import mlx_mlm
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.duplicates import find_copies
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.tokenizing import load_tokenizer, tokenize

MEGABYTE = 1_000_000
RUN = 8  # A made-up document is runs of this many tokens or words, each from a random place in a real text.
BLOCK = 1000  # documents that are made at once
EXACT, NEAR = 100, 200  # of each block
IN_DOMAIN = 50  # of each block
megabytes_option = click.option("--megabytes", multiple=True, type=float, default=[100, 1000])


def made_up(items, count, length, rng):
    """(count, length) of ``items``, where ``length`` is a multiple of RUN."""
    starts = rng.integers(len(items) - RUN, size=(count, length // RUN, 1))
    return items[starts + np.arange(RUN)].reshape(count, length)


def write_documents(path, ids, tokens, runs, one_group):
    """Returns the documents' lengths, their hashes, and for each the document that it was made from."""
    rng = np.random.default_rng(0)
    lengths, hashes, sources = [], [], []
    only = made_up(ids, 1, RUN * runs, rng)
    with path.open("wb") as file:
        while file.tell() < 2 * tokens:
            length = RUN * (runs if one_group else int(rng.integers(runs // 2, 3 * runs // 2 + 1)))
            block = np.repeat(only, BLOCK, axis=0) if one_group else made_up(ids, BLOCK, length, rng)
            source = np.arange(BLOCK)
            source[: EXACT + NEAR] = rng.integers(EXACT + NEAR, BLOCK, EXACT + NEAR)
            block = block[source]
            changed = np.arange(0, BLOCK) if one_group else np.arange(EXACT, EXACT + NEAR)
            places = rng.integers(length, size=(len(changed), max(1, length // 64)))
            block[changed[:, None], places] = rng.choice(ids, places.shape)
            file.write(block.tobytes())
            sources.append(np.zeros(BLOCK, int) if one_group else source + BLOCK * len(lengths))
            lengths.append(np.full(BLOCK, length, np.int32))
            hashes.append(mix(np.arange(length) << 32 | block).sum(axis=1))
    return map(np.concatenate, (lengths, hashes, sources))


class Measured:
    """One case, in a process of its own."""

    def duplicates(self, path, ids, tokens, runs, one_group):
        lengths, hashes, sources = write_documents(path, ids, tokens, runs, one_group)
        store = np.asarray(np.memmap(path, np.uint16, "r"))
        documents = Documents((store,), np.cumsum(lengths) - lengths, lengths, hashes, np.zeros_like(lengths))
        seconds = []
        for _ in range(2):
            began = time.process_time()
            original = find_copies(documents).original
            seconds.append(time.process_time() - began)
        removed = original != np.arange(len(original))
        right = int((sources[original] == sources)[removed].sum())
        return {
            "documents": len(documents),
            "tokens": documents.tokens,
            "removed": int(removed.sum()),
            "recall": right / (len(documents) - len(np.unique(sources))),
            "precision": right / max(1, int(removed.sum())),
            "cpu_seconds": seconds[0],
            "cached_cpu_seconds": seconds[1],
            "peak_mb": resident_peak() / MEGABYTE,
            "of_it_mapped_tokens_mb": store.nbytes / MEGABYTE,
        }

    def select(self, corpus, like, output):
        began = time.process_time()
        result = mlx_mlm.select(corpus, like=like, output=output, share=IN_DOMAIN / BLOCK)
        seconds = time.process_time() - began
        with output.open(encoding="utf-8") as file:
            in_domain = sum(json.loads(line)["text"].endswith("!") for line in file)
        return {
            "documents": result.documents,
            "selected": result.selected,
            "in_domain": in_domain / result.selected,
            "cpu_seconds": seconds,
            "peak_mb": resident_peak() / MEGABYTE,
        }


@benchmark
@text_argument
@megabytes_option
@click.option("--model", default=BERT, help="For its tokenizer, of at most 65,536 tokens.")
@click.option("--length", type=click.IntRange(128), default=256, help="The mean number of tokens in a document.")
@click.option("--one-group", is_flag=True, help="Make every document a near copy of the same one.")
def duplicates(text, megabytes, model, length, one_group):
    """Finding the copies in a token store, without tokenizing it.

    Documents are made from the tokens of TEXT's first megabyte. 70% are distinct, 10% exact copies, and 20% near copies
    with one token in 64 changed.
    """
    sample = " ".join(read_lines(text))[:MEGABYTE]
    tokenizer = load_tokenizer(model)[0]
    began = time.process_time()
    ids = np.concatenate([batch for batch, _ in tokenize([sample], tokenizer)]).astype(np.uint16)
    seconds = time.process_time() - began
    for size in megabytes:
        scale = size * MEGABYTE / len(sample.encode())
        with (
            tempfile.TemporaryDirectory() as folder,
            worker("curating.Measured", environment={"MLX_MLM_CACHE": folder}) as side,
        ):
            figures = side.duplicates(Path(folder, "tokens"), ids, scale * len(ids), length // RUN, one_group)
        yield {"case": f"{size:g} MB", **figures, "tokenizing_cpu_seconds_estimate": scale * seconds}


def _words(lines):
    return np.array(" ".join(lines).split(), object)


@benchmark
@text_argument
@click.option("--like", type=FILE, required=True, help="A text of another domain.")
@megabytes_option
def select(text, like, megabytes):
    """Choosing 5% of a corpus, from its file to the written result.

    95% of the documents are made from the words of TEXT, and 5% from every second line of --like. The other lines are
    the sample. Documents have 64 to 320 words.
    """
    lines = read_lines(like)
    general, domain = _words(read_lines(text)), _words(lines[::2])
    for size in megabytes:
        rng = np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as folder, worker("curating.Measured") as side:
            corpus, sample = Path(folder, "corpus.txt"), Path(folder, "sample.txt")
            sample.write_text("\n".join(lines[1::2])[:MEGABYTE], encoding="utf-8")
            with corpus.open("wb") as file:
                while file.tell() < size * MEGABYTE:
                    length = RUN * int(rng.integers(8, 41))
                    # The last character says which text a document came from.
                    for words, count, end in ((general, BLOCK - IN_DOMAIN, "."), (domain, IN_DOMAIN, "!")):
                        rows = made_up(words, count, length, rng).tolist()
                        file.write("".join(f"{' '.join(row)}{end}\n" for row in rows).encode())
            yield {"case": f"{size:g} MB", **side.select(corpus, sample, Path(folder, "selected.jsonl"))}
