"""``predict --output``: the input's rows, with their predictions."""

import csv
import datetime
import json

import openpyxl
import pyarrow.parquet
import pytest
from click.testing import CliRunner
from openpyxl.utils.escape import unescape

import mlx_mlm
from mlx_mlm import MlxMlmError
from mlx_mlm.cli import main
from mlx_mlm.data import writing
from mlx_mlm.inference.inputs import CHUNK
from mlx_mlm.pretrained.families.base import TOKEN
from tests.support.corpus import lines
from tests.support.finetuned import untrained, write_jsonl

TEXTS = lines(4)
HEADER = ["", "id", "text", "note", "note"]
ROWS = [
    ["0", "00123", TEXTS[0], " Zoë", 'a "quoted", cell'],
    ["1", "12345678901234567890", "", "two\nlines", "-3.5"],
    ["", "", "", "", ""],
    ["3", "1e5", f"  {TEXTS[1]} ", "NA", "1.10"],
    ["3", "1e5", f"  {TEXTS[1]} ", "NA", "1.10"],
]
FORMULAS = ["=1+1", "+SUM(A1)", "-2+3", "@cmd", " =A1", "\t=A1"]


@pytest.fixture(scope="module")
def model(tiny_bert, tmp_path_factory):
    return mlx_mlm.load(untrained(tiny_bert, tmp_path_factory.mktemp("model"), ["=a", "b", "c"]))


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def read_back(path):
    if path.suffix == ".xlsx":
        rows = openpyxl.load_workbook(path).active.values
        return [["" if cell is None else cell for cell in row] for row in rows]
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".jsonl":
            return [json.loads(line) for line in file]
        return list(csv.reader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx"])
def test_every_row_and_column_is_kept(model, tmp_path, suffix):
    data, output = write_csv(tmp_path / "in.csv", [HEADER, *ROWS]), tmp_path / "new" / f"out{suffix}"
    flags = ["predict", "--model", str(model.folder), "--data", str(data), "--output", str(output)]
    result = CliRunner().invoke(main, flags)
    assert (result.exit_code, result.stdout) == (0, "") and "left empty: 2" in result.stderr
    header, *rows = read_back(output)
    assert header == [*HEADER, "prediction", "prediction_score"] and [row[:5] for row in rows] == ROWS
    assert [row[5:] for row in rows if not row[2]] == [["", ""]] * 2
    rows = [row for row in rows if row[2]]
    expected = model.predict([row[2].strip() for row in rows])
    assert [row[5].lstrip("'") for row in rows] == [each.label for each in expected]
    assert [float(row[6]) for row in rows] == pytest.approx([each.score for each in expected], abs=1e-4)
    assert suffix == ".xlsx" or output.read_bytes().startswith(b"\xef\xbb\xbf")
    assert list(output.parent.iterdir()) == [output]


def test_json_keeps_its_values_and_a_late_column_is_neither_lost_nor_replaced(model, tmp_path):
    records = [{"id": 2**70 + n, "text": "cat", "label": "old", "meta": {"tags": ["é"]}} for n in range(CHUNK + 1)]
    records.append({"text": None, "Prediction": "mine"})
    data = write_jsonl(tmp_path / "in.jsonl", records)
    results = model.predict(data=data, output=tmp_path / "out.jsonl")
    added = [*((each.label, each.score) for each in results[:-1]), (None, None)]
    assert read_back(tmp_path / "out.jsonl") == [
        record | {"prediction_2": label, "prediction_2_score": score}
        for record, (label, score) in zip(records, added, strict=True)
    ]
    model.predict(data=write_jsonl(data, records[-2:]), output=tmp_path / "out.xlsx")
    assert [row[:5] for row in read_back(tmp_path / "out.xlsx")] == [
        ["id", "text", "label", "meta", "Prediction"],
        [str(2**70 + CHUNK), "cat", "old", '{"tags": ["é"]}', ""],
        ["", "", "", "", "mine"],
    ]


def test_a_text_column_may_begin_with_many_empty_rows(model, tmp_path):
    rows = [["id", "text"], *([str(n), ""] for n in range(300)), ["300", TEXTS[0]]]
    model.predict(data=write_csv(tmp_path / "in.csv", rows), output=tmp_path / "out.csv")
    assert [row[:2] for row in read_back(tmp_path / "out.csv")] == rows


def test_formulas_stay_text(model, tmp_path):
    harmless = ["-3", "-1.5e-3", "-0,5", "a=b", "#N/A", "-", "bell\x07 _x0041_"]
    data = write_jsonl(tmp_path / "in.jsonl", [{"text": "cat", "=name": cell} for cell in FORMULAS + harmless])
    for name in ("out.csv", "out.xlsx", "out.jsonl"):
        model.predict(data=data, output=tmp_path / name)
    escaped = [f"'{cell}" for cell in ["=name", *FORMULAS]]
    assert [row[1] for row in read_back(tmp_path / "out.csv")] == escaped + harmless
    assert (tmp_path / "out.csv").read_bytes().startswith(b"text,")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert [unescape(cell.value) for cell in sheet["B"]] == ["=name", *FORMULAS, *harmless]
    assert {cell.data_type for cell in (*sheet["B"], *sheet["C"])} == {"s"}
    assert [row["=name"] for row in read_back(tmp_path / "out.jsonl")] == FORMULAS + harmless


def test_numbers_and_dates_keep_their_types(model, tmp_path):
    day = datetime.datetime(2024, 2, 29)
    book = openpyxl.Workbook()
    for row in (["zip", "when", "text", "paid", "sum"], [501, day, TEXTS[0], True, -2.5]):
        book.active.append(row)
    book.active["A2"].number_format = "00000"
    book.save(tmp_path / "in.xlsx")
    for name in ("out.csv", "out.xlsx", "out.jsonl"):
        model.predict(data=tmp_path / "in.xlsx", output=tmp_path / name)
    assert read_back(tmp_path / "out.xlsx")[1][:5] == [501, day, TEXTS[0], True, -2.5]
    assert openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"].number_format == "00000"
    assert read_back(tmp_path / "out.csv")[1][:5] == ["00501", "2024-02-29", TEXTS[0], "TRUE", "-2.5"]
    assert list(read_back(tmp_path / "out.jsonl")[0].values())[:5] == ["00501", "2024-02-29", TEXTS[0], True, -2.5]

    columns = {"text": [TEXTS[0]], "when": [day], "gap": [float("nan")], "raw": [b"\xff"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    model.predict(data=tmp_path / "in.parquet", output=tmp_path / "out.jsonl", overwrite=True)
    assert list(read_back(tmp_path / "out.jsonl")[0].values())[:4] == [TEXTS[0], "2024-02-29 00:00:00", None, "/w=="]


def test_plain_texts_say_which_file_they_are_from(model, tmp_path):
    (tmp_path / "notes").mkdir()
    for name, text in zip("ab", TEXTS, strict=False):
        (tmp_path / "notes" / f"{name}.txt").write_text(text)
    model.predict(data=tmp_path / "notes", output=tmp_path / "out.csv")
    assert [(row[0], row[-1][-5:]) for row in read_back(tmp_path / "out.csv")[1:]] == [
        (TEXTS[0], "a.txt"),
        (TEXTS[1], "b.txt"),
    ]
    model.predict([TEXTS[:2]], output=tmp_path / "given.csv")
    assert [row[:2] for row in read_back(tmp_path / "given.csv")] == [["text", "text_pair"], TEXTS[:2]]


def answer_columns(each):
    return {"": each.answer, "_score": each.score, "_start": each.start, "_end": each.end}


def entity_columns(each):
    return {"": each.as_dict()["entities"], "_score": min((found.score for found in each.entities), default=None)}


TASKS = {
    "several labels": (
        (["a", "b", "c"], "multi_label_classification"),
        {"top_k": 2},
        lambda each: {"": each.labels, "_score": each.score, "_scores": each.scores},
    ),
    "a number": ((["score"], "regression"), {}, lambda each: {"": each.score}),
    "entities": ((["O", "B-X", "I-X"], None, TOKEN), {}, entity_columns),
    "ranks": ((["relevance"],), {"query": "cat"}, lambda each: {"_rank": each.rank, "_score": each.score}),
    "answers": ((None, None, "question answering"), {"question": "who"}, answer_columns),
}


@pytest.mark.parametrize(("head", "options", "columns"), TASKS.values(), ids=TASKS)
def test_each_task_adds_what_it_predicts_to_the_right_row(tiny_bert, tmp_path, head, options, columns):
    model = mlx_mlm.load(untrained(tiny_bert, tmp_path / "model", *head))
    texts = [*TEXTS[:2], "", *TEXTS[2:]]
    data = write_csv(tmp_path / "in.csv", [["id", "text"], *enumerate(texts)])
    model.predict(data=data, output=tmp_path / "out.jsonl", **options)
    results = sorted(model.predict(texts, **options), key=lambda each: getattr(each, "index", 0))
    added = [columns(each) for each in results]
    if "query" in options:  # The others are ranked without the empty row.
        added = [each | {"_rank": each["_rank"] - (each["_rank"] > added[2]["_rank"])} for each in added]
    added[2] = dict.fromkeys(added[2])
    assert read_back(tmp_path / "out.jsonl") == [
        {"id": str(number), "text": text} | {f"prediction{end}": value for end, value in each.items()}
        for number, (text, each) in enumerate(zip(texts, added, strict=True))
    ]


def test_no_file_is_replaced_unasked_and_the_input_never(model, tmp_path):
    data, output = write_csv(tmp_path / "in.csv", [HEADER, *ROWS]), write_csv(tmp_path / "out.csv", [["mine"]])
    (tmp_path / "link.csv").symlink_to(data)
    with pytest.raises(MlxMlmError, match="--overwrite"):
        model.predict(data=data, output=output)
    with pytest.raises(MlxMlmError, match="another --output"):
        model.predict(data=data, output=tmp_path / "link.csv", overwrite=True)
    assert (read_back(data), read_back(output)) == ([HEADER, *ROWS], [["mine"]])
    model.predict(data=data, output=output, overwrite=True)
    assert len(read_back(output)) == 1 + len(ROWS)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (json.dumps({"text": "cat", "note": "😀" * 16_384}), "line 3: this row needs a cell of 32,768 characters"),
        ('{"text": "cat"}\n{"text": "dog"}', "line 4: Excel holds 3 rows"),
        ("{broken", "line 3: this record is not valid JSON"),
    ],
)
def test_a_failure_leaves_the_old_file_and_nothing_else(model, tmp_path, monkeypatch, last, message):
    monkeypatch.setattr(writing, "MAX_ROWS", 4)
    data, output = tmp_path / "in.jsonl", tmp_path / "out.xlsx"
    data.write_text('{"text": "cat"}\n' * 2 + last)
    output.write_text("old")
    with pytest.raises(MlxMlmError, match=message):
        model.predict(data=data, output=output, overwrite=True)
    assert sorted(tmp_path.iterdir()) == [data, output] and output.read_text() == "old"
