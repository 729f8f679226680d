"""Writes a copy of some records, with columns of predictions added, as CSV, TSV, JSON Lines or an Excel workbook."""

import base64
import codecs
import csv
import datetime
import functools
import itertools
import json
import math
import pickle
import re
from collections.abc import Iterable, Iterator
from typing import IO, Any, Protocol

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import simplified
from mlx_mlm.data.headers import WholeRow
from mlx_mlm.data.sheets import MAX_ROWS, Cell

PREDICTION = "prediction"  # begins the name of every added column


class _UnfitError(Exception):
    """Something that the format cannot hold. Its text continues the place of the row."""


class _Format(Protocol):
    def cell(self, value: Any) -> Any:
        """A value in the form that :meth:`write` takes."""
        ...

    def check_size(self, rows: int, columns: int) -> None: ...

    def write(self, file: IO[bytes], names: dict[str, str], rows: Iterable[dict[str, Any]]) -> None:
        """``names`` has the heading of each key of the rows, in order. A row may lack keys."""
        ...


def _json_value(value: Any) -> Any:
    """``value`` in JSON's types. Parquet has others, and pandas writes NaN for an empty cell."""
    if isinstance(value, Cell):
        has_leading_zeros = re.match(r"0\d", value)
        return value.value if isinstance(value.value, int | float) and not has_leading_zeros else str(value)
    if isinstance(value, dict):
        return {str(key): _json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _cell_text(value: Any) -> str:
    """A list or an object becomes JSON."""
    plain = value if isinstance(value, str) else _json_value(value)
    if plain is None:
        return ""
    return str(plain) if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


class _JsonLines:
    def cell(self, value: Any) -> Any:
        return _json_value(value)

    def check_size(self, rows: int, columns: int) -> None:
        pass

    def write(self, file: IO[bytes], names: dict[str, str], rows: Iterable[dict[str, Any]]) -> None:
        file.writelines(json.dumps(row).encode() + b"\n" for row in rows)


_FORMULA = re.compile(r"\s*[-=+@].|[\t\r]", re.DOTALL)
_SIGNED_NUMBER = re.compile(r" *[-+](\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?%? *", re.ASCII)
MAX_COLUMNS = 16_384  # Excel's limit. Records with ever new keys would also make a CSV file grow without bound.


def _check_columns(columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise _UnfitError(f"the table now has over {MAX_COLUMNS:,} columns, which is the limit. Write .jsonl instead.")


class _Delimited:
    def __init__(self, delimiter: str) -> None:
        self.delimiter = delimiter
        self.is_ascii = True

    def cell(self, value: Any) -> str:
        """A spreadsheet runs a cell that looks like a formula, unless an apostrophe comes first."""
        text = _cell_text(value).replace("\0", " ")  # Python 3.10 cannot write a NUL.
        self.is_ascii = self.is_ascii and text.isascii()
        return "'" + text if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text

    def check_size(self, rows: int, columns: int) -> None:
        _check_columns(columns)

    def write(self, file: IO[bytes], names: dict[str, str], rows: Iterable[dict[str, Any]]) -> None:
        header = [self.cell(name) for name in names.values()]
        # Excel reads UTF-8 only after a byte-order mark.
        encoding = "utf-8" if self.is_ascii else "utf-8-sig"
        writer = csv.writer(codecs.getwriter(encoding)(file, "backslashreplace"), delimiter=self.delimiter)
        writer.writerow(header)
        writer.writerows([row.get(key, "") for key in names] for row in rows)


_MAX_CELL_CHARACTERS = 32_767
_EXACT_INTEGERS = 10**15  # Excel keeps 15 digits.
# Excel writes a character that XML cannot hold as _xHHHH_, and so also the underscore of a text that looks like that.
_NEEDS_ESCAPE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


class _Workbook:
    def cell(self, value: Any) -> Any:
        if isinstance(value, Cell) and value:
            return value
        if isinstance(value, int) and abs(value) < _EXACT_INTEGERS:
            return value
        if isinstance(value, float) and math.isfinite(value):
            return value
        if isinstance(value, datetime.date) and value.year >= 1900 and not getattr(value, "tzinfo", None):
            return value
        text = _NEEDS_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", _cell_text(value))
        if (length := len(text.encode("utf-16-le")) // 2) > _MAX_CELL_CHARACTERS:
            raise _UnfitError(
                f"this row needs a cell of {length:,} characters, and Excel holds {_MAX_CELL_CHARACTERS:,}. "
                "Write .csv or .jsonl instead."
            )
        return text or None

    def check_size(self, rows: int, columns: int) -> None:
        _check_columns(columns)
        if rows >= MAX_ROWS:
            raise _UnfitError(f"Excel holds {MAX_ROWS - 1:,} rows under a header. Write .csv or .jsonl instead.")

    def write(self, file: IO[bytes], names: dict[str, str], rows: Iterable[dict[str, Any]]) -> None:
        import openpyxl
        from openpyxl.cell import WriteOnlyCell

        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet("Predictions")
        sheet.freeze_panes = "A2"

        def typed(value: Any) -> Any:
            if isinstance(value, Cell):
                cell = WriteOnlyCell(sheet, value.value)
                cell.number_format = value.number_format
                return cell
            cell = WriteOnlyCell(sheet, value)
            if isinstance(value, str):
                cell.data_type = "s"  # openpyxl takes a text that begins with = for a formula.
            return cell

        sheet.append([typed(self.cell(name)) for name in names.values()])
        for row in rows:
            sheet.append([typed(row.get(key)) for key in names])
        book.save(file)


_FORMATS: dict[str, Any] = {
    ".csv": functools.partial(_Delimited, ","),
    ".tsv": functools.partial(_Delimited, "\t"),
    ".jsonl": _JsonLines,
    ".ndjson": _JsonLines,
    ".xlsx": _Workbook,
}


class PredictionTable:
    """Records with their predictions. They wait in the temporary file ``spool``, since a late one may add a column.

    A record is first ``prepared``, so that one which does not fit is refused before the model reads it.
    """

    def __init__(self, suffix: str, spool: IO[bytes]) -> None:
        self._format: _Format = _FORMATS[suffix.lower()]()
        self._spool = spool
        self._names: dict[str, str] = {}  # the heading of each key of the records
        self._added: dict[str, None] = {}  # the added columns' names, after PREDICTION
        self._prepared = 0
        self.rows = 0

    def prepared(self, record: dict[str, Any], place: str) -> dict[str, Any]:
        """The cells of ``record``, for :meth:`add`. ``place`` says where it is, for messages."""
        headings = record.header if isinstance(record, WholeRow) and record.header else record
        for key, heading in zip(record, headings, strict=True):
            self._names.setdefault(key, heading)
        self._prepared += 1
        return self._cells(record, place)

    def add(self, cells: dict[str, Any], added: dict[str, Any], place: str) -> None:
        """Each key of ``added`` is the end of a column's name, such as "_score", or else empty."""
        self._added |= dict.fromkeys(added)
        pickle.dump((cells, self._cells(added, place)), self._spool)
        self.rows += 1

    def _cells(self, values: dict[str, Any], place: str) -> dict[str, Any]:
        try:
            self._format.check_size(self._prepared, len(self._names) + len(self._added))
            return {key: self._format.cell(value) for key, value in values.items()}
        except _UnfitError as error:
            raise MlxMlmError(f"{place}: {error}") from None

    def write(self, file: IO[bytes]) -> list[str]:
        """Write the table, and return the names of the added columns. They are numbered if the records have one."""
        taken = {simplified(name) for name in (*self._names, *self._names.values())}
        stems = itertools.chain([PREDICTION], (f"{PREDICTION}_{number}" for number in itertools.count(2)))
        stem = next(stem for stem in stems if not any(simplified(stem + end) in taken for end in self._added))
        added = {stem + end: stem + end for end in self._added}
        try:
            self._format.write(file, self._names | added, self._rows(stem))
        except _UnfitError as error:
            raise MlxMlmError(f"The header: {error}") from None
        return list(added)

    def _rows(self, stem: str) -> Iterator[dict[str, Any]]:
        self._spool.seek(0)
        for _ in range(self.rows):
            cells, added = pickle.load(self._spool)
            yield cells | {stem + end: value for end, value in added.items()}
