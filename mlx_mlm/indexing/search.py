"""``search``, and ``SearchIndex``, which keeps an index and its models open for many searches."""

import dataclasses
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import expanded
from mlx_mlm.common.ownership import INDEX_RECORD
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.fields import Key
from mlx_mlm.data.labelled.columns import Table, has_words, is_prose
from mlx_mlm.indexing.build import model_of
from mlx_mlm.indexing.folder import LEXICAL, Record, check_data, damaged
from mlx_mlm.indexing.passage_files import StoredPassages
from mlx_mlm.indexing.vectors import VectorIndex
from mlx_mlm.inference.inputs import chunks, file_texts, given_texts
from mlx_mlm.keywords import Unpack
from mlx_mlm.pretrained.families.base import ENCODER, SEQUENCE
from mlx_mlm.pretrained.loading import Pretrained, load_for, settings_and_model
from mlx_mlm.retrieval.embedder import Embedder
from mlx_mlm.retrieval.lexical import LexicalIndex
from mlx_mlm.retrieval.ranking import DEPTH, Ranking, best_of_groups, hybrid
from mlx_mlm.retrieval.settings import RankingOptions, RetrievalOptions, SearchSettings

_QUERIES_AT_ONCE = 256


@dataclass(frozen=True)
class Hit:
    """A passage. ``id`` and ``title`` are its document's, and ``source`` is its file and its place there."""

    id: str
    score: float
    text: str
    source: str
    title: str = ""


@dataclass(frozen=True)
class SearchResult:
    query: str
    hits: list[Hit]


def search(queries: str | Iterable[str] | None = None, **options: Unpack[keywords.Search]) -> list[SearchResult]:
    """A result for each of ``queries``, or for each record of ``data``, with the best hit first.

    The options are the flags of ``mlx-mlm search``, with underscores.
    """
    settings, loaded = settings_and_model(SearchSettings, options)
    given = _given(queries, settings)
    values: dict[str, Any] = dataclasses.asdict(settings) | ({"model": loaded} if loaded else {})
    opened = SearchIndex(settings.index, **{name: values[name] for name in keywords.OpenIndex.__optional_keys__})
    return list(opened._results(given, settings))


