"""The ways in which a classifier's labels are written."""

import numpy as np
import pytest

from mlx_mlm import MlxMlmError
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.tasks.classify import reading
from tests.support.labelled import COMPLAINTS, TICKETS, held_out_items, json_lines, table, training_items, write

NAMES = list(COMPLAINTS)
TEXTS = [text for text, _ in TICKETS]
SWITCHES = [[1, 0, 1], [0, 1, 0], [0, 0, 1], [1, 1, 0]] * 6
TOPICS = [[name for name, on in zip(NAMES, row, strict=True) if on] for row in SWITCHES]


def labelled(path, **options):
    """Each example's texts and labels, as a run takes them."""
    items = training_items("classify", path, **options).given
    problem = options.get("problem") or reading.problem_of(items)
    found = [reading.names_of(item, problem) for item in items]
    return [(*item.texts, x[0] if problem == reading.SINGLE else x) for item, x in zip(items, found, strict=True)]


def column(folder, cells, **options):
    path = write(folder / "a.csv", table(["text", "labels"], *zip(TEXTS, cells, strict=True)))
    return [labels for _, labels in labelled(path, **options)]


def joined(separator, around="{}"):
    return lambda row: around.format(separator.join(map(str, row)))


@pytest.mark.parametrize("problem", [None, "multi-label"])
@pytest.mark.parametrize(
    "spell",
    [
        *(tuple, lambda row: tuple(map(bool, row)), lambda row: np.array(row, float), lambda row: list(map(str, row))),
        *(lambda row: repr(np.array(row, np.int8)), joined("), np.int64(", "[np.int64({})]"), joined(", ", "c({})")),
        *(joined(" "), joined(","), joined(";"), joined(",", "{{{}}}")),
    ],
)
def test_zeros_and_ones_in_a_cell_read_as_a_json_list_does(tmp_path, spell, problem):
    expected = [[str(index) for index in np.flatnonzero(row)] for row in SWITCHES]
    assert column(tmp_path, [str(spell(row)) for row in SWITCHES], problem=problem) == expected


@pytest.mark.parametrize("problem", [None, "multi-label"])
@pytest.mark.parametrize(
    "spell",
    [tuple, set, frozenset, joined(", ", "[{}]"), joined(",", "{{{}}}"), lambda row: {x: x in row for x in NAMES}],
)
def test_names_in_any_brackets_are_several_labels(tmp_path, spell, problem):
    assert list(map(sorted, column(tmp_path, [str(spell(row)) for row in TOPICS], problem=problem))) == TOPICS


def test_commas_and_brackets_may_belong_to_a_label(tmp_path):
    assert column(tmp_path, ["(none)", "(some)"] * 12) == ["(none)", "(some)"] * 12
    assert column(tmp_path, ["(0, 10)", "(10, 20)"] * 12, problem="single-label") == ["(0, 10)", "(10, 20)"] * 12
    cells = ["Arts, crafts;Music", "Arts, crafts", "Film (old, new), Music"] * 8
    expected = [["Arts, crafts", "Music"], ["Arts, crafts"], ["Film (old, new)", "Music"]] * 8
    assert column(tmp_path, cells, problem="multi-label") == expected
    assert column(tmp_path, ["1,0", "1,1"] * 12, problem="multi-label") == [["0"], ["0", "1"]] * 12
    with pytest.raises(MlxMlmError, match=r"line 2: the brackets of .* do not match"):
        column(tmp_path, ["(a, b", "a"] * 12, problem="multi-label")


@pytest.mark.parametrize(
    ("codes", "problem", "warning"),
    [
        (["2.1", "2.10", "3.4"], reading.SINGLE, "read as codes, because of how 2.10"),
        (["01.1", "01.2", "2.5"], reading.SINGLE, "read as codes, because of how 01.1"),
        (["1.1", "1.2", "2.1"], reading.REGRESSION, "If they are codes"),
    ],
)
def test_a_few_numbers_with_points_are_not_taken_for_amounts_in_silence(tmp_path, codes, problem, warning):
    path = write(tmp_path / "a.csv", table(["text", "label"], *zip(TEXTS, codes * 8, strict=True)))
    items = training_items("classify", path).given
    assert reading.problem_of(items) == problem and warning in reading.label_warning(items, problem)


