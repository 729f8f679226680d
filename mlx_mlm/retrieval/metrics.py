"""nDCG@10, recall@100 and MRR@10, as trec_eval computes them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.retrieval.ranking import Ranking

METRICS = ("ndcg_at_10", "recall_at_100", "mrr_at_10")


class JudgedQuery(NamedTuple):
    """``relevance`` maps documents' ids to grades. A grade of 1 or more is relevant, and is the gain in nDCG."""

    id: str
    text: str
    relevance: Mapping[str, float]


class Collection(NamedTuple):
    """Documents, as their ``ids`` and ``texts``, and the queries to find them with."""

    ids: list[str]
    texts: list[str]
    queries: list[JudgedQuery]


def query_metrics(ranking: Ranking, ids: Sequence[str], relevance: Mapping[str, float]) -> dict[str, float]:
    """``ids`` are those of the texts that ``ranking`` numbers. Of equal scores, the greater id comes first."""
    scored = zip(ranking.scores.tolist(), (ids[number] for number in ranking.numbers), strict=True)
    grades = [relevance.get(name, 0) for _, name in sorted(scored, reverse=True)[:100]]
    ideal = _discounted_gain(sorted(relevance.values(), reverse=True))
    relevant = sum(grade >= 1 for grade in relevance.values())
    return {
        "ndcg_at_10": _discounted_gain(grades) / ideal if ideal else 0.0,
        "recall_at_100": sum(grade >= 1 for grade in grades) / relevant if relevant else 0.0,
        "mrr_at_10": next((1 / rank for rank, grade in enumerate(grades[:10], 1) if grade >= 1), 0.0),
    }


def mean_metrics(rankings: Sequence[Ranking], collection: Collection) -> dict[str, float]:
    """The means over the collection's queries, given a ranking of its documents for each."""
    pairs = zip(rankings, collection.queries, strict=True)
    each = [query_metrics(ranking, collection.ids, query.relevance) for ranking, query in pairs]
    return {name: float(np.mean([metrics[name] for metrics in each])) for name in METRICS}


def _discounted_gain(grades: Sequence[float]) -> float:
    return sum(max(grade, 0) / math.log2(rank + 1) for rank, grade in enumerate(grades[:10], 1))
