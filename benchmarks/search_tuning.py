"""What `finetune search` gains on real queries, which it never sees."""

import json
import tempfile
import time
from pathlib import Path

import click
import numpy as np
from measuring import COUNT, benchmark, write_lines

import mlx_mlm
from mlx_mlm.inference.settings import DEFAULT_EMBEDDER
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.pretrained.loading import load_for
from mlx_mlm.retrieval.embedder import Embedder
from mlx_mlm.retrieval.lexical import LexicalIndex
from mlx_mlm.retrieval.metrics import Collection, JudgedQuery, query_metrics
from mlx_mlm.retrieval.ranking import dense_rankings, hybrid


def _records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def _beir(folder):
    relevance = {}
    for line in (folder / "qrels/test.tsv").read_text(encoding="utf-8").splitlines()[1:]:
        query, document, score = line.split("\t")
        relevance.setdefault(query, {})[document] = float(score)
    queries = [each for each in _records(folder / "queries.jsonl") if each["_id"] in relevance]
    judged = [JudgedQuery(each["_id"], each["text"], relevance[each["_id"]]) for each in queries]
    return _records(folder / "corpus.jsonl"), judged


def _squad(file):
    """Each question must find its paragraph."""
    paragraphs = [each for article in json.loads(file.read_bytes())["data"] for each in article["paragraphs"]]
    documents = [{"_id": str(number), "text": each["context"]} for number, each in enumerate(paragraphs)]
    asked = [(number, question) for number, each in enumerate(paragraphs) for question in each["qas"]]
    return documents, [JudgedQuery(each["id"], each["question"], {str(number): 1}) for number, each in asked]


def _ndcgs(model, collection, lexical, dtype):
    """For each mode, every query's nDCG@10 in percent."""
    embedder = Embedder(load_for(model, ENCODER), dtype=dtype)
    queries = embedder.queries([query.text for query in collection.queries])
    dense = dense_rankings(queries, embedder.documents(collection.texts))
    found = {}
    for mode, rankings in {"dense": dense, "hybrid": map(hybrid, dense, lexical)}.items():
        pairs = zip(rankings, collection.queries, strict=True)
        each = [query_metrics(ranking, collection.ids, query.relevance)["ndcg_at_10"] for ranking, query in pairs]
        found[mode] = 100 * np.array(each)
    return found


def _means(ndcgs):
    """The defaults were chosen on the first, third, fifth... query."""
    halves = {"all": slice(None), "odd": slice(0, None, 2), "even": slice(1, None, 2)}
    return {mode: {name: float(each[half].mean()) for name, half in halves.items()} for mode, each in ndcgs.items()}


@benchmark
@click.argument("collection", type=click.Path(exists=True, path_type=Path))
@click.option("--model", default=DEFAULT_EMBEDDER)
@click.option("--seeds", default=3, type=COUNT)
@click.option("--dtype", default="float32")
@click.option("--config", help="A TOML file of other settings for `finetune search`.")
def search_tuning(collection, model, seeds, dtype, config):
    """nDCG@10 before and after. COLLECTION is a folder in BEIR's layout, or a file in SQuAD's."""
    documents, queries = _beir(collection) if collection.is_dir() else _squad(collection)
    texts = [f"{each.get('title', '')} {each['text']}".strip() for each in documents]
    searched = Collection([each["_id"] for each in documents], texts, queries)
    index = LexicalIndex.of(texts)
    lexical = [index.search(query.text) for query in queries]
    before, afters = _ndcgs(model, searched, lexical, dtype), []
    yield {"case": "before", **_means(before)}
    for seed in range(seeds):
        with tempfile.TemporaryDirectory() as folder:
            data, began = Path(folder, "documents.jsonl"), time.process_time()
            write_lines(data, map(json.dumps, documents))
            options = {"model": model, "output": Path(folder, "run"), "seed": seed, "dtype": dtype}
            result = mlx_mlm.finetune("search", data, config=config, **options)
            run = {"cpu_seconds": time.process_time() - began, "steps": result.steps, "weight": result.weight}
            afters.append(_ndcgs(result.output, searched, lexical, dtype))
        proxy = [100 * metrics["ndcg_at_10"] for metrics in (result.before, result.after) if metrics]
        yield {"case": f"seed {seed}", **_means(afters[-1]), "proxy": proxy, **run}
    gains = {mode: np.mean([each[mode] for each in afters], axis=0) - before[mode] for mode in before}
    errors = {mode: float(each.std(ddof=1) / np.sqrt(len(each))) for mode, each in gains.items()}
    yield {"case": "mean gain", **_means(gains), "standard_error_over_queries": errors}
