"""Reads one sheet of an Excel workbook as a table of text, through openpyxl."""

import datetime
import itertools
import re
import shlex
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import headers
from mlx_mlm.data.files import File, Notes, NotText, Record, check_expansion, listing, printable
from mlx_mlm.data.headers import Column, Row
from mlx_mlm.data.options import ReadOptions

SUFFIXES = (".xlsx", ".xlsm")
MAX_ROWS = 1_048_576  # Excel's own limit
# Cells that a file leaves out are read as empty, so a small file can describe a very large sheet.
MAX_CELLS = 50_000_000
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_NAMESPACE = "{http://schemas.openxmlformats.org/spreadsheetml/2006/main}"
_PADDED = re.compile(r"(0+)(?:\.(0+))?")  # number formats such as 00000 and 0.00


class Cell(str):
    """The text of a cell that holds a number, a date, a boolean or an error. A copy of it can keep its ``value``."""

    value: Any
    number_format: str


def is_workbook(file: File) -> bool:
    """A workbook with another suffix, or on standard input, is known by its content."""
    if file.path.suffix.lower() in SUFFIXES:
        return True
    with file.open() as handle:
        if handle.read(4) != b"PK\x03\x04":
            return False
        try:
            return "xl/workbook.xml" in zipfile.ZipFile(handle).namelist()
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            return False


def read_sheet(
    file: File,
    options: ReadOptions,
    notes: Notes,
    column: Column,
    advance: Callable[[float], None],
    *,
    guess_header: bool,
) -> Iterator[Record]:
    """Rows as dicts of text, each with its row number in the sheet."""
    with _workbook(file) as book:
        sheet = _chosen_sheet(file, book.worksheets, options.sheet, column, notes)
        if sheet is None:
            return
        top = _top_rows(file, sheet)
        # A table need not start in the first column.
        used = sorted({at for _, cells in top for at, cell in enumerate(cells) if cell})
        table = [(line, [cells[at] if at < len(cells) else "" for at in used]) for line, cells in top]
        index = None if options.header is False else headers.named_header(table, column)
        if index is None:
            index, doubt = headers.unnamed_header(table, options.header, guess=guess_header)
            if doubt:
                notes.add(doubt)
        line, names = (0, []) if index is None else top[index]
        names = names + [""] * (max((len(cells) for _, cells in top[index:]), default=0) - len(names))
        yield from headers.table_records(file, _rows(file, sheet, notes), names, line, notes)
    advance(file.stat().st_size)


@contextmanager
def _workbook(file: File) -> Iterator[Any]:
    import openpyxl

    with file.open() as handle:
        if handle.read(4) == _COMPOUND_FILE:
            raise NotText(
                f"{file.name} has a password, or is in the old .xls format. Save it as .xlsx with no password."
            )
        try:
            # zipfile reads no more of a member than the size that the archive declares.
            declared = sum(member.file_size for member in zipfile.ZipFile(handle).infolist())
            check_expansion(file, file.stat().st_size, declared)
            # openpyxl warns about features that it could not write back.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                book = openpyxl.load_workbook(handle, read_only=True, data_only=True, keep_links=False)
            with closing(book):
                yield book
        except (MlxMlmError, MemoryError):
            raise
        except Exception as error:  # The failures of zipfile, the XML parser and openpyxl share no narrower class.
            cause = printable(str(error).partition("\n")[0])
            raise NotText(
                f"{file.name} is damaged, or is not an Excel workbook ({cause}). Save it again as .xlsx or CSV."
            ) from None


def _chosen_sheet(file: File, sheets: list[Any], wanted: str | None, column: Column, notes: Notes) -> Any:
    """The sheet that ``--sheet`` names, or else the only one that can be meant. None if all are empty."""
    if wanted is not None:
        return _named_sheet(file, sheets, wanted)
    filled = {sheet: top for sheet in sheets if (top := _top_rows(file, sheet))}
    candidates = [sheet for sheet in filled if sheet.sheet_state == "visible"] or list(filled)
    longest = max(candidates, key=lambda sheet: len(filled[sheet]), default=None)
    if longest is None:
        return None
    if len(candidates) > 1:
        # A sheet of instructions or a list of the labels is shorter than the data, and has other columns.
        naming = [sheet for sheet in candidates if headers.named_header(filled[sheet], column) is not None]
        if len(naming) != 1 or len(filled[naming[0]]) < len(filled[longest]):
            example = shlex.quote(printable(longest.title, 40))
            raise MlxMlmError(
                f"{file.name} has data in several sheets: {_titles(candidates)}. Choose one with --sheet {example}."
            )
        candidates = naming
    chosen = candidates[0]
    if others := [sheet for sheet in filled if sheet is not chosen]:
        notes.add(f"used the sheet {_titles([chosen])} and left out {_titles(others)} (--sheet overrides)")
    return chosen


