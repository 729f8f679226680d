"""Data that cannot be learned, or scored honestly, is named before a model is loaded."""

import hashlib

import pytest

from mlx_mlm import MlxMlmError, finetune
from tests.support.labelled import QUERIES, TICKETS, json_lines, table, training_items, write

RECORDS = {
    "classify": lambda text, n: {"text": text, "label": "ab"[n % 2]},
    "embed": lambda text, n: {"sentence1": "What went wrong here?", "sentence2": text, "score": n % 2},
    "rerank": lambda text, n: {"query": "What went wrong here?", "passage": text, "label": n % 2},
    "qa": lambda text, n: {"question": "Which letter is it?", "context": text, "answers": text[n % 2 :][:1]},
    "ner": lambda text, n: {"text": text, "entities": [[0, len(text), "AB"[n % 2]]] if text else []},
}
TEXTS = [text for text, _ in TICKETS]


def read(task, folder, texts, **options):
    records = [RECORDS[task](text, number) for number, text in enumerate(texts)]
    return training_items(task, write(folder / "a.jsonl", json_lines(records)), **options).given


@pytest.mark.parametrize("task", RECORDS)
@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (TEXTS[:4] + [""] * 20, "20 of 24 rows have no text. .* --text-field"),
        ([f"doc{number}" for number in range(24)], r"ids in place of text \(doc0, doc1, doc2, ...\)"),
        ([hashlib.sha256(bytes(number)).hexdigest() for number in range(1, 25)], "ids in place of text"),
    ],
    ids=["no text", "ids", "hashes"],
)
def test_every_task_stops_unless_it_is_told_not_to(tmp_path, caplog, task, texts, message):
    with pytest.raises(MlxMlmError, match=f"{message}.* --no-data-checks"):
        read(task, tmp_path, texts)
    caplog.clear()
    assert len(read(task, tmp_path, texts, data_checks=False)) == sum(map(bool, texts))
    assert any(record.name.endswith("checks") for record in caplog.records)


@pytest.mark.parametrize("task", RECORDS)
def test_every_task_counts_a_few_contradictions_and_what_is_both_held_out_and_trained_on(tmp_path, caplog, task):
    valid = write(tmp_path / "b.jsonl", json_lines(RECORDS[task](x, 0) for x in (TEXTS[5].upper(), "A new one here.")))
    assert len(read(task, tmp_path, [*TEXTS, TEXTS[1]], valid_data=valid)) == 25
    assert f"1 text, in 2 of 25 examples, such as {tmp_path / 'a.jsonl'}, line 2 and" in caplog.text
    assert "also in the training data: 1 of 2." in caplog.text


@pytest.mark.parametrize("task", RECORDS)
def test_labels_that_the_text_cannot_decide_get_a_warning_if_no_column_is_unread(tmp_path, caplog, task):
    assert len(read(task, tmp_path, [text for text in TEXTS[1::3] for _ in range(4)][:16])) == 16
    assert "4 texts, in 16 of 16 examples" in caplog.text
    assert "cannot decide the label" in caplog.text


@pytest.mark.parametrize("task", RECORDS)
def test_data_is_refused_before_the_model_is_looked_for(tmp_path, task):
    data = write(tmp_path / "a.jsonl", json_lines(RECORDS[task](f"doc{n}", n) for n in range(24)))
    with pytest.raises(MlxMlmError, match="ids in place of text"):
        finetune(task, data, model=tmp_path / "absent", output=tmp_path / "run")


def test_raters_who_mostly_agree_are_accepted(tmp_path, caplog):
    rows = [(text, label if rater else "billing") for text, label in TICKETS for rater in range(4)]
    assert len(training_items("classify", write(tmp_path / "a.csv", table(["text", "label"], *rows))).given) == 96
    assert "16 texts, in 64 of 96 examples" in caplog.text


def test_a_second_text_that_is_left_unread_is_named(tmp_path, caplog):
    rows = [(query, text, int(n == 0)) for query, *texts in QUERIES for n, text in enumerate(texts)]
    path = write(tmp_path / "a.csv", table(["text", "reply", "label"], *rows))
    with pytest.raises(MlxMlmError, match=r"cannot decide the label.* --pair-field"):
        finetune("classify", path, model=tmp_path / "never loaded", output=tmp_path / "run")
    assert 'did not read the prose in "reply"' in caplog.text
    assert [item.texts for item in training_items("classify", path, pair_field="reply").given] == [r[:2] for r in rows]


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("classify", table(["text", "label"], *zip(TEXTS, range(24), strict=True)), "a label of its own"),
        ("classify", table(["text", "label"], *TICKETS[:2], *([x] for x in TEXTS)), "24 of 26 rows have no label"),
        ("rerank", table(*((f"Q-{n // 3}", f"DOC-{n}", n % 3) for n in range(9))), "ids in place of text .* BEIR"),
        ("rerank", table(["query-id", "corpus-id", "score"], ["q1", "d1", 1], ["q1", "d2", 0]), "only ids .* BEIR"),
        ("qa", table(["question", "context", "answer"], *(["Why?", *x] for x in TICKETS)), "22 of 22 .* not a part of"),
        ("embed", table(["query", "pos", "neg"], QUERIES[0][:3], *([x, "", x] for x in TEXTS)), "24 of 25 rows"),
        ("embed", table(*((n // 3, 7 * n, n % 2) for n in range(9))), "only ids"),
    ],
)
def test_a_wrong_column_is_refused(tmp_path, task, content, message):
    with pytest.raises(MlxMlmError, match=message):
        training_items(task, write(tmp_path / "a.csv", content))


def test_class_folders_that_are_mostly_unreadable_are_refused(tmp_path):
    for number, (text, label) in enumerate(TICKETS):
        write(tmp_path / label / f"{number}.txt", text if number < 6 else "\1\2\3")
    with pytest.raises(MlxMlmError, match="18 of 24 files gave no text"):
        training_items("classify", tmp_path)
