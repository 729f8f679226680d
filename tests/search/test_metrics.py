"""The metrics of search, against trec_eval."""

import numpy as np
import pytest
import pytrec_eval

from mlx_mlm.retrieval.metrics import query_metrics
from mlx_mlm.retrieval.ranking import Ranking


@pytest.mark.parametrize("levels", [5, 10**6], ids=["tied", "distinct"])
def test_the_metrics_are_trec_evals_with_grades_ties_and_missing_documents(levels):
    rng = np.random.default_rng(0)
    ids = [f"d{number}" for number in range(150)]
    for _ in range(100):
        judged = rng.choice(170, rng.integers(1, 40), replace=False)
        relevance = {f"d{number}": int(rng.integers(0, 4)) for number in judged}
        numbers = rng.permutation(150)[: rng.integers(1, 151)]
        ranking = Ranking.of(numbers, rng.integers(levels, size=len(numbers)).astype(np.float32))
        run = {ids[number]: float(score) for number, score in zip(*ranking, strict=True)}
        evaluator = pytrec_eval.RelevanceEvaluator({"q": relevance}, {"ndcg_cut.10", "recall.100", "recip_rank"})
        theirs = evaluator.evaluate({"q": run})["q"]
        assert query_metrics(ranking, ids, relevance) == pytest.approx(
            {
                "ndcg_at_10": theirs["ndcg_cut_10"],
                "recall_at_100": theirs["recall_100"],
                "mrr_at_10": theirs["recip_rank"] if theirs["recip_rank"] >= 0.1 else 0,
            }
        )
