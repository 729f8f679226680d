"""Tables as pandas, R, Python's csv module and Arrow write them."""

import csv
import io
import json

import pandas as pd
import pytest

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts, records

TEXTS = ['She said "no", and left.', "It is in C:\\new, I think.", 'The screen is 15" wide', 'They all said "yes"']
LABELS = ["a", "b", "a", "b"]
ORIENTS = ["columns", "index", "split", "records", "table", "values"]


@pytest.fixture
def file(tmp_path):
    def file(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return File(tmp_path / name, name)

    return file


def rows(file, **options):
    notes = Notes()
    found = [list(record.values()) for _, record in records(file, ReadOptions(**options), notes, expect="table")]
    notes.show([file], file.name)
    return found


def texts(file, **options):
    return list(read_texts([file], ReadOptions(**options), Notes()))


@pytest.mark.parametrize("index", [None, [7, 3, 90, 4], ["w", "x", "y", "z"]])
@pytest.mark.parametrize("names", [["text", "label"], ["Bemerkung", "Art"], [0, 1]])
def test_every_json_layout_of_pandas_gives_the_rows(file, names, index):
    frame = pd.DataFrame(zip(TEXTS, LABELS, strict=True), columns=names, index=index)
    for options in [*({"orient": orient} for orient in ORIENTS), {"orient": "records", "lines": True}]:
        written = file("a.json", frame.to_json(**options))
        assert texts(written) == TEXTS, options
        assert [label for row in rows(written) for label in row if label in ("a", "b")] == LABELS, options


@pytest.mark.parametrize("index", [None, ["doc1", "doc2", "doc3", "doc4", "doc5"]])
@pytest.mark.parametrize("orient", ["index", "split", "records", "table"])
def test_a_series_gives_its_texts(file, orient, index):
    assert texts(file("a.json", pd.Series([*TEXTS, None], index=index).to_json(orient=orient))) == TEXTS


def test_an_object_that_could_be_columns_or_rows_is_refused_until_the_format_is_named(file):
    written = file("a.json", json.dumps({"en": {"cat": "cat", "dog": "dog"}, "de": {"cat": "Katze", "dog": "Hund"}}))
    with pytest.raises(MlxMlmError, match="--format json-columns or --format json-index"):
        rows(written)
    assert rows(written, format="json-columns") == [["cat", "Katze", "cat"], ["dog", "Hund", "dog"]]
    assert rows(written, format="json-index") == [["cat", "dog", "en"], ["Katze", "Hund", "de"]]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"content": "Mara is in Lyon", "entities": [{"text": "Mara", "label": "PER"}]}, ["Mara is in Lyon"]),
        ({"story": "Mara is in Lyon", "spans": [{"start": 0, "label": "PER"}]}, ["Mara is in Lyon"]),
        ({"about": "Reviews of our shop", "reviews": [{"text": "good"}, {"text": "bad"}]}, ["good", "bad"]),
        ({"text": ["good", "bad"], "meta": [{"by": "me"}, {"by": "you"}]}, ["good", "bad"]),
    ],
)
def test_one_record_is_told_from_an_object_that_holds_the_records(file, value, expected):
    assert texts(file("a.json", json.dumps(value))) == expected


