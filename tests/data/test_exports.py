"""Files and folders as pandas, spreadsheets, annotation tools and public corpora save them."""

import json

import pandas
import pytest

from mlx_mlm import inspect
from tests.support.labelled import QUERIES, TICKETS, json_lines, table, training_items, write

TEXTS = [text for text, _ in TICKETS]


def examples(task, data, **options):
    return [(*item.texts, item.value) for item in training_items(task, data, **options).given]


def documents(data):
    found = inspect(data, samples=100)
    assert found.error is None
    return [sample["texts"][0] for sample in found.samples]


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("columns", [None, ["message", "queue"]])
def test_the_numbers_that_pandas_gives_to_rows_and_columns_are_not_data(tmp_path, index, columns):
    frame = pandas.DataFrame(TICKETS, columns=columns)
    frame.to_csv(tmp_path / "a.csv", index=index)
    assert examples("classify", tmp_path / "a.csv") == TICKETS
    pandas.Series(TEXTS).to_csv(tmp_path / "b.csv", index=index)
    assert documents(tmp_path / "b.csv") == TEXTS


def test_a_last_row_of_totals_is_skipped_and_counted(tmp_path):
    rows = [("Total", "7"), *TICKETS]
    pandas.DataFrame([*rows, ("Total", 25)], columns=["text", "label"]).to_excel(tmp_path / "a.xlsx", index=False)
    assert examples("classify", tmp_path / "a.xlsx") == rows
    assert inspect(tmp_path / "a.xlsx", task="classify").skipped == {"skipped the row of totals": 1}
    words = [("fine", "1"), ("poor", "0"), ("total", "1")]
    assert examples("classify", write(tmp_path / "b.csv", table(["text", "label"], *words))) == words


@pytest.mark.parametrize("suffix", ["xlsx", "jsonl"])
def test_a_sentence_ends_where_its_id_changes(tmp_path, suffix):
    words = [(n, word, tag) for n in range(3) for word, tag in [("In", "O"), (f"Town{'abc'[n]}", "B-LOC")]]
    frame = pandas.DataFrame(words, columns=["sentence_id", "words", "labels"])
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    assert [text for text, _ in examples("ner", tmp_path / f"a.{suffix}")] == ["In Towna", "In Townb", "In Townc"]


def test_several_labels_in_the_flat_exports_of_label_studio_and_doccano(tmp_path):
    labels = [[label, "urgent"][: 1 + n % 2] for n, (_, label) in enumerate(TICKETS)]
    tasks = [
        {"text": TEXTS[n], "topic": {"choices": own} if n % 2 else own[0], "annotator": 1, "annotation_id": n}
        for n, own in enumerate(labels)
    ]
    cells = ([json.dumps(cell) if isinstance(cell, dict) else cell for cell in task.values()] for task in tasks)
    doccano = ([n, TEXTS[n], "#".join(own), ""] for n, own in enumerate(labels))
    for name, content in {
        "min.json": json.dumps(tasks),
        "studio.csv": table(list(tasks[0]), *cells),
        "doccano.csv": table(["id", "text", "label", "Comments"], *doccano),
    }.items():
        found = inspect(write(tmp_path / name, content), task="classify")
        assert found.labels == {"billing": 8, "delivery": 8, "repair": 8, "urgent": 12}, name


@pytest.mark.parametrize(
    ("names", "read"),
    [
        (["NCBItrainset_corpus.txt", "NCBIdevelopset_corpus.txt", "NCBItestset_corpus.txt"], 1),
        (["engtrain.txt", "engtest.txt"], 1),
        (["training/a.txt", "testing/a.txt"], 1),
        (["constrain.txt", "contest.txt", "latest.txt"], 3),
        (["training/a.txt", "development/a.txt", "sales/a.txt"], 3),
        (["model training.txt", "model testing.txt", "plans.txt"], 3),
    ],
)
def test_splits_are_told_from_subjects(tmp_path, names, read):
    for name, text in zip(names, TEXTS, strict=False):
        write(tmp_path / name, text)
    assert sorted(documents(tmp_path)) == sorted(TEXTS[:read])


def test_a_column_that_marks_test_rows_gets_a_warning(tmp_path):
    rows = [(*row, "train" if n % 4 else "test") for n, row in enumerate(TICKETS)]
    (warning,) = inspect(write(tmp_path / "a.csv", table(["text", "label", "split"], *rows)), task="classify").warnings
    assert 'the column "split" marks some as test' in warning


def test_addresses_are_not_taken_for_ids(tmp_path):
    rows = [(f"https://shop{n}.example.com/login", label) for n, (_, label) in enumerate(TICKETS)]
    assert examples("classify", write(tmp_path / "a.csv", table(["text", "label"], *rows))) == rows


def test_a_class_may_be_one_file_of_lines_and_be_called_valid(tmp_path):
    write(tmp_path / "invalid" / "all.txt", "\n".join(TEXTS[:10]))
    write(tmp_path / "valid" / "all.txt", "\n".join(TEXTS[10:]))
    found = inspect(tmp_path, task="classify")
    assert (found.labels, found.warnings) == ({"invalid": 10, "valid": 14}, [])


@pytest.mark.parametrize(
    "files",
    [
        {"a.txt": "In Rome", "a.ann": "T1\tLOC 3 7\tRome\n", "annotation.conf": "[entities]\nLOC\n"},
        {"a.txt": "1|t|In\n1|a|Rome\n1\t3\t7\tRome\tLOC\n"},
        {"a.tsv": "In\tO\nRome\tB-LOC\n"},
        {"a.txt": "In IN O\nRome NNP B-LOC\n"},
        {"a.conllu": "# text = In Rome\n1\tIn" + "\t_" * 8 + "\n2\tRome" + "\t_" * 8 + "\n"},
        {"corpus.jsonl": '{"text": "In Rome"}', "queries.jsonl": '{"text": "Where?"}', "qrels/test.tsv": "q\td\t1"},
    ],
    ids=["brat", "pubtator", "conll table", "conll text", "conllu", "beir"],
)
def test_an_annotated_corpus_gives_only_its_texts(tmp_path, files):
    for name, content in files.items():
        write(tmp_path / name, content)
    assert documents(tmp_path) == ["In Rome"]


@pytest.mark.parametrize(
    "record",
    [
        lambda query, answer, *others: {"query": query, "positive": [answer], "documents": [answer, *others]},
        lambda *texts: {"texts": texts},
    ],
    ids=["candidates", "texts"],
)
def test_a_reranker_reads_lists_that_hold_the_positive_too(tmp_path, record):
    data = write(tmp_path / "a.jsonl", json_lines(record(*row) for row in QUERIES))
    expected = [(query, text, float(n == 0)) for query, *texts in QUERIES for n, text in enumerate(texts)]
    assert examples("rerank", data) == expected


def test_a_sample_says_where_in_its_document_it_is(tmp_path):
    mailbox = "".join(f"From a@b.c Mon Jan  5 10:00:00 2026\nTo: d@e.f\n\n{text}\n\n" for text in TEXTS[:2])
    found = inspect(write(tmp_path / "a.mbox", mailbox))
    assert [sample["place"] for sample in found.samples] == ["message 1", "message 2"]
