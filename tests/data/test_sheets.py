import datetime
import zipfile

import openpyxl
import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import files, sheets
from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.glossary import read_glossary
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts, records
from mlx_mlm.data.sources import open_source

DATA = [["text", "label"], ["the cat sat", 1], ["a dog ran", 0], ["a bird sang", 1]]
ROWS = [{"text": text, "label": str(label)} for text, label in DATA[1:]]


def workbook(path, change=lambda book: None, **tables):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in tables.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(path)
    return path


def edited(path, old, new):
    """Change the XML of the first sheet."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members["xl/worksheets/sheet1.xml"]
    members["xl/worksheets/sheet1.xml"] = members["xl/worksheets/sheet1.xml"].replace(old, new)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def read(path, every_row=False, **options):
    file, notes = File(path, path.name, every_row=every_row), Notes()
    found = [record for _, record in records(file, ReadOptions(**options), notes, expect="table")]
    notes.show([file], file.name)
    return found


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (1.0, "General", "1"),
        (0.1 + 0.2, "General", "0.3"),
        (12345678901234567, "General", "12345678901234570"),
        (2.1, "0.00", "2.10"),
        (0.456, "0.0", "0.456"),
        (123, "00000", "00123"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 2, 1), "dd/mm/yyyy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "yyyy-mm-dd h:mm", "2024-02-01 09:30:00"),
        ("one_x000D_\ntwo", "@", "one\r\ntwo"),
        ("007", "@", "007"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(tmp_path, value, number_format, shown):
    def formatted(book):
        book.active["B2"].number_format = number_format

    path = workbook(tmp_path / "a.xlsx", formatted, data=[["text", "label"], ["a cat", value]])
    assert read(path) == [{"text": "a cat", "label": shown}]


def test_a_formula_gives_its_saved_value_or_a_warning(tmp_path, caplog):
    path = workbook(tmp_path / "a.xlsx", data=[["text", "label"], ["a", "=1+1"], ["b", "=2+2"], ["c", "#N/A"]])
    edited(path, b"<f>1+1</f><v", b"<f>1+1</f><v>2</v><v")
    assert [row.get("label", "") for row in read(path)] == ["2", "", ""]
    assert "save it): 1 (line 3)" in caplog.text
    assert "#N/A, as empty: 1 (line 4)" in caplog.text


@pytest.mark.parametrize("names", [["text", "label"], ["Remark", "Grade"]])
def test_a_table_may_have_a_title_and_start_anywhere(tmp_path, names):
    rows = [[], [None, "Tickets"], [], *([None, *row] for row in [names, *DATA[1:]])]
    found = read(workbook(tmp_path / "a.xlsx", lambda book: book.active.merge_cells("B2:C2"), data=rows))
    assert [[row[name] for name in names] for row in found] == [list(row.values()) for row in ROWS]


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    path = workbook(tmp_path / "a.xlsx", lambda book: book.active.merge_cells("B2:B3"), data=[*DATA, ["no label"]])
    assert [row.get("label") for row in read(path)] == ["1", "1", "1", None]


def test_a_workbook_is_read_whole_whatever_its_name_and_declared_size(tmp_path):
    assert read(edited(workbook(tmp_path / "export", data=DATA), b'ref="A1:B4"', b'ref="A1"')) == ROWS


def test_the_sheet_is_the_only_one_that_can_be_meant(tmp_path, caplog):
    assert read(workbook(tmp_path / "a.xlsx", empty=[], data=DATA)) == ROWS
    assert not caplog.text
    assert read(workbook(tmp_path / "a.xlsx", about=[["Label each row."]], data=DATA)) == ROWS
    assert 'left out "about"' in caplog.text
    path = workbook(tmp_path / "a.xlsx", May=DATA[:2], June=DATA)
    with pytest.raises(MlxMlmError, match=r'"May", "June". Choose one with --sheet June'):
        read(path)
    assert read(path, sheet="june") == read(path, sheet=2) == ROWS
    with pytest.raises(MlxMlmError, match=r'no sheet "July". Its sheets are "May", "June"'):
        read(path, sheet="July")


def test_a_table_can_be_copied_with_every_row_and_column(tmp_path):
    rows = [["", "text", "n", "n"], ["7", "a cat", "1", "2"], [], ["8", ""], ["", "text", "n", "n"]]
    (tmp_path / "a.csv").write_text("".join(",".join(row) + "\n" for row in rows) + "\n\n")
    for path in (tmp_path / "a.csv", workbook(tmp_path / "a.xlsx", data=rows)):
        found = read(path, every_row=True)
        assert [found[0].header, *(list(row.values()) for row in found)] == [(row + [""] * 4)[:4] for row in rows]


def test_bad_and_oversized_workbooks_are_refused(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", data=DATA)
    whole = path.read_bytes()
    for content, message in [(whole[:-99], "is damaged"), (b"\xd0\xcf\x11\xe0" + bytes(600), "has a password")]:
        path.write_bytes(content)
        with pytest.raises(MlxMlmError, match=message):
            read(path)
    path.write_bytes(whole)
    with pytest.raises(MlxMlmError, match="is damaged"):
        read(edited(path, b"<worksheet", b'<!DOCTYPE worksheet [<!ENTITY a "b">]><worksheet'))
    monkeypatch.setattr(sheets, "MAX_CELLS", 1000)
    with pytest.raises(MlxMlmError, match="1,000 cells"):
        read(workbook(path, lambda book: book.active.cell(50, 50, "far"), data=DATA))
    monkeypatch.setattr(files, "EXPANSION_EXEMPT_BYTES", 1000)
    with pytest.raises(MlxMlmError, match="more than 200 times"):
        read(edited(workbook(path, data=DATA), b"<sheetData>", b"<sheetData>" + b" " * 5_000_000))


def test_a_folder_skips_lock_files_and_a_workbook_with_no_obvious_text(tmp_path):
    workbook(tmp_path / "a.xlsx", data=DATA)
    workbook(tmp_path / "budget.xlsx", May=[["rent", 500]], June=[["rent", 510]])
    (tmp_path / "~$a.xlsx").write_bytes(b"\x02me")
    (tmp_path / "notes.txt").write_text("a note")
    notes = Notes()
    with open_source(str(tmp_path)) as source:
        assert list(read_texts(source.files, ReadOptions(), notes)) == [*(row["text"] for row in ROWS), "a note"]
    assert [entry["places"] for what, entry in notes.entries.items() if "workbooks" in what] == [[[1, None]]]


@pytest.mark.parametrize("header", [[], [["Term"]]])
def test_a_glossary_may_be_a_sheet(tmp_path, header):
    assert read_glossary(workbook(tmp_path / "a.xlsx", terms=[*header, ["name"], ["tort"]])) == ("name", "tort")


def test_a_command_takes_the_sheet_and_a_reading_error_points_to_inspect(tmp_path, tiny_bert):
    path = workbook(tmp_path / "a.xlsx", May=DATA[:2], June=DATA)
    command = ["score", "--json", "--model", str(tiny_bert), "--data", str(path)]
    refusal = CliRunner().invoke(main, command)
    assert (refusal.exit_code, refusal.stderr.count("mlx-mlm inspect")) == (1, 1)
    assert "a bird sang" in CliRunner().invoke(main, [*command, "--sheet", "June"]).stdout
