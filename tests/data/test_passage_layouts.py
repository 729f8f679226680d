"""Queries and passages, which embedders and rerankers read from the same layouts."""

import math
from collections import Counter

import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.data.labelled import negatives
from tests.support.labelled import QUERIES, held_out_items, json_lines, table, training_items, write

JUDGED = [((query, text), float(n == 0)) for query, *texts in QUERIES for n, text in enumerate(texts)]


def read(task, path, **options):
    return [(item.texts, item.value) for item in training_items(task, path, **options).given]


LAYOUTS = {
    "n-tuple": lambda q, p, a, b: {"anchor": q, "positive": p, "negative_1": a, "negative_2": b},
    "with scores": lambda q, p, a, b: {"query": q, "answer": p, "negative_1": a, "negative_2": b, "scores": [3, 2, 1]},
    "lists": lambda q, p, a, b: {"query": q, "pos": [p], "neg": [a, b], "pos_scores": [9], "neg_scores": [1, 2]},
    "labelled list": lambda q, p, a, b: {"query": q, "docs": [p, a, b], "labels": [1, 0, 0]},
    "labelled answers": lambda q, p, a, b: {"question": q, "answer": [p, "", a, b], "labels": [1, 1, 0, 0]},
    "other names": lambda q, p, a, b: {"search": q, "hit": p, "hard_negatives": [a, b]},
    "objects": lambda q, p, a, b: {
        "query": q,
        "positive_passages": [{"docid": "7", "title": p[:4], "text": p[5:]}],
        "negative_passages": [{"title": "", "text": a}, {"text": b}],
    },
}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_both_tasks_read_each_layout(tmp_path, layout, name):
    records = [layout(*row) for row in QUERIES]
    content = table(records[0], *(record.values() for record in records)) if name == "a.csv" else json_lines(records)
    path = write(tmp_path / name, content)
    assert read("embed", path) == [(row, None) for row in QUERIES]
    assert read("rerank", path) == JUDGED


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.tsv", table(*QUERIES, delimiter="\t"), {}),
        ("a.jsonl", json_lines(QUERIES), {}),
        ("a.csv", table("qpab", *QUERIES), {"text_field": "q", "pair_field": "p", "negative_field": ["a", "b"]}),
        (
            "a.jsonl",
            json_lines({"query": q, "passages": {"is_selected": [1, 0, 0], "passage_text": p}} for q, *p in QUERIES),
            {},
        ),
    ],
    ids=["no header", "arrays", "flags", "MS MARCO"],
)
def test_both_tasks_find_columns_without_the_usual_names(tmp_path, name, content, options):
    path = write(tmp_path / name, content)
    assert read("embed", path, **options) == [(row, None) for row in QUERIES]
    assert read("rerank", path, **options) == JUDGED


@pytest.mark.parametrize("task", ["embed", "rerank"])
def test_a_list_of_scores_gives_scored_pairs(tmp_path, task):
    records = [{"query": query, "docs": texts, "scores": [0.9, None, 0.25]} for query, *texts in QUERIES]
    expected = [pair for q, p, _, b in QUERIES for pair in (((q, p), 0.9), ((q, b), 0.25))]
    assert read(task, write(tmp_path / "a.jsonl", json_lines(records))) == expected
    records[1]["scores"].pop()
    with pytest.raises(MlxMlmError, match="line 2: this row has 3 passages and 2 scores"):
        read(task, write(tmp_path / "a.jsonl", json_lines(records)))


@pytest.mark.parametrize("task", ["embed", "rerank"])
@pytest.mark.parametrize("gap", ["", "NaN"])
def test_pairs_with_no_score_are_skipped_and_counted(tmp_path, caplog, task, gap):
    rows = [(n % 4 + 0.5 if n % 2 else gap, *texts) for n, (texts, _) in enumerate(JUDGED)]
    found = read(task, write(tmp_path / "a.tsv", table(*rows, delimiter="\t")))
    assert found == [(row[1:], row[0]) for row in rows[1::2]] and "skipped rows with no label: 12" in caplog.text


