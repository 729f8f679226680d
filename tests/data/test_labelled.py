import csv
import functools
import io
import json

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from mlx_mlm import MlxMlmError
from mlx_mlm.data.labelled.cells import number_of
from mlx_mlm.data.labelled.columns import listed
from mlx_mlm.data.labelled.reading import Reading, read_held_out, read_training
from mlx_mlm.data.options import PassageOptions, SimilarityOptions
from mlx_mlm.tasks.classify import reading
from mlx_mlm.tasks.embed.reading import read_examples
from mlx_mlm.tasks.rerank.reading import read_passages

A, B, C = "The café was closed today.", "Dogs bark, and cats do not.", "We saw it all before."
CLEAN = [((A,), "bad"), ((B,), "good"), ((C,), "bad")]


def reader(read=reading.labelled_texts, **options):
    return Reading(functools.partial(read, options=PassageOptions(**options)))


several = functools.partial(reading.labelled_texts, problem=reading.MULTIPLE)


def items(folder, name, content, encoding="utf-8", **options):
    (folder / name).write_bytes(content.encode(encoding))
    return read_held_out([str(folder / name)], reader(**options)).items.valid


def as_json(records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.csv", f'text,label\n{A},bad\n"{B}",good\n{C},bad\n', "utf-8"),
        ("a.csv", f"ID;Review ;Verdict\r\n1;{A};bad \r\n2;{B}; good\r\n3;{C};bad\r\n;;\r\n", "utf-8-sig"),
        ("a.csv", f'{A},bad\n"{B}",good\n{C},bad', "cp1252"),
        ("a.txt", f"bad\t{A}\ngood\t{B}\nbad\t{C}\n", "utf-16"),
        ("a.txt", as_json({"text": t, "label": label, "metadata": []} for (t,), label in CLEAN), "utf-8"),
        ("a.json", json.dumps([{"idx": 1, "sentence": t, "class": label} for (t,), label in CLEAN]), "utf-8"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, name, content, encoding):
    assert [(item.texts, item.value) for item in items(tmp_path, name, content, encoding)] == CLEAN


def test_two_columns_of_prose_without_a_header_are_a_pair(tmp_path):
    found = items(tmp_path, "a.csv", f"{A};{C};4,5\n{C};{A};1,0\n{A};{A};2,0\n")
    assert found[0].texts == (A, C) and reading.problem_of(found) == reading.REGRESSION
    assert [number_of(item) for item in found] == [4.5, 1, 2]


@pytest.mark.parametrize("cell", ["a; b", "a|b", '"a, b"', "\"['a', 'b']\"", '"[""a"",""b"",""a""]"'])
def test_a_cell_may_list_its_labels_in_many_ways(tmp_path, cell):
    found = items(tmp_path, "a.csv", f"text,labels\n{A},{cell}\n{C},\n", read=several)
    assert [reading.names_of(item, reading.MULTIPLE) for item in found] == [["a", "b"], []]


def test_a_label_typed_in_another_way_is_the_same_label(tmp_path, caplog):
    found = items(tmp_path, "a.jsonl", as_json({"text": A, "label": x} for x in ("Good.", "good", "good", "a", "A")))
    labels = reading.labels_of(found, reading.SINGLE)
    assert labels == ("A", "a", "good") and 'The label "Good." is read as "good"' in caplog.text
    assert [reading.Numbering(labels)(item, item.value) for item in found] == [2, 2, 2, 1, 0]


def test_codes_with_a_point_stay_apart_and_draw_a_doubt(tmp_path):
    found = items(tmp_path, "a.csv", "text,label\n" + f"{A},250.0\n{C},250.00\n{A},401.9\n" * 5)
    assert reading.labels_of(found, reading.SINGLE) == ("250.0", "250.00", "401.9")
    assert "If they are codes" in reading.label_warning(found, reading.problem_of(found))
    found = items(tmp_path, "b.csv", f"text,label\n{A},1.0\n{C},0.0\n{A},1\n")
    assert reading.labels_of(found, reading.SINGLE) == ("0", "1")


def test_whole_numbers_are_classes_in_their_own_order(tmp_path):
    found = items(tmp_path, "a.jsonl", as_json({"text": A, "label": label} for label in (10, "2", 1.0, 2)))
    assert reading.labels_of(found, reading.problem_of(found)) == ("1", "2", "10")


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (f"text,label\n{A},x\n{C},x\n", {}, "only the label x"),
        (f"text,a,b\n{A},p,q\n", {}, "no obvious column for the label. Its columns are text, a, b. .* --label-field"),
        (f"text,label\n{A},x\n", {"pair_field": "other"}, 'no column "other"'),
        (f"text,label\n{A},x\n", {"text_field": "label"}, "cannot be both the label and the text"),
        ("text,label\n", {}, "There are no examples in"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, options, message):
    with pytest.raises(MlxMlmError, match=message):
        reading.labels_of(items(tmp_path, "a.csv", content, **options), reading.SINGLE)


def test_judged_pairs_and_listed_passages_read_alike(tmp_path):
    expected = [((A, B), 1), ((A, C), 0)]
    files = {
        "a.tsv": f"question\tanswer\trelevant?\n{A}\t{B}\tTRUE\n{A}\t{C}\tFALSE\n",
        "b.tsv": f"{A}\t{B}\t1\n{A}\t{C}\t0\n",
        "c.jsonl": as_json([{"query": A, "pos": [B], "neg": C}]),
    }
    for name, content in files.items():
        assert [(item.texts, item.value) for item in items(tmp_path, name, content, read=read_passages)] == expected


def test_the_split_keeps_copies_together_whatever_their_order(tmp_path):
    rows = [{"text": f"This is text {number % 50}.", "label": number % 2} for number in range(100)]
    held = []
    for order in (rows, rows[::-1]):
        (tmp_path / "a.jsonl").write_text(as_json(order))
        _, train, valid = read_training(reader(), [str(tmp_path / "a.jsonl")], [], None).items
        held.append({item.texts for item in valid})
        assert (len(train), len(valid)) == (90, 10) and held[-1].isdisjoint(item.texts for item in train)
    assert held[0] == held[1]


@pytest.mark.parametrize("sizes", [[80, 5, 5, 5, 5], [75, 25]])
def test_a_group_with_most_of_the_examples_is_trained_on(tmp_path, sizes):
    for attempt in range(8):  # The order of the groups is that of a hash.
        texts = [f"This is text {number} of {attempt}." for number, size in enumerate(sizes) for _ in range(size)]
        (tmp_path / "a.jsonl").write_text(as_json({"text": text, "label": "a"} for text in texts))
        _, train, valid = read_training(reader(), [str(tmp_path / "a.jsonl")], [], None).items
        assert len(valid) in (10, 25) and len(train) + len(valid) == 100


@pytest.mark.parametrize(
    ("name", "content", "named"), [("a.txt", f"{A}\n{B}\n", False), ("a.csv", f"text\n{A}\n", True)]
)
def test_a_column_is_named_only_where_the_file_has_one(tmp_path, caplog, name, content, named):
    (tmp_path / name).write_text(content)
    with caplog.at_level("INFO"):
        found = read_held_out(
            [str(tmp_path / name)], Reading(functools.partial(read_examples, options=SimilarityOptions()))
        ).items.valid
    assert found[0].texts == (A,) and ('from "text"' in caplog.text) == named


@pytest.mark.parametrize("write", [json.dumps, str, lambda values: str(np.array(values))])
def test_lists_in_a_table_read_as_they_do_in_json(tmp_path, write):
    texts, file = ['It\'s "here".', B], io.StringIO()
    csv.writer(file).writerows([["query", "pos", "neg"], [A, write(texts), write([])]])
    found = items(tmp_path, "a.csv", file.getvalue(), read=read_passages)
    assert [item.texts for item in found] == [(A, text) for text in texts]
    assert [listed(write(values)) for values in ([1, 20], ["O", "B-X"])] == [[1, 20], ["O", "B-X"]]


def test_the_classes_of_a_hub_table_have_their_names_and_order_and_minus_one_is_none(tmp_path, caplog):
    features = {"label": {"names": ["pos", "neg"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    parquet.write_table(pyarrow.table({"text": [A, B, C], "label": [1, -1, 0]}, metadata=metadata), tmp_path / "a")
    found = read_held_out([str(tmp_path / "a")], reader()).items.valid
    assert [reading.names_of(item, reading.SINGLE) for item in found] == [["neg"], ["pos"]]
    assert reading.labels_of(found, reading.SINGLE) == ("pos", "neg") and "unlabelled" in caplog.text


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f"Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t{A}\t{C}\n", [((A, C), "1")]),
        (f"id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n5\t7\t8\t{A}\t{C}\t0\n", [((A, C), "0")]),
        (f"gold_label\tsentence1\tsentence2\n-\t{A}\t{B}\nneutral\t{A}\t{C}\n", [((A, C), "neutral")]),
        ("kind\tname\nfruit\tfig\nfruit\tpear\n", [(("fig",), "fruit"), (("pear",), "fruit")]),
    ],
    ids=["MRPC", "QQP", "SNLI", "one word"],
)
def test_well_known_tables_need_no_flags(tmp_path, content, expected):
    assert [(item.texts, item.value) for item in items(tmp_path, "a.tsv", content)] == expected


def test_two_switches_are_told_from_two_classes_and_from_shares(tmp_path):
    def read(*values):
        found = items(tmp_path, "a.jsonl", as_json({"text": A, "labels": value} for value in values))
        return [reading.names_of(item, reading.MULTIPLE) for item in found]

    assert read([0, 1], [1, 0], [1, 1], [0, 0]) == [["1"], ["0"], ["0", "1"], []]
    assert read([0, 1], [0]) == [["0", "1"], ["0"]]
    with pytest.raises(MlxMlmError, match="line 1: these labels are shares"):
        read([0.2, 0.8])


@pytest.mark.parametrize(
    ("labels", "doubt"),
    [
        (["8", "20", "8,20"], '"8,20" is read as a number'),
        (["a", "b", "a; b"], '"a; b" is read as one label'),
        ([0, 1, 2, -1], "-1 is read as a class"),
        ([-1, 0, 1], ""),
        (["Arts, crafts", "Arts"], ""),
    ],
)
def test_labels_that_may_mean_something_else_are_questioned(tmp_path, labels, doubt):
    found = items(tmp_path, "a.jsonl", as_json({"text": A, "label": label} for label in labels))
    said = reading.label_warning(found, reading.problem_of(found))
    assert doubt in said if doubt else said is None
