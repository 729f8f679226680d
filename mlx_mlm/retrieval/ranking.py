"""Rankings of passages or documents, and how they are made from vectors, mixed and grouped."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

DEPTH = 1000  # how much of each ranking a hybrid ranking is made from
_SCORES_AT_ONCE = 2**24


class Ranking(NamedTuple):
    """Numbers of texts with their scores, the best first."""

    numbers: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, numbers: np.ndarray, scores: np.ndarray, count: int | None = None) -> "Ranking":
        """The best ``count``. Equal scores are ordered by number."""
        if count is not None and count < len(scores):
            kept = scores >= np.partition(scores, -count)[-count]
            numbers, scores = numbers[kept], scores[kept]
        order = np.lexsort((numbers, -scores))[:count]
        return cls(numbers[order], scores[order])


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def dense_rankings(queries: np.ndarray, vectors: np.ndarray, count: int = DEPTH) -> list[Ranking]:
    """Exact search by dot product, of ``queries`` (queries, width) in ``vectors`` (texts, width)."""
    numbers, step = np.arange(len(vectors)), max(1, _SCORES_AT_ONCE // len(vectors))
    blocks = (queries[first : first + step] @ vectors.T for first in range(0, len(queries), step))
    return [Ranking.of(numbers, scores, count) for block in blocks for scores in block]


def hybrid(dense: Ranking, lexical: Ranking) -> Ranking:
    """The mean of the two scores, after each ranking's scores are scaled to run from 0 to 1.

    BM25's scale starts at 0, the score of a text with none of the query's words. What a ranking lacks scores 0 there.
    """
    lowest = dense.scores.min(initial=np.inf)
    shares = np.concatenate([_scaled(dense.scores - lowest), _scaled(lexical.scores)])
    numbers, places = np.unique(np.concatenate([dense.numbers, lexical.numbers]), return_inverse=True)
    return Ranking.of(numbers, np.bincount(places, shares) / 2)


def _scaled(scores: np.ndarray) -> np.ndarray:
    return scores / max(float(scores.max(initial=0)), 1e-12)


def by_document(ranking: Ranking, documents: Sequence[int] | np.ndarray) -> Ranking:
    """Documents, each scored by its best passage. ``documents`` gives the document of each passage."""
    numbers, first = np.unique(np.asarray(documents)[ranking.numbers], return_index=True)
    return Ranking.of(numbers, ranking.scores[first])


def best_of_groups(ranking: Ranking, groups: np.ndarray) -> Ranking:
    """The ranking with only the best passage of each group. ``groups`` gives the group of each passage."""
    kept = np.sort(np.unique(groups[ranking.numbers], return_index=True)[1])
    return Ranking(ranking.numbers[kept], ranking.scores[kept])
