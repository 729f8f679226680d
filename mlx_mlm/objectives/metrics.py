"""Metrics of classification, regression, ranking and retrieval. NumPy only."""

from collections.abc import Sequence

import numpy as np


def f1(right: np.ndarray, predicted: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """F1 from counts for each class. As in scikit-learn, macro F1 is over the predicted or expected classes."""
    both = predicted + expected
    if not both.any():
        return {"micro_f1": 1.0, "macro_f1": 1.0}
    return {
        "micro_f1": float(2 * right.sum() / both.sum()),
        "macro_f1": float(np.mean(2 * right[both > 0] / both[both > 0])),
    }


def correlations(predicted: np.ndarray, expected: np.ndarray) -> dict[str, float]:
    """Spearman's and Pearson's correlation. Both are 0 if either array is constant."""
    return {"spearman": _pearson(_ranks(predicted), _ranks(expected)), "pearson": _pearson(predicted, expected)}


def _pearson(a: np.ndarray, b: np.ndarray) -> float:
    if np.ptp(a) == 0 or np.ptp(b) == 0:
        return 0.0
    a = a - a.mean()
    b = b - b.mean()
    return float(a @ b / np.sqrt((a @ a) * (b @ b)))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[groups]


def ranking(queries: np.ndarray, scores: np.ndarray, relevant: np.ndarray) -> dict[str, float]:
    """MRR and MAP over the queries that have both a relevant and an irrelevant passage.

    Among equal scores the irrelevant come first, so that the order of a file cannot raise a model's score.
    """
    order = np.lexsort((relevant, -scores, queries))
    groups = np.split(relevant[order], np.flatnonzero(np.diff(queries[order])) + 1)
    ranks = [np.flatnonzero(group) + 1 for group in groups if group.any() and not group.all()]
    precisions = [np.mean(np.arange(1, len(query_ranks) + 1) / query_ranks) for query_ranks in ranks]
    return {"mrr": float(np.mean([1 / query_ranks[0] for query_ranks in ranks])), "map": float(np.mean(precisions))}


_BLOCK_SIMILARITIES = 2**22


def retrieval(examples: Sequence[Sequence[int]], vectors: np.ndarray, temperature: float) -> dict[str, float]:
    """Each example lists the ids of its anchor, positive and negatives. ``vectors`` has a row for each of those texts.

    The anchor's own text and its other positives are left out. A tie counts against the model.
    """
    texts = np.concatenate(examples)
    firsts = np.cumsum([0, *map(len, examples[:-1])])
    not_anchors = np.delete(np.arange(len(texts)), firsts)
    numbers, places = np.unique(texts[not_anchors], return_index=True)
    candidates = vectors[not_anchors[places]]
    columns = {number: column for column, number in enumerate(numbers.tolist())}
    left_out: dict[int, set[int]] = {}
    for anchor, positive, *_ in examples:
        left_out.setdefault(anchor, set()).update(columns[text] for text in (anchor, positive) if text in columns)
    ranks, losses = [], []
    for start in range(0, len(examples), size := max(1, _BLOCK_SIMILARITIES // len(candidates))):
        block = vectors[firsts[start : start + size]] @ candidates.T / temperature
        for logits, (anchor, positive, *_) in zip(block, examples[start : start + size], strict=True):
            positive_logit = logits[columns[positive]]
            others = np.delete(logits, list(left_out[anchor]))
            ranks.append(1 + np.count_nonzero(others >= positive_logit))
            top = others.max(initial=positive_logit)
            losses.append(top - positive_logit + np.log(np.exp(positive_logit - top) + np.exp(others - top).sum()))
    reciprocals = 1 / np.array(ranks)
    return {
        "loss": float(np.mean(losses)),
        "accuracy": float(np.mean(reciprocals == 1)),
        "mrr": float(reciprocals.mean()),
    }
