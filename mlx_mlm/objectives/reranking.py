"""A cross-encoder: how well a passage answers a query."""

from typing import Any

import numpy as np

from mlx_mlm.objectives.classification import ManyLabels
from mlx_mlm.objectives.measures import ranking


class Reranking(ManyLabels):
    """Binary cross-entropy. A target is a query's number and the passage's relevance, from 0 to 1."""

    chiefs = ("map",)

    def target_row(self, target: tuple[int, float], row: np.ndarray) -> None:
        row[0] = target[1]

    def prediction(self, scores: np.ndarray) -> float:
        return float(scores[0])

    def measure(self, predicted: list[Any], expected: list[Any]) -> dict[str, float]:
        queries, relevance = np.array(expected).T
        return ranking(queries, np.array(predicted), relevance > 0)
