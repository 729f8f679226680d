"""``eval --task search``: how well a model finds the documents of a collection, beside BM25."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import File
from mlx_mlm.data.labelled.beir import collection_of, read_collection
from mlx_mlm.data.sources import Source, check_sources, open_source
from mlx_mlm.data.splits import split_named
from mlx_mlm.pretrained.families.base import ENCODER
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import load_for
from mlx_mlm.retrieval.documents import Document, Paragraph, documents_of
from mlx_mlm.retrieval.embedder import Embedder
from mlx_mlm.retrieval.lexical import LexicalIndex
from mlx_mlm.retrieval.libraries import require
from mlx_mlm.retrieval.metrics import Collection, JudgedQuery, mean_metrics
from mlx_mlm.retrieval.passages import cut_documents
from mlx_mlm.retrieval.queries import held_out_queries
from mlx_mlm.retrieval.ranking import Ranking, by_document, dense_rankings, hybrid
from mlx_mlm.retrieval.settings import SearchEvalSettings

log = logging.getLogger(__name__)


class _Searched(NamedTuple):
    """The texts that are ranked, and the number of each one's document."""

    texts: list[str]
    documents: np.ndarray


def evaluate_search(settings: SearchEvalSettings) -> dict[str, float]:
    """The metrics of ``settings.mode``; BM25's, under names that begin with bm25_; and the collection's size."""
    require("tantivy")
    judged, documents = _read(settings)
    mode = settings.mode or "dense"
    needs_model = mode != "lexical" or judged is None or settings.passage_length
    embedder = _embedder(settings) if needs_model else None
    collection = judged or _proxy(documents, embedder)
    searched = _Searched(collection.texts, np.arange(len(collection.texts)))
    if judged and embedder and settings.passage_length:
        searched = _passages(judged, embedder)
    queries = [query.text for query in collection.queries]
    lexical_index = LexicalIndex.of(searched.texts, settings.language or "auto")
    rankings = lexical = [lexical_index.search(query) for query in queries]
    if embedder and mode != "lexical":
        rankings = dense_rankings(embedder.queries(queries), embedder.documents(searched.texts))
    if mode == "hybrid":
        rankings = list(map(hybrid, rankings, lexical))
    bm25 = {f"bm25_{name}": value for name, value in _metrics(lexical, searched, collection).items()}
    sizes = {"queries": len(queries), "documents": len(judged.ids if judged else documents), "proxy": judged is None}
    return _metrics(rankings, searched, collection) | bm25 | sizes


def _embedder(settings: SearchEvalSettings) -> Embedder:
    pretrained = load_for(settings.locate(settings.model), ENCODER, mapped=True)
    refuse_causal(pretrained.config_keys, pretrained.name, "give vectors")
    return Embedder(
        pretrained, settings, dtype=settings.dtype, quantize=settings.quantize, max_seq_length=settings.max_seq_length
    )


def _read(settings: SearchEvalSettings) -> tuple[Collection | None, list[Document]]:
    """The collection with its judgements, or else the documents."""
    check_sources(settings.data)
    documents: list[Document] = []
    for name in settings.data:
        with open_source(name) as source:
            if judgements := _judgements_of(source):
                if len(settings.data) > 1:
                    raise MlxMlmError(f"{name} has judgements, which are for its own documents. Give it alone.")
                return _judged(judgements, settings), []
            documents += documents_of(source, settings)
    return None, documents


def _judgements_of(source: Source) -> File | None:
    """The file of the test split, or else that of the validation split."""
    files = [file for file in source.files if collection_of(file)]
    for split in ("test", "valid", None, "train"):
        if found := [file for file in files if split_named(file.path.name) == split]:
            if len(found) > 1:
                raise MlxMlmError(
                    f"{found[0].name} and {found[1].name} both hold judgements. Name one, as in --data {found[0].name}."
                )
            log.info("Measuring with the judgements in %s.", found[0].name)
            return found[0]
    if stray := [file for file in source.files if "qrels" in (file.path.parent.name, file.path.stem)]:
        raise MlxMlmError(
            f"{stray[0].name} holds judgements, but their texts are missing. "
            "BEIR's layout is corpus.jsonl, queries.jsonl and qrels/test.tsv, in one folder."
        )
    return None


def _judged(file: File, settings: SearchEvalSettings) -> Collection:
    documents, queries, relevance = read_collection(file, settings)
    judged = [JudgedQuery(name, queries[name], grades) for name, grades in relevance.items()]
    return Collection(list(documents), list(documents.values()), judged)


def _proxy(documents: Sequence[Document], embedder: Embedder | None) -> Collection:
    assert embedder
    collection = held_out_queries(
        list(cut_documents(documents, embedder.pretrained.tokenizer, embedder.passage_tokens))
    )
    log.warning(
        "There are no judgements, so the queries are made from the documents. This is only a proxy: "
        "real queries differ, and may favour another model or mode."
    )
    return collection


def _passages(collection: Collection, embedder: Embedder) -> _Searched:
    documents = (Document(name, "", [Paragraph(text)]) for name, text in zip(*collection[:2], strict=True))
    passages = list(cut_documents(documents, embedder.pretrained.tokenizer, embedder.passage_tokens))
    return _Searched([each.text for each in passages], np.array([each.document for each in passages]))


def _metrics(rankings: Sequence[Ranking], searched: _Searched, collection: Collection) -> dict[str, float]:
    numbers = {name: number for number, name in enumerate(collection.ids)}
    ranked = []
    for ranking, query in zip(rankings, collection.queries, strict=True):
        ranking = by_document(ranking, searched.documents)
        # ArguAna and Quora have their queries among their documents, and BEIR leaves those out of the ranking.
        own = numbers.get(query.id)
        if own is not None and query.id not in query.relevance and collection.texts[own].endswith(query.text):
            ranking = Ranking(*(each[ranking.numbers != own] for each in ranking))
        ranked.append(ranking)
    return mean_metrics(ranked, collection)
