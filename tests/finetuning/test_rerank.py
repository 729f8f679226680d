import json
import random

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder
from sklearn.metrics import average_precision_score

from mlx_mlm import MlxMlmError, predict
from mlx_mlm.cli import main
from mlx_mlm.objectives.metrics import ranking
from tests.support.corpus import lines, sentence
from tests.support.runs import Job


def write(path, queries, seed):
    """Only passages about Paris are relevant."""
    rng, rows = random.Random(seed), []
    for query in queries:
        passages = [f"{sentence(rng).partition(' in ')[0]} in {place}." for place in ("Paris", "a", "it", "the field")]
        rows += [(query, int("Paris" in passage), passage) for passage in rng.sample(passages, 4)]
    path.write_text("".join(f"{q}\t{label}\t{p}\n" for q, label, p in [("qtext", "label", "atext"), *rows]))
    return rows


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=6), max_size=5), st.randoms(use_true_random=False))
def test_mrr_and_map_are_those_of_each_query_sorted_alone(queries, rng):
    queries = [*queries, [False, True]]
    rows = [(number, -place, right) for number, own in enumerate(queries) for place, right in enumerate(own)]
    rng.shuffle(rows)
    judged = [own for own in queries if len(set(own)) == 2]
    assert ranking(*map(np.array, zip(*rows, strict=True))) == pytest.approx(
        {
            "mrr": np.mean([1 / (own.index(True) + 1) for own in judged]),
            "map": np.mean([average_precision_score(own, -np.arange(len(own))) for own in judged]),
        }
    )


def test_equal_scores_gain_nothing_from_the_order_of_the_file():
    assert ranking(np.zeros(4), np.zeros(4), np.array([True, False, False, False]))["mrr"] == 1 / 4


def test_a_reranker_learns_and_sorts_as_sentence_transformers_does(tiny_modernbert, tmp_path):
    queries = [text for text in lines(200) if len(text) < 60 and "Paris" not in text]
    write(tmp_path / "train.tsv", queries[8:], 0)
    held = write(tmp_path / "valid.tsv", queries[:8], 1)
    options = {"steps": 40, "batch_size": 16, "valid_data": tmp_path / "valid.tsv", "max_seq_length": 64}
    result = Job(tiny_modernbert, tmp_path / "train.tsv", tmp_path, "rerank", **options)()
    assert result.before["mrr"] < 0.9 < result.after["mrr"]
    assert "Held-out map" in (result.output / "report.html").read_text()  # It decides which checkpoint is the best.

    model = CrossEncoder(str(result.output), device="cpu")
    query, passages = held[0][0], [row[2] for row in held[:8]]
    theirs = [(each["corpus_id"], pytest.approx(each["score"], abs=1e-4)) for each in model.rank(query, passages)]
    assert [(each.index, each.score) for each in predict(passages, model=result.output, query=query)] == theirs

    flags = ["predict", "--model", str(result.output), "--data", str(tmp_path / "valid.tsv"), "--top-k", "1", "--json"]
    best = [json.loads(line) for line in CliRunner().invoke(main, flags).stdout.splitlines()]
    scores = model.predict([(row[0], row[2]) for row in held]).reshape(8, 4)
    assert [each["index"] for each in best] == (4 * np.arange(8) + scores.argmax(1)).tolist()
    with pytest.raises(MlxMlmError, match="Give one with --query"):
        predict("A passage.", model=result.output)


def test_a_query_is_held_out_with_all_its_passages(tiny_bert, tmp_path, caplog):
    write(tmp_path / "train.tsv", [text for text in lines(100) if len(text) < 60][:20], 0)
    with caplog.at_level("INFO"):
        Job(tiny_bert, tmp_path / "train.tsv", tmp_path, "rerank", steps=1, valid_fraction=0.12)()
    assert "Held-out text: 12 pairs" in caplog.text


def test_pairs_that_are_all_relevant_are_refused(tiny_bert, tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"query": "Who sat?", "positive": ["The cat.", "A cat."]}))
    with pytest.raises(MlxMlmError, match="needs bad passages too"):
        Job(tiny_bert, tmp_path / "train.jsonl", tmp_path, "rerank")()


@pytest.mark.hub
def test_a_published_cross_encoder_gives_the_scores_of_sentence_transformers():
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "How is asthma treated?"
    passages = ["The court adjourned.", "Inhaled steroids control asthma.", "Asthma narrows the airways. " * 200]
    theirs = CrossEncoder(name, device="cpu").rank(query, passages)
    ours = predict(passages, model=name, query=query)
    assert [(each.index, pytest.approx(each.score, abs=1e-3)) for each in ours] == [
        (each["corpus_id"], each["score"]) for each in theirs
    ]