class SearchIndex:
    """An index as it was when it was opened. A later ``index`` does not change it."""

    def __init__(self, index: PathLike, **options: Unpack[keywords.OpenIndex]) -> None:
        self._settings, self._model = settings_and_model(SearchSettings, {"index": index, **options})
        self._folder = expanded(index)
        self._open()
        self._loaded_embedder: Embedder | None = None
        self._rerankers: dict[str, Pretrained] = {}
        if self._model or self._settings.model:
            self._embedder()  # Another model is refused in every mode.

    def search(self, queries: str | Iterable[str], **options: Unpack[keywords.IndexSearch]) -> list[SearchResult]:
        """As :func:`search`."""
        return list(self._results(_given(queries, SearchSettings()), RankingOptions.build(options)))

    def _open(self) -> None:
        folder = self._folder
        if not (folder / INDEX_RECORD).is_file():
            raise MlxMlmError(
                f"There is no index in {folder}. Make one with `mlx-mlm index`, and name it with --index."
            )
        while True:
            self._record = record = Record.read(folder)
            if not record.data:
                raise MlxMlmError(f"The index in {folder} is not finished. Wait for `mlx-mlm index`, or run it again.")
            try:
                self._open_data(folder / record.data)
            except (OSError, ValueError) as error:
                if Record.read(folder).data == record.data:
                    raise damaged(folder, error) from None
            else:
                if Record.read(folder).data == record.data:
                    return
            # An update has replaced the data while it was being opened.

    def _open_data(self, data: Path) -> None:
        check_data(self._record, data)
        self._passages = StoredPassages(data)
        self._vectors = VectorIndex(data, self._record.width)
        self._words = LexicalIndex.open(data / LEXICAL, self._record.language)

    def _embedder(self) -> Embedder:
        if self._loaded_embedder is None:
            settings, record = self._settings, self._record
            pretrained = self._model or load_for(
                settings.locate(settings.model or model_of(record, self._folder)), ENCODER
            )
            options = RetrievalOptions(query_prompt=record.query_prompt)
            embedder = Embedder(
                pretrained,
                options,
                dtype=settings.dtype,
                quantize=settings.quantize,
                max_seq_length=settings.max_seq_length,
            )
            if embedder.fingerprint != record.fingerprint:
                raise MlxMlmError(
                    f"The index in {self._folder} was made with a different model: {pretrained.name} differs from what "
                    f"{record.model} held then. Give that model with --model, or run `mlx-mlm index` with this one."
                )
            embedder.width = record.width
            self._loaded_embedder = embedder
        return self._loaded_embedder

    def _reranker(self, name: str) -> Pretrained:
        if name not in self._rerankers:
            pretrained = load_for(name, None)
            if pretrained.task != SEQUENCE or len(pretrained.labels) > 1:
                raise MlxMlmError(
                    f"{name} is no reranker. Give --rerank a cross-encoder with one score, such as "
                    "cross-encoder/ms-marco-MiniLM-L6-v2 or the result of `mlx-mlm finetune rerank`."
                )
            self._rerankers[name] = pretrained
        return self._rerankers[name]

    def _results(self, queries: Iterable[str], options: RankingOptions) -> Iterator[SearchResult]:
        reranker = self._reranker(options.rerank) if options.rerank else None
        count = max(options.top_k, options.rerank_depth) if reranker else options.top_k
        for batch in chunks(queries, _QUERIES_AT_ONCE):
            vectors = [None] * len(batch) if options.mode == "lexical" else self._embedder().queries(batch)
            for query, vector in zip(batch, vectors, strict=True):
                try:
                    hits = self._hits(query, vector, options.mode, count) if query.strip() else []
                except (ValueError, TypeError, IndexError, RuntimeError) as error:
                    raise damaged(self._folder, error) from None
                yield SearchResult(query, self._reranked(query, hits, reranker, options.top_k) if reranker else hits)

    def _hits(self, query: str, vector: Any, mode: str, count: int) -> list[Hit]:
        depth = max(DEPTH, 10 * count)
        while True:
            ranking = self._ranking(query, vector, mode, depth)
            best = best_of_groups(ranking, self._passages.groups)
            if len(best.numbers) >= count or len(ranking.numbers) < depth:
                break
            depth *= 10  # A few long rows hold all of the best passages.
        passages = (self._passages[number] for number in best.numbers[:count])
        scores = best.scores[:count].tolist()
        return [
            Hit(each.id, score, each.text, each.source, each.title)
            for each, score in zip(passages, scores, strict=True)
        ]

    def _ranking(self, query: str, vector: np.ndarray, mode: str, depth: int) -> Ranking:
        if mode == "lexical":
            return self._words.search(query, depth)
        dense = self._vectors.search(vector, depth)
        return dense if mode == "dense" else hybrid(dense, self._words.search(query, depth))

    def _reranked(self, query: str, hits: list[Hit], reranker: Pretrained, count: int) -> list[Hit]:
        from mlx_mlm.tasks.finetuned import predict  # It imports every task.

        if not hits:
            return hits
        texts, settings = [f"{hit.title} {hit.text}".strip() for hit in hits], self._settings
        precision: dict[str, Any] = {"dtype": settings.dtype, "quantize": settings.quantize}
        ranked = predict(texts, model=reranker, query=query, top_k=count, **precision)
        return [dataclasses.replace(hits[each.index], score=each.score) for each in ranked]


def _given(queries: Any, settings: SearchSettings) -> Iterable[str]:
    given = given_texts(queries, settings, pairs=False)
    if given is None:
        return (text for (text,) in file_texts(settings, lambda table: [_query_column(table, settings)]))
    if any(len(each) > 1 for each in given):
        raise MlxMlmError("search takes single queries, and these are pairs. Give a flat list of texts.")
    return [text for (text,) in given]


def _query_column(table: Table, settings: SearchSettings) -> Key:
    named = table.named("query", "--text-field", settings.text_field, ("query", "question", "text"))
    return named or table.only("query", "--text-field", table.free(is_prose) or table.free(has_words))
