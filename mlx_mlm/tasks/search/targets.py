"""The vector that each query should get: its own, moved toward relevant passages and away from hard negatives.

This is Rocchio's relevance feedback, with the starting model's vectors. Since the targets are fixed, training reads
only the queries, and no passage. The model then places passages by the same words, so their vectors improve too.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.progress import progress
from mlx_mlm.inference.inputs import chunks
from mlx_mlm.retrieval.lexical import LexicalIndex
from mlx_mlm.retrieval.queries import Query
from mlx_mlm.retrieval.ranking import Ranking, dense_rankings, unit_length

FEEDBACK = 2.0  # how far a query's vector moves
RELATED = 5  # passages that count as relevant, in addition to the query's own
RELATED_SHARE = 0.3  # of the move toward relevant passages
NEGATIVE_SHARE = 0.5  # of the move away. The rest is away from the mean of all passages.
# A passage may well be relevant, and so is no negative, if it is among this many of BM25's best, or if it has this
# share of the cosine of the query's own passage.
LEXICAL_DEPTH, FALSE_NEGATIVE_COSINE = 20, 0.95
DENSE_DEPTH = 200  # passages among which negatives are sought
_QUERIES_AT_ONCE = 256

Teacher = Callable[[Sequence[tuple[str, str]]], np.ndarray]  # the scores of pairs of a query and a passage


class Feedback(NamedTuple):
    """Passages by number. ``related`` excludes the query's own, and its scores are shares that sum to 1."""

    related: Ranking
    negatives: np.ndarray


def mined(own: int, own_cosine: float, dense: Ranking, lexical: Ranking, negatives: int) -> Feedback:
    """The related passages are BM25's best. The negatives are the model's best that are unlikely to be relevant."""
    is_negative = dense.scores < FALSE_NEGATIVE_COSINE * own_cosine
    is_negative &= ~np.isin(dense.numbers, [own, *lexical.numbers[:LEXICAL_DEPTH]])
    others = Ranking(*(each[lexical.numbers != own] for each in lexical))
    floor = others.scores[RELATED] if len(others.scores) > RELATED else 0.0
    return Feedback(_shares_above(floor, others), dense.numbers[is_negative][:negatives])


def judged(candidates: np.ndarray, scores: np.ndarray, negatives: int) -> Feedback:
    """By a teacher's ``scores``, its best ``candidates`` are related, and its worst are negatives."""
    ranking = Ranking.of(candidates, scores)
    if not len(candidates):
        return Feedback(ranking, candidates)
    floor = ranking.scores[min(RELATED, len(candidates) - 1)]
    return Feedback(_shares_above(floor, ranking), ranking.numbers[RELATED:][::-1][:negatives])


def _shares_above(floor: float, ranking: Ranking) -> Ranking:
    """The passages that score above ``floor``, each with a share in proportion to its lead."""
    above = ranking.scores > floor
    leads = ranking.scores[above] - floor
    return Ranking(ranking.numbers[above], leads / leads.sum())


def target(vector: np.ndarray, own: int, feedback: Feedback, centred: np.ndarray) -> np.ndarray:
    """Of length 1. ``centred`` holds the passages' vectors, less their mean."""
    related, negatives = feedback
    move = centred[own]
    if len(related.numbers):
        move = (1 - RELATED_SHARE) * move + RELATED_SHARE * related.scores @ centred[related.numbers]
    if len(negatives):
        move = move - NEGATIVE_SHARE * centred[negatives].mean(axis=0)
    return unit_length(vector + FEEDBACK * move)


class Passages:
    """The passages that queries are made from, with their vectors of length 1."""

    def __init__(self, texts: Sequence[str], vectors: np.ndarray, language: str) -> None:
        self.texts, self.vectors = texts, vectors
        self.lexical = LexicalIndex.of(texts, language)

    def targets(
        self, queries: Sequence[Query], vectors: np.ndarray, negatives: int, teacher: Teacher | None
    ) -> np.ndarray:
        """float16 (queries, width), given the queries' ``vectors`` of length 1."""
        targets = np.empty(vectors.shape, np.float16)
        centred = self.vectors - self.vectors.mean(axis=0)
        with progress("Judging passages" if teacher else "Mining hard negatives", len(queries)) as advance:
            for numbers in chunks(range(len(queries)), _QUERIES_AT_ONCE):
                batch = [queries[number] for number in numbers]
                found = self._mined(batch, vectors[numbers], negatives)
                if teacher:
                    found = self._judged(batch, found, negatives, teacher)
                for number, feedback in zip(numbers, found, strict=True):
                    targets[number] = target(vectors[number], queries[number].passage, feedback, centred)
                advance(len(numbers))
        return targets

    def _mined(self, queries: Sequence[Query], vectors: np.ndarray, negatives: int) -> list[Feedback]:
        found = []
        rankings = dense_rankings(vectors, self.vectors, DENSE_DEPTH)
        for (text, own), vector, dense in zip(queries, vectors, rankings, strict=True):
            lexical = self.lexical.search(text, LEXICAL_DEPTH)
            found.append(mined(own, float(vector @ self.vectors[own]), dense, lexical, negatives))
        return found

    def _judged(
        self, queries: Sequence[Query], found: Sequence[Feedback], negatives: int, teacher: Teacher
    ) -> list[Feedback]:
        """The teacher sorts the passages that were mined."""
        candidates = [np.concatenate([each.related.numbers, each.negatives]) for each in found]
        pairs = [
            (query.text, self.texts[number])
            for query, numbers in zip(queries, candidates, strict=True)
            for number in numbers
        ]
        scores = np.split(teacher(pairs), np.cumsum([len(each) for each in candidates])[:-1])
        return [judged(*each, negatives) for each in zip(candidates, scores, strict=True)]
