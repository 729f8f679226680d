"""The recall, speed and memory of searching a large index."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from measuring import COUNT, benchmark, resident_peak, seconds_of, worker

from mlx_mlm.indexing.folder import VECTORS, Record, new_data_folder, with_data
from mlx_mlm.indexing.passage_files import StoredPassages, write_passages
from mlx_mlm.indexing.vectors import STORED, write_codes
from mlx_mlm.retrieval.lexical import LexicalIndex
from mlx_mlm.retrieval.passages import Passage
from mlx_mlm.retrieval.ranking import unit_length

MEGABYTE = 1_000_000
BLOCK, TOP = 10_000, 10
VOCABULARY, PASSAGE_WORDS, QUERY_WORDS = 200_000, 60, 8
# The shares of a vector's squared length: common to all, its topic's, its subtopic's, and its own.
KINDS = {"topics": (0.1, 0.25, 0.25, 0.4), "narrow": (0.75, 0.07, 0.07, 0.11), "uniform": (0, 0, 0, 1)}


class MadeUpVectors:
    """Topics of Zipf's sizes, with subtopics. Except in "uniform", the variance falls along the principal axes."""

    def __init__(self, kind, count, width):
        self.rng, self.weights = np.random.default_rng(0), np.sqrt(KINDS[kind], dtype=np.float32)
        self.spectrum = (np.arange(width, dtype=np.float32) + 10) ** (0 if kind == "uniform" else -0.5)
        self.rotation = np.linalg.qr(self.rng.standard_normal((width, width)))[0].astype(np.float32)
        topics = self.random(max(1, count // 1000))
        sizes = 1 / np.arange(1, len(topics) + 1)
        parents = self.rng.choice(len(topics), max(1, count // 50), p=sizes / sizes.sum())
        common, topic, subtopic, _ = self.weights
        self.centres = common * self.random(1) + topic * topics[parents] + subtopic * self.random(len(parents))

    def random(self, count):
        return unit_length(self.rng.standard_normal((count, len(self.spectrum)), np.float32) * self.spectrum)

    def draw(self, count, spread=1):
        centres = self.centres[self.rng.integers(len(self.centres), size=count)]
        return unit_length(centres + spread * self.weights[3] * self.random(count)) @ self.rotation


def made_up_texts(count, length, seed):
    """Words at Zipf's frequencies, less the 30 commonest, which would be stop words."""
    rng, words = np.random.default_rng(seed), np.array([f"w{number:x}" for number in range(VOCABULARY)], object)
    for first in range(0, count, BLOCK):
        ranks = 30 * (VOCABULARY / 30) ** rng.random((min(BLOCK, count - first), length))
        yield from map(" ".join, words[ranks.astype(int)].tolist())


def processor_seconds(function, *arguments):
    began = time.process_time()
    function(*arguments)
    return time.process_time() - began


class Builder:
    def build(self, folder, kind, count, width, query_count, words):
        """Write an index, and return the queries' vectors with the exact top ten of each, found in float32."""
        data, made = new_data_folder(folder), MadeUpVectors(kind, count, width)
        queries = made.draw(query_count, spread=1.5)  # A query is farther from its subject than a passage is.
        scores, best = np.zeros((query_count, 0), np.float32), np.zeros((query_count, 0), int)
        with (data / VECTORS).open("wb") as file:
            for first in range(0, count, BLOCK):
                block = made.draw(min(BLOCK, count - first))
                file.write(block.astype(STORED).tobytes())
                scores = np.hstack([scores, queries @ block.T])
                best = np.hstack([best, np.tile(np.arange(first, first + len(block)), (query_count, 1))])
                kept = np.argpartition(-scores, min(TOP, count) - 1)[:, :TOP]
                scores, best = np.take_along_axis(scores, kept, 1), np.take_along_axis(best, kept, 1)
        texts = made_up_texts(count, words, 1)
        write_passages(data, (Passage(number, str(number), "", text) for number, text in enumerate(texts)))
        figures = {
            "nearest_cosine": float(scores.max(1).mean()),
            "mean_cosine": float((queries @ block.T).mean()),
            "codes_processor_seconds": processor_seconds(write_codes, data, width),
            "words_processor_seconds": processor_seconds(
                LexicalIndex.build, StoredPassages(data).texts(), "english", data / "lexical"
            ),
            "building_peak_mb": resident_peak() / MEGABYTE,
        }
        no_model = {"model": "", "relative_model": "", "fingerprint": "", "options": {}, "query_prompt": ""}
        record = with_data(Record(**no_model, width=width, language="english"), data)
        record.write(folder)
        return queries, best, figures | {"disk_mb": sum(record.sizes.values()) / MEGABYTE}


class Searcher:
    def measure(self, folder, vectors, exact, modes):
        """Each query alone, from its vector and words to its hits. The model that makes the vector is left out."""
        from mlx_mlm import SearchIndex

        index, figures = SearchIndex(folder), {}
        texts = list(made_up_texts(len(vectors), QUERY_WORDS, 2))
        figures["first_query_ms"] = 1000 * seconds_of(index._hits, texts[0], vectors[0], "dense", TOP)
        seconds, found = {mode: [] for mode in modes}, []
        # The modes take turns, each with queries of its own, so that none reads what another has just read.
        for mode, text, vector, best in zip(itertools.cycle(modes), texts[1:], vectors[1:], exact[1:]):
            began = time.perf_counter()
            hits = index._hits(text, vector, mode, TOP)
            seconds[mode].append(time.perf_counter() - began)
            if mode == "dense":
                found += np.isin(best, [int(hit.id) for hit in hits]).tolist()
        figures["recall_at_10"] = statistics.mean(map(float, found))
        for mode in modes:
            figures[f"{mode}_ms"] = 1000 * statistics.median(seconds[mode])
            figures[f"{mode}_ms_99th_percentile"] = 1000 * float(np.percentile(seconds[mode], 99))
        return figures | {"searching_peak_mb": resident_peak() / MEGABYTE}


@benchmark
@click.option("--passages", type=COUNT, default=1_000_000)
@click.option("--width", type=COUNT, default=384)
@click.option("--queries", type=COUNT, default=200, help="How many each mode gets.")
@click.option("--kinds", type=click.Choice(list(KINDS)), multiple=True, default=list(KINDS), help="The vectors.")
def search(passages, width, queries, kinds):
    """Searching made-up vectors, against exact search. Only "topics" has whole passages, for BM25 and the hybrid."""
    for kind in kinds:
        words, modes = (PASSAGE_WORDS, ("dense", "lexical", "hybrid")) if kind == "topics" else (1, ("dense",))
        with tempfile.TemporaryDirectory() as name:
            with worker("searching.Builder") as side:
                vectors, exact, figures = side.build(Path(name), kind, passages, width, 1 + queries * len(modes), words)
            with worker("searching.Searcher") as side:
                figures |= side.measure(Path(name), vectors, exact, modes)
        yield {"case": f"{passages:,} vectors of {width}, {kind}", **figures}