def write_collection(folder, splits, zeros):
    """``splits`` gives the numbers of each split's queries. ``zeros`` says whether irrelevant passages are listed."""
    write(folder / "queries.jsonl", json_lines({"_id": n, "text": row[0]} for n, row in enumerate(QUERIES)))
    documents = [(f"d{n}-{m}", *text.split(" ", 1)) for n, row in enumerate(QUERIES) for m, text in enumerate(row[1:])]
    write(folder / "corpus.jsonl", json_lines({"_id": x, "title": title, "text": text} for x, title, text in documents))
    for split, numbers in splits.items():
        rows = [(n, f"d{n}-{m}", int(m == 0)) for n in numbers for m in range(3 if zeros else 1)]
        write(folder / "qrels" / f"{split}.tsv", table(["query-id", "corpus-id", "score"], *rows, delimiter="\t"))
    return folder


def test_a_beir_folder_has_splits_and_texts(tmp_path):
    write_collection(tmp_path, {"train": range(4), "dev": [4, 5], "test": [6, 7]}, zeros=True)
    for task, expected, size in (("embed", [(row, None) for row in QUERIES], 1), ("rerank", JUDGED, 3)):
        _, train, valid = training_items(task, tmp_path)
        found = [
            [(item.texts, item.value) for item in items] for items in (train, valid, held_out_items(task, tmp_path))
        ]
        assert found == [expected[: 4 * size], expected[4 * size : 6 * size], expected[6 * size :]]
    assert read("rerank", tmp_path / "qrels" / "dev.tsv") == JUDGED[12:18]


def test_the_test_split_of_a_collection_is_trained_on_only_if_there_is_no_other(tmp_path, caplog):
    assert len(read("embed", write_collection(tmp_path / "a", {"dev": range(3), "test": [7]}, zeros=False))) == 3
    assert len(read("embed", write_collection(tmp_path / "b", {"test": range(8)}, zeros=False))) == 8
    assert "test.tsv" in caplog.text


def bm25(query, documents):
    words = [Counter(text.lower().rstrip(".").split()) for text in documents]
    mean = sum(each.total() for each in words) / len(words)

    def weight(word, counts):
        holding = sum(word in each for each in words)
        rarity = math.log(1 + (len(words) - holding + 0.5) / (holding + 0.5))
        return rarity * counts[word] / (counts[word] + 1.2 * (0.25 + 0.75 * counts.total() / mean))

    return {
        text: sum(weight(w, counts) for w in query.lower().split())
        for text, counts in zip(documents, words, strict=True)
    }


def test_a_reranker_gets_negatives_where_only_relevant_documents_are_listed(tmp_path):
    found = read("rerank", write_collection(tmp_path, {"train": range(8)}, zeros=False))
    for query, positive, *_ in QUERIES:
        own = {texts[1]: relevance for texts, relevance in found if texts[0] == query}
        assert own.pop(positive) == 1 and list(own.values()) == [0] * (negatives.HARD + negatives.RANDOM)
        scores = bm25(query, [text for row in QUERIES for text in row[1:]])
        best = sorted((score for text, score in scores.items() if text != positive), reverse=True)
        assert [scores[text] for text in own][: negatives.HARD] == pytest.approx(best[: negatives.HARD])


def test_judgements_of_another_collection_are_counted_or_refused(tmp_path, caplog):
    write_collection(tmp_path, {"train": range(9)}, zeros=False)
    assert len(read("embed", tmp_path)) == 8 and "query or document is missing or empty: 1 (line 10)" in caplog.text
    with pytest.raises(MlxMlmError, match="12 of 20 judgements name an id that has no text"):
        read("embed", write_collection(tmp_path, {"train": range(20)}, zeros=False))
