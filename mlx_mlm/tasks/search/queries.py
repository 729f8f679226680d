"""The training queries with their targets. They take passes of several models to make, so they are cached."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlx_mlm.common.cached_arrays import cached_arrays
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.progress import progress
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.generation import Decoding, generate
from mlx_mlm.inference.inputs import chunks
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.retrieval.embedder import Embedder
from mlx_mlm.retrieval.passages import Passage
from mlx_mlm.retrieval.queries import Query, first_of_each_passage, training_queries
from mlx_mlm.retrieval.ranking import unit_length
from mlx_mlm.tasks.classify.task import logits_of
from mlx_mlm.tasks.search import GENERATED_QUERIES, SearchTuningSettings
from mlx_mlm.tasks.search.targets import Passages

logger = logging.getLogger(__name__)

VERSION = 1  # Part of the name of each entry in the cache. Raise it when queries or targets change.
QUERY_TOKENS, TOP_K = 64, 25  # how a generator samples
_TEXTS_AT_ONCE = 2048


class Targeted(NamedTuple):
    """``targets`` is float16 (queries, width)."""

    queries: list[str]
    targets: np.ndarray


@dataclasses.dataclass(frozen=True)
class QueryMaker:
    """``models`` has the starting model, and any generator or teacher, by the names of their settings."""

    settings: SearchTuningSettings
    models: Mapping[str, Pretrained]
    embedder: Embedder

    def __call__(self, passages: Sequence[Passage], held_out: set[str]) -> Targeted:
        """No query is one of the ``held_out`` ones."""

        def arrays() -> tuple[np.ndarray, ...]:
            queries, targets = self._made(passages, held_out)
            return np.frombuffer(json.dumps(queries).encode(), np.uint8), targets

        text, targets = cached_arrays("queries", self._key(passages, held_out), ("queries", "targets"), arrays)
        return Targeted(json.loads(text.tobytes()), targets)

    def _key(self, passages: Sequence[Passage], held_out: set[str]) -> list[Any]:
        settings = self.settings
        return [
            VERSION,
            {name: model.fingerprint for name, model in self.models.items()},
            dataclasses.asdict(self.embedder.recipe),
            [settings.dtype, settings.language, settings.hard_negatives],
            [settings.queries_per_passage, settings.max_queries],
            settings.generator and [settings.generator_prompt, settings.seed],
            [(passage.title, passage.text) for passage in passages],
            sorted(held_out),
        ]

    def _made(self, passages: Sequence[Passage], held_out: set[str]) -> Targeted:
        settings, texts = self.settings, [passage.titled for passage in passages]
        if settings.generator:
            found = self._generated(texts)
            cause = f"{settings.generator} wrote no query. Give a --generator-prompt, or another --generator."
        else:
            found = training_queries(passages, settings.queries_per_passage)
            cause = "These documents have no title or sentence to train on. Give longer ones, or name a --generator."
        if not (queries := [query for query in found if query.text not in held_out]):
            raise MlxMlmError(cause)
        if settings.max_queries and len(queries) > settings.max_queries:
            counts = f"{settings.max_queries:,}", f"{len(queries):,}"
            logger.info("Training on %s of %s queries. --max-queries changes that.", *counts)
            queries = first_of_each_passage(queries, settings.max_queries)
        searched = Passages(texts, unit_length(self.embedder.documents(texts)), settings.language or "auto")
        query_texts = [query.text for query in queries]
        teacher = self._teacher_scores if settings.teacher else None
        targets = searched.targets(queries, self._vectors(query_texts), settings.hard_negatives, teacher)
        return Targeted(query_texts, targets)

    def _vectors(self, queries: Sequence[str]) -> np.ndarray:
        batches = []
        with progress("Embedding queries", len(queries)) as advance:
            for batch in chunks(queries, _TEXTS_AT_ONCE):
                batches.append(unit_length(self.embedder.queries(batch)))
                advance(len(batch))
        return np.concatenate(batches)

    def _generated(self, texts: Sequence[str]) -> list[Query]:
        settings = self.settings
        forward = Forward(self.models["generator"], str(settings.dtype))
        decoding = Decoding(QUERY_TOKENS, 1.0, TOP_K, settings.queries_per_passage or GENERATED_QUERIES, settings.seed)
        prompted = [(settings.generator_prompt or "") + text for text in texts]
        queries = []
        with progress("Writing queries", len(texts)) as advance:
            for number, outputs in enumerate(generate(forward, prompted, decoding)):
                queries += [Query(text, number) for text in dict.fromkeys(outputs) if text]
                advance(1)
        return queries

    def _teacher_scores(self, pairs: Sequence[tuple[str, str]]) -> np.ndarray:
        found = logits_of(self.models["teacher"], pairs, InputSettings(dtype=str(self.settings.dtype)))
        return np.array([logits[0] for _, logits in found])