@pytest.mark.parametrize(
    ("header", "cell", "options"),
    [
        (NAMES, int, {}),
        (NAMES, float, {}),
        (NAMES, bool, {"problem": "multi-label"}),
        (NAMES, lambda on: "x" * on, {}),
        (["billing", "2024", "repair"], lambda on: "x" * on, {"header": True}),
        (NAMES, int, {"label_field": "billing, delivery,repair"}),
        (NAMES, int, {"label_field": ["3", "4,5"]}),
        (["bills, fees", "2024", "1"], int, {"label_field": "bills, fees,2024,1", "header": True}),
    ],
)
def test_a_column_for_each_label(tmp_path, header, cell, options):
    rows = [[n, text, *map(cell, row)] for n, (text, row) in enumerate(zip(TEXTS, SWITCHES, strict=True))]
    path = write(tmp_path / "a.csv", table(["id", "comment", *header], *rows))
    expected = [[name for name, on in zip(header, row, strict=True) if on] for row in SWITCHES]
    assert labelled(path, **options) == list(zip(TEXTS, expected, strict=True))
    assert reading.labels_of(training_items("classify", path, **options).given, reading.MULTIPLE) == tuple(header)


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (lambda topics: {name: name in topics for name in NAMES}, {}),
        (lambda topics: {"labels": {name: int(name in topics) for name in NAMES}, "year": 2001}, {}),
        (lambda topics: {"about": dict.fromkeys(topics, True), "year": 2001}, {"label_field": "about"}),
        (lambda topics: dict(zip("ab", topics, strict=False)), {"label_field": "a,b"}),
    ],
)
def test_a_key_for_each_label(tmp_path, record, options):
    records = [{"text": text, **record(topics)} for text, topics in zip(TEXTS, TOPICS, strict=True)]
    found = labelled(write(tmp_path / "a.jsonl", json_lines(records)), **options)
    assert [sorted(labels) for _, labels in found] == TOPICS


def test_columns_that_may_be_labels_are_named_with_a_flag_that_works(tmp_path):
    rows = [[text, "ann", *row] for text, row in zip(TEXTS, SWITCHES, strict=True)]
    path = write(tmp_path / "a.csv", table(["text", "author", *NAMES], *rows, ["Not yet read.", "bo", -1, -1, -1]))
    with pytest.raises(MlxMlmError, match=r"give --label-field billing,delivery,repair\.$"):
        labelled(path)
    assert [labels for _, labels in labelled(path, label_field="billing,delivery,repair")] == TOPICS
    with pytest.raises(MlxMlmError, match='line 2: found "ann" for the label "author"'):
        labelled(path, label_field="author,billing,repair")
    write(path, table(["text", *NAMES], *([row[0], *row[2:]] for row in rows), ["Count", 12, 12, 12]))
    with pytest.raises(MlxMlmError, match='line 26: found "12" for the label "billing"'):
        labelled(path)


@pytest.mark.parametrize("name", ["train.txt", "data.csv", "cooking.train"])
@pytest.mark.parametrize("line", ["__label__{1} {0}", "{0} __label__{1}", "__label__{1}\t{0}", "__label__{1} , {0}"])
def test_fasttext_labels_are_never_text(tmp_path, name, line):
    tickets = [(text.replace(".", ", sadly"), label) for text, label in TICKETS]
    path = write(tmp_path / name, "".join(line.format(*ticket) + "\n" for ticket in tickets))
    assert labelled(path) == tickets
    assert list(read_texts([File(path, name)], ReadOptions(), Notes())) == [text for text, _ in tickets]


def test_a_table_whose_labels_have_the_prefix_of_fasttext_is_a_table(tmp_path):
    rows = [(number, text, f"__label__{label}") for number, (text, label) in enumerate(TICKETS)]
    for delimiter in ",\t":
        path = write(tmp_path / "a.txt", table(["id", "text", "label"], *rows, delimiter=delimiter))
        assert labelled(path) == [row[1:] for row in rows]


def test_sentences_are_not_cut_at_their_commas_in_silence(tmp_path, caplog):
    endings = ["sadly", "again"] * 12
    lines = [f"{text[:-1]}, {ending}" for text, ending in zip(TEXTS, endings, strict=True)]
    path = write(tmp_path / "a.txt", ".\n".join(lines))
    with pytest.raises(MlxMlmError, match=r"sentences with commas.* --format csv"):
        labelled(path)
    assert len(labelled(path, format="csv")) == 24 and not caplog.text
    assert [label for _, label in labelled(write(path, "\n".join(lines)))] == endings
    assert "may be prose with no labels" in caplog.text
    with pytest.raises(MlxMlmError, match="has texts but no labels"):
        labelled(write(path, "\n".join(TEXTS)))