@pytest.mark.parametrize("delimiter", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("corner", [[], ['""']], ids=["write.table", "write.csv"])
def test_tables_of_r_are_read(file, delimiter, corner):
    escape = '""' if corner else '\\"'
    lines = [[*corner, '"text"', '"label"']]
    for number, (text, label) in enumerate(zip(TEXTS, ['"a"', "NA", '"NA"', '"b"'], strict=True), 1):
        lines.append([f'"{number}"', '"' + text.replace('"', escape) + '"', label])
    written = file("a.txt", "".join(delimiter.join(line) + "\n" for line in lines))
    assert [row[1:] for row in rows(written)] == [list(row) for row in zip(TEXTS, ["a", "", "NA", "b"], strict=True)]
    assert texts(written) == TEXTS


@pytest.mark.parametrize(
    "dialect",
    [
        {"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL},
        {"escapechar": "\\", "doublequote": False},
        {"escapechar": "\\", "quoting": csv.QUOTE_NONE},
        {"quotechar": "'", "quoting": csv.QUOTE_ALL},
        {"delimiter": "|", "quoting": csv.QUOTE_NONE, "quotechar": None},
    ],
    ids=str,
)
def test_other_dialects_give_what_was_written(file, dialect):
    table = [[text, label] for text, label in zip([*TEXTS, "It's late."], [*LABELS, "a"], strict=True)]
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([["text", "label"], *table])
    assert rows(file("a.csv", out.getvalue())) == table


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("text,label\n" + "plain,a\n" * 400 + '"say \\"hi\\"",b\n', ['say "hi"', "b"]),
        ('text\tlabel\n"a\tb"\tx\n"two\n\nlines"\ty\n', ["two\n\nlines", "y"]),
        ("| text | label |\n|---|:---:|\n|cat|a|\n", ["", "cat", "a", ""]),
        ("```csv\ntext,label\ncat,a\n```\n", ["cat", "a"]),
        ("text\tlabel\n1\tthe cat\ta\n2\tthe dog\tb\n", ["2", "the dog", "b"]),
    ],
    ids=["late escape", "quoted tab", "Markdown", "code fence", "unquoted row names"],
)
def test_rarer_tables_give_their_last_row(file, content, expected):
    found = rows(file("a.csv", content))
    assert found[-1] == expected
    assert "---" not in str(found)


@pytest.mark.parametrize("plain_rows", [0, 400])
@pytest.mark.parametrize(
    "odd", [['"Open\tshut."\tc'], ['a\t"Open\tshut"'], ['a\tb\t"Open', "", 'shut"\tb\tc'], ['"Hi," I said\tb\t5"']]
)
def test_a_tsv_with_a_cell_for_each_tab_is_split_at_its_tabs(file, odd, plain_rows):
    lines = ["x\ty\tz"] * plain_rows + odd + ["x\ty\tz"]
    found = rows(file("a.tsv", "\n".join(["title\ttext\tsource", *lines])))
    assert found == [line.split("\t") for line in lines if line]


@pytest.mark.parametrize(
    ("lines", "kept", "warning"),
    [
        ("steel kettle/desk lamp/laser printer", 3, "give --header"),
        ("kettle/lamp/printer", 3, "give --header"),
        ("house,Haus/cat,Katze/dog,Hund", 3, "give --header"),
        ("product/desk lamp/laser printer", 2, ""),
        ("key/lamp/printer", 2, "give --no-header"),
        ("fruit,grams/apple,120/pear,150", 2, ""),
        ("Frucht/apfel/birne/pflaume", 3, "give --no-header"),
        ("Wonderful/I liked all of it/It came on time", 2, "give --no-header"),
    ],
)
def test_a_first_row_is_data_or_a_clear_header_or_gets_a_warning(file, caplog, lines, kept, warning):
    written = file("a.csv", lines.replace("/", "\n"))
    assert len(rows(written)) == kept
    assert warning in caplog.text if warning else not caplog.text
    assert len(rows(written, header=False)) == len(rows(written, header=True)) + 1 == lines.count("/") + 1


def test_windows_1252_is_read_though_two_of_its_bytes_are_valid_utf_8(file):
    lines = ["The kettle is broken."] * 30 + ["The sign says ‘CAFÉ’ and it’s lit."]
    assert texts(file("a.csv", "\n".join(["text", *lines]).encode("cp1252"))) == lines


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_values_that_python_cannot_hold_do_not_stop_the_other_columns(tmp_path, suffix):
    import pyarrow.feather
    import pyarrow.parquet

    days = pyarrow.array([0, 3_000_000, 1, None], pyarrow.date32())
    times = pyarrow.array([[2**52], [], [0], None], pyarrow.list_(pyarrow.timestamp("ms")))
    write = pyarrow.parquet.write_table if suffix == "parquet" else pyarrow.feather.write_feather
    written = File(tmp_path / f"a.{suffix}", "a")
    write(pyarrow.table({"day": days, "times": times, "body": TEXTS}), written.path)
    assert texts(written) == texts(written, text_field="Body") == [row[2] for row in rows(written)] == TEXTS