def _named_sheet(file: File, sheets: list[Any], wanted: str) -> Any:
    for sheet in sheets:
        if sheet.title.strip().casefold() == wanted.strip().casefold():
            return sheet
    if wanted.isdecimal() and len(wanted) < 6 and 1 <= int(wanted) <= len(sheets):
        return sheets[int(wanted) - 1]
    raise MlxMlmError(
        f'{file.name} has no sheet "{printable(wanted, 40)}". Its sheets are {_titles(sheets)}. '
        "Give one of them to --sheet."
    )


def _titles(sheets: list[Any]) -> str:
    return listing([f'"{printable(sheet.title, 40)}"' for sheet in sheets], limit=30)


def _top_rows(file: File, sheet: Any) -> list[Row]:
    """The first rows that are not blank, with their cells trimmed."""
    rows = ((line, [cell.strip() for cell in cells]) for line, cells in _stored_rows(file, sheet))
    return list(itertools.islice((row for row in rows if any(row[1])), headers.SAMPLE_ROWS))


def _rows(file: File, sheet: Any, notes: Notes) -> Iterator[Row]:
    """Every row. A cell that is merged over several rows gives its value to each of them."""
    merged = _scan(sheet, notes)
    active: dict[int, tuple[int, str]] = {}  # for a column, the last row of its merged cell and the value
    for line, cells in _stored_rows(file, sheet):
        if any(isinstance(cell, Cell) and not cell for cell in cells):
            notes.add("took cells that show an error, such as #N/A, as empty", line=line)
        active = {at: merge for at, merge in active.items() if line <= merge[0]}
        for at, (_, value) in active.items():
            cells += [""] * (at + 1 - len(cells))
            cells[at] = value
        active |= {at: (last, cells[at]) for at, last in merged.get(line, ()) if at < len(cells)}
        yield line, cells


def _scan(sheet: Any, notes: Notes) -> dict[int, list[tuple[int, int]]]:
    """Find what openpyxl does not report when it streams: formulas with no saved value, and merged cells.

    Returns the column index and the last row of each merged cell, under its first row.
    """
    # Quicker than defusedxml, which has read the start of this sheet and would have refused any entities.
    from xml.etree.ElementTree import iterparse

    from openpyxl.utils.cell import range_boundaries

    merged: dict[int, list[tuple[int, int]]] = {}
    line = 0
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            if element.tag == _NAMESPACE + "mergeCell":
                left, top, _, bottom = range_boundaries(element.get("ref"))
                merged.setdefault(top, []).append((left - 1, bottom))
            elif element.tag == _NAMESPACE + "row":
                line = int(float(element.get("r", line + 1)))
                if any(map(_lacks_value, element)):
                    advice = "open the file in a spreadsheet program and save it"
                    notes.add(f"took formulas that have no saved value as empty ({advice})", line=line)
                element.clear()
    return merged


def _lacks_value(cell: Any) -> bool:
    is_formula = cell.find(_NAMESPACE + "f") is not None
    return is_formula and cell.get("t") != "str" and not cell.findtext(_NAMESPACE + "v")


def _stored_rows(file: File, sheet: Any) -> Iterator[Row]:
    """Every row, without the empty cells at its end."""
    sheet.reset_dimensions()  # Some programs declare a size that is too small.
    rows = sheet.iter_rows()
    width = 0
    cells = 0
    for line in itertools.count(1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            row = next(rows, None)
        if row is None:
            return
        end = next((at for at in range(len(row), 0, -1) if row[at - 1].value is not None), 0)
        width = max(width, end)
        cells += len(row)
        if line > MAX_ROWS or cells > MAX_CELLS or (end and line * width > MAX_CELLS):
            raise MlxMlmError(
                f"{file.name} has a sheet of over {MAX_ROWS:,} rows or {MAX_CELLS:,} cells, which are the limits. "
                "Delete its unused rows and columns, or save it as CSV."
            )
        yield line, [_cell_text(cell) for cell in row[:end]]


def _cell_text(cell: Any) -> str:
    if cell.value is None:
        return ""
    if isinstance(cell.value, str) and cell.data_type != "e":
        # Excel writes a control character, such as a carriage return, as _x000D_.
        return re.sub(r"_x(00[01][0-9A-Fa-f])_", lambda code: chr(int(code[1], 16)), cell.value)
    text = Cell("" if cell.data_type == "e" else _shown(cell.value, cell.number_format))
    text.value = cell.value
    text.number_format = cell.number_format
    return text


def _shown(value: Any, number_format: str) -> str:
    """A value as a spreadsheet shows it, except that dates are in ISO form and numbers have no units or rounding."""
    if isinstance(value, bool):
        return "TRUE" if value else "FALSE"
    if isinstance(value, datetime.datetime):
        return str(value.date() if value.time() == datetime.time() else value)
    if not isinstance(value, int | float):
        return str(value)
    # Excel shows 15 significant digits.
    text = str(int(value)) if abs(value) < 1e21 and value == int(value) else f"{value:.15g}"
    if (padded := _PADDED.fullmatch(number_format)) and "e" not in text:
        whole, _, fraction = text.partition(".")
        fraction = fraction.ljust(len(padded[2] or ""), "0")
        return whole.zfill(len(padded[1])) + ("." + fraction if fraction else "")
    return text