def write_classes(folder, tickets):
    for number, (text, label) in enumerate(tickets):
        write(folder / label / f"{number}{['.txt', '', '.md'][number % 3]}", f"Dear shop, hello\n\n{text}\n")
    return sorted((f"Dear shop, hello\n\n{text}", label) for text, label in tickets)


def test_each_file_in_the_folder_of_a_class_is_one_example(tmp_path, caplog):
    expected = write_classes(tmp_path, [*TICKETS, ("Is this one right?", "test"), ("Take a course.", "training")])
    write(tmp_path / "urls.txt", "one\ntwo\n")
    assert sorted(labelled(tmp_path)) == expected and "skipped 1 file in no class's folder (urls.txt)" in caplog.text
    assert len(labelled(tmp_path, split_by="line", data_checks=False)) == 2 * len(expected)


@pytest.mark.parametrize("names", [("train", "val", "test"), ("news-train", "news-dev", "news-test")])
def test_class_folders_inside_splits(tmp_path, names):
    parts = (TICKETS[:12], TICKETS[12:18], TICKETS[18:])
    expected = [write_classes(tmp_path / name, part) for name, part in zip(names, parts, strict=True)]
    write(tmp_path / names[0] / "unsup" / "1.txt", "Nobody has read this.")
    _, train, valid = training_items("classify", tmp_path)
    found = (train, valid, held_out_items("classify", tmp_path))
    assert [sorted((*item.texts, item.value) for item in items) for items in found] == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", lambda rows: table(["review", "verdict"], *rows)),
        ("a.txt", lambda rows: table(*rows, delimiter="\t")),
        ("a.txt", lambda rows: "".join(f"__label__{label} {text}\n" for text, label in rows)),
    ],
)
def test_folders_of_labelled_files_are_not_classes(tmp_path, name, content):
    write(tmp_path / "2023" / name, content(TICKETS[:12]))
    write(tmp_path / "2024" / name, content(TICKETS[12:]))
    assert labelled(tmp_path) == TICKETS


@pytest.mark.parametrize("header", [["v1", "v2", "", ""], ["v1", "v2", "Unnamed: 2", ""], ["label", "v2", "v3", "v4"]])
def test_a_nearly_empty_column_is_no_second_text(tmp_path, header, caplog):
    rows = [
        [label, text, "and then some more" * (n % 8 == 0), "ok" * (n == 3)] for n, (text, label) in enumerate(TICKETS)
    ]
    assert labelled(write(tmp_path / "a.csv", table(header, *rows))) == TICKETS
    assert "did not read the prose in" in caplog.text


@pytest.mark.parametrize("names", [("query", "document"), ("question", "context"), ("Query", "Doc")])
def test_a_query_and_its_document_are_a_pair(tmp_path, names):
    rows = [("what went wrong here", text, label) for text, label in TICKETS]
    assert labelled(write(tmp_path / "a.csv", table([*names, "label"], *rows))) == rows


@pytest.mark.parametrize(("labels", "gap"), [("ab", ""), (["0.5", "1.25"], "NA"), (["0.5", "1.25"], "")])
def test_unlabelled_rows_are_skipped_and_counted_wherever_they_are(tmp_path, caplog, labels, gap):
    rows = [(f"This is ticket {n} here.", gap if n < 250 else labels[n % 2]) for n in range(300)]
    items = training_items("classify", write(tmp_path / "a.csv", table(["text", "label"], *rows))).given
    assert [(*item.texts, item.value) for item in items] == rows[250:]
    assert "skipped rows with no label: 250 (line 2," in caplog.text


def test_a_document_in_the_folder_of_a_class_is_one_example(tmp_path):
    for number, (text, label) in enumerate(TICKETS[:3]):
        write(tmp_path / label / f"{number}.html", f"<html><body><p>Dear shop, hello</p><p>{text}</p></body></html>")
    assert labelled(tmp_path) == [(f"Dear shop, hello\n\n{text}", label) for text, label in TICKETS[:3]]


def test_tables_in_folders_are_classes_only_if_they_have_no_other_label(tmp_path):
    for label in NAMES:
        write(tmp_path / "a" / label / "all.csv", table(["id", "text"], *([1, x] for x, y in TICKETS if y == label)))
        write(tmp_path / "b" / label / "all.csv", table(["text", "one", "two"], *([x, y, y] for x, y in TICKETS)))
    assert sorted(labelled(tmp_path / "a")) == sorted(TICKETS)
    with pytest.raises(MlxMlmError, match="no obvious column for the label"):
        labelled(tmp_path / "b")
