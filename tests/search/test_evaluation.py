"""``eval --task search``, against sentence-transformers' vectors and trec_eval's metrics."""

import random

import numpy as np
import pytest
import pytrec_eval

import mlx_mlm
from tests.support.corpus import SCENES, lines
from tests.support.finetuned import write_jsonl
from tests.support.search import bm25, json_of, mixed, run, their_cosines

TEXTS = [line for line in lines(260) if len(line.split()) < 25][:130]
QUERIES = [f"{subject} {verb} slowly" for subject, verb, _ in SCENES]


def write_collection(folder, documents, queries, **splits):
    (folder / "qrels").mkdir(parents=True)
    write_jsonl(folder / "corpus.jsonl", documents)
    write_jsonl(folder / "queries.jsonl", [{"_id": name, "text": text} for name, text in queries.items()])
    for split, qrels in splits.items():
        rows = [f"{query}\t{name}\t{grade}\n" for query, grades in qrels.items() for name, grade in grades.items()]
        (folder / "qrels" / f"{split}.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(rows))
    return folder


@pytest.fixture(scope="module")
def collection(tmp_path_factory):
    rng = random.Random(0)
    qrels = {
        f"q{number}": {f"d{n}": rng.randrange(4) for n, text in enumerate(TEXTS) if subject in text} | {"gone": 1}
        for number, (subject, _, _) in enumerate(SCENES)
    }
    documents = [{"_id": f"d{number}", "title": "pizza", "text": text} for number, text in enumerate(TEXTS)]
    queries = {f"q{number}": text for number, text in enumerate(QUERIES)} | {"unjudged": "cat"}
    folder = tmp_path_factory.mktemp("beir")
    return write_collection(folder, documents, queries, test=qrels, train={"unjudged": {"d0": 1}}), qrels


def trec_eval(scores, qrels):
    ranked = {f"q{q}": {f"d{d}": float(score) for d, score in enumerate(row) if score} for q, row in enumerate(scores)}
    found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recall.100", "recip_rank"}).evaluate(ranked).values()
    return {
        "ndcg_at_10": np.mean([each["ndcg_cut_10"] for each in found]),
        "recall_at_100": np.mean([each["recall_100"] for each in found]),
        "mrr_at_10": np.mean([each["recip_rank"] * (each["recip_rank"] >= 0.1) for each in found]),
    }


def test_each_mode_has_trec_evals_metrics_on_the_test_split_with_bm25_beside_it(collection, embedder):
    folder, qrels = collection
    titled = [f"pizza {text}" for text in TEXTS]
    cosines, lexical = their_cosines(embedder, QUERIES, titled), bm25(QUERIES, titled)
    beside = {f"bm25_{name}": value for name, value in trec_eval(lexical, qrels).items()}
    for mode, scores in [("dense", cosines), ("lexical", lexical), ("hybrid", mixed(cosines, lexical))]:
        flags = ["--language", "none", *(["--mode", mode] if mode != "dense" else [])]
        [found] = json_of("eval", "--task", "search", "--model", embedder, "--data", folder, *flags)
        assert found.pop("mode") == mode and found.pop("proxy") is False
        assert found == pytest.approx(trec_eval(scores, qrels) | beside | {"queries": 10, "documents": len(TEXTS)})


def test_another_split_is_named_by_its_file_and_bm25_needs_no_model(collection):
    data = collection[0] / "qrels" / "train.tsv"
    assert mlx_mlm.evaluate_task(data, task="search", mode="lexical", model="./absent")["queries"] == 1


def test_a_query_that_is_in_the_corpus_does_not_find_itself_but_a_mere_equal_id_is_ranked(tmp_path):
    texts = {"1": "cat cat mat", "2": "one cat on one very long mat", "3": "dog dog park"}
    documents = [{"_id": name, "text": text} for name, text in texts.items()]
    write_collection(tmp_path, documents, {"1": "cat cat mat", "3": "dog mat"}, test={"1": {"2": 1}, "3": {"1": 1}})
    assert mlx_mlm.evaluate_task(tmp_path, task="search", mode="lexical")["mrr_at_10"] == (1 + 1 / 2) / 2


def test_passages_let_the_end_of_a_long_document_be_found(embedder, tmp_path):
    end = "I eat pizza in the capital of France, and it is not ok with you that we eat this pizza in Paris."
    documents = [{"_id": f"d{n}", "text": text} for n, text in enumerate([" ".join(TEXTS[:20]), *TEXTS[20:60]])]
    documents[0]["text"] += f"\n{end}"
    write_collection(tmp_path, documents, {"q": end}, test={"q": {"d0": 1}})
    options = {"task": "search", "model": embedder, "query_prompt": "", "document_prompt": ""}
    assert mlx_mlm.evaluate_task(tmp_path, **options)["mrr_at_10"] < 1
    assert mlx_mlm.evaluate_task(tmp_path, passage_length=32, **options)["mrr_at_10"] == 1


def test_without_judgements_it_makes_queries_and_calls_them_a_proxy(embedder, tmp_path):
    texts = [f"The {a} {b} in the {c} all day. The old {a} {b} in the {c} again. It is a {a}." for a, b, c in SCENES]
    write_jsonl(tmp_path / "corpus.jsonl", [{"text": text} for text in texts])
    write_jsonl(tmp_path / "queries.jsonl", [{"text": "Never read as a document."}])
    arguments = ["eval", "--task", "search", "--model", embedder, "--data", tmp_path]
    [found] = json_of(*arguments)
    assert found["proxy"] is True and found["documents"] == 10 and found["bm25_ndcg_at_10"] == 1
    printed = run(*arguments)
    assert "only a proxy" in printed.stderr and "proxy" in printed.stdout
    assert f"{found['ndcg_at_10']:.2%}" in printed.stdout


@pytest.mark.parametrize(
    ("judgements", "message"),
    [
        ("query-id\tcorpus-id\tscore\nq\ta\tn/a\nq\t2\t1\n", "line 2: this is not"),
        ("q 0 2 n/a\nq 0 a 1\n", "line 1: this is not"),
        ("query-id\tcorpus-id\tscore\nq\t2.0\t1\n", 'such as "2.0" on line 2'),
    ],
)
def test_a_faulty_judgement_is_named_even_in_the_first_row(tmp_path, judgements, message):
    write_collection(tmp_path, [{"_id": "a", "text": "cat"}, {"_id": "2", "text": "dog"}], {"q": "cat"})
    (tmp_path / "qrels/test.tsv").write_text(judgements)
    with pytest.raises(mlx_mlm.MlxMlmError, match=message):
        mlx_mlm.evaluate_task(tmp_path, task="search", mode="lexical")


def test_mistakes_are_explained(collection, embedder, corpus, tmp_path):
    broken = write_collection(tmp_path, [{"_id": "a", "text": "cat"}], {"q": "cat"}, test={"q": {"a": 1}})
    (broken / "queries.jsonl").unlink()
    for arguments, message in [
        (["--task", "search", "--data", broken], "their texts are missing"),
        (["--task", "search", "--data", collection[0], "--data", corpus], "Give it alone"),
        (["--task", "search", "--data", corpus, "--label-field", "x"], "--label-field means nothing"),
        (["--task", "embed", "--data", corpus, "--mode", "dense"], "--mode means nothing"),
    ]:
        result = run("eval", "--model", embedder, *arguments)
        assert result.exit_code == 1 and message in result.stderr
