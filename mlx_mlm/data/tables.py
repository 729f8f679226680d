"""Reads CSV and TSV, including irregular files. CleverCSV finds the delimiter, and ``csv`` parses."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import headers
from mlx_mlm.data.dialects import NO_DELIMITER, Dialect, find_dialect, sample_rows, split_rows
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes, Record, lines
from mlx_mlm.data.headers import Column, Header, Row
from mlx_mlm.data.options import ReadOptions

SUFFIXES = (".csv", ".tsv", ".tab")

_DELIMITERS = ",;\t|"
_BETWEEN_NAMES = re.compile(rf'[{_DELIMITERS}]|(?<=") (?=")')
_DETECTION_LINES, _DETECTION_CHARACTERS = 60, 200_000
_SEPARATOR_LINE = re.compile(r'(?i)"?sep=([^"])"?[,;\t]*')  # Excel's way to declare the delimiter
# The first two lines that R's write.table gives by default: quoted names, and spaces between the cells.
_SPACED_HEADER = re.compile(r'"[^"\n]*"(( "[^"\n]*")+(\n|$)|\n"\d+" )')


@dataclass(frozen=True)
class _Layout:
    dialect: Dialect
    names: list[str]
    header_line: int  # 0 if there is no header
    regularity: float  # the share of rows that have a cell for each name
    doubt: str = ""


def looks_like_table(head: str, column: Column) -> bool:
    """For a table with another suffix, or on standard input: its first line must be a header that has ``column``."""
    cells = _BETWEEN_NAMES.split(head.lstrip().partition("\n")[0][:10_000])
    is_header = headers.has_column(cells, column) and headers.looks_like_names(cells)
    return len(cells) > 1 and is_header and not cells[1].startswith(" ")


def has_header(file: File, head: str, column: Column) -> bool:
    """Whether the first line has ``column``. In a file with a table's suffix, a title may come before it."""
    count = headers.TITLE_ROWS if file.suffix in SUFFIXES else 1
    top = head.strip().split("\n", count)[:count]
    return any(headers.has_column(_BETWEEN_NAMES.split(line), column) for line in top)


def read_table(
    file: File, blocks: Iterable[str], options: ReadOptions, notes: Notes, column: Column, *, guess_header: bool
) -> Iterator[Record]:
    """Rows as dicts. Without a header, columns are called 1, 2, ..."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    source = lines(file, blocks)
    sample = list(itertools.islice(source, headers.SAMPLE_ROWS))
    delimiter = NO_DELIMITER if options.delimiter == "none" else options.delimiter
    if options.format == "tsv":
        delimiter = delimiter or "\t"
    if sample and (declared := _SEPARATOR_LINE.fullmatch(sample[0])):
        delimiter = delimiter or declared[1]
        sample[0] = ""
    elif _SPACED_HEADER.match("\n".join(sample[:2])):
        delimiter = delimiter or " "
    layout = _layout(file, sample, delimiter, options.header, column, guess_header)
    notes.found_format("tsv" if layout.dialect.delimiter == "\t" else "csv")
    if layout.doubt:
        notes.add(layout.doubt)
    # R quotes names and texts, and writes a bare NA for a missing value.
    from_r = layout.header_line and sample[layout.header_line - 1].startswith('"')
    missing = "NA" if from_r and not file.every_row else None
    width = len(layout.names)
    rows = split_rows(file, itertools.chain(sample, source), layout.dialect, width, layout.header_line, missing=missing)
    yield from headers.table_records(file, _fitted(file, rows, layout), layout.names, layout.header_line, notes)


def _fitted(file: File, rows: Iterable[Row], layout: _Layout) -> Iterator[Row]:
    """The rows without empty cells past the last column. Any other cell there is an error."""
    width = len(layout.names)
    for line, cells in rows:
        if len(cells) > width and line > layout.header_line:
            if "".join(cells[width:]).strip():
                raise file.error(
                    line,
                    f"this row has {len(cells)} cells where the table has {width}. Put double quotes around text "
                    f"that holds {layout.dialect.delimiter!r}, or name another --delimiter.",
                )
            del cells[width:]
        yield line, cells


def _layout(
    file: File, sample: list[str], delimiter: str | None, header: bool | None, column: Column, guess_header: bool
) -> _Layout:
    """``delimiter`` and ``header`` are what the user or the file has declared, if anything."""
    dialects = {each: find_dialect(sample, each) for each in delimiter or _DELIMITERS + NO_DELIMITER}
    rows = {each: sample_rows(sample, dialect) for each, dialect in dialects.items()}
    # A row that names the column is the header, and shows which delimiters are possible.
    named = {
        each: _layout_from(sample, found, dialects[each], Header(index))
        for each, found in rows.items()
        if header is not False and (index := headers.named_header(found, column)) is not None
    }
    tables = {each: layout for each, layout in named.items() if len(layout.names) > 1}
    if len(tables) > 1:
        return tables.get(_detect_delimiter(file, sample, "".join(tables))) or next(iter(tables.values()))
    if tables:
        return next(iter(tables.values()))
    if named:
        return named.get(NO_DELIMITER) or next(iter(named.values()))

    def layout_with(each: str) -> _Layout:
        if header is None and _has_row_names(sample, rows[each], dialects[each], 0):
            found = Header(0)
        else:
            found = headers.unnamed_header(rows[each], header, guess=guess_header)
        return _layout_from(sample, rows[each], dialects[each], found)

    layout = layout_with(delimiter or _detect_delimiter(file, sample, _DELIMITERS))
    # Commas in a single column of prose also give cells, but not the same number in each row.
    is_prose = len(layout.names) == 1 or layout.regularity < (0.3 if layout.header_line else 0.9)
    return layout_with(NO_DELIMITER) if is_prose and guess_header and not delimiter else layout


def _detect_delimiter(file: File, sample: list[str], candidates: str) -> str:
    filled = [line for line in sample if line.strip()][:_DETECTION_LINES]
    text = "\n".join(filled)[:_DETECTION_CHARACTERS]
    present = [each for each in candidates if each in text]
    if len(present) < 2:
        return present[0] if present else NO_DELIMITER
    # Prose has commas but no tabs.
    if "\t" in present and file.suffix != ".csv" and sum("\t" in line.strip() for line in filled) > len(filled) / 2:
        return "\t"

    import clevercsv

    dialect = clevercsv.Detector().detect(text, delimiters=present)
    if dialect is None or (dialect.delimiter == "," and _is_regular(filled, ",") and _is_regular(filled, ";")):
        raise MlxMlmError(
            f"{file.name} could have its columns separated by {' or '.join(map(repr, present))}, or have only one. "
            "Name the character with --delimiter, or give --delimiter none."
        )
    return dialect.delimiter or NO_DELIMITER


def _is_regular(sample: list[str], delimiter: str) -> bool:
    """Whether ``delimiter`` gives every row the same number of cells, and more than one."""
    widths = {len(cells) for _, cells in sample_rows(sample, find_dialect(sample, delimiter))}
    return len(widths) == 1 and widths != {1}


def _layout_from(sample: list[str], rows: list[Row], dialect: Dialect, header: Header) -> _Layout:
    if not rows:
        return _Layout(dialect, [""], 0, 0.0)
    widths = Counter(len(cells) for _, cells in rows[header.row :])
    if header.row is None:
        line, names = 0, [""] * max(widths, key=lambda width: (width > 1 and widths[width] >= widths[1], widths[width]))
    else:
        line, names = rows[header.row]
        if _has_row_names(sample, rows, dialect, header.row):
            names = ["", *names]
    return _Layout(dialect, names, line, widths[len(names)] / widths.total(), header.doubt)


def _has_row_names(sample: list[str], rows: list[Row], dialect: Dialect, index: int) -> bool:
    """Whether the row at ``index`` is a header with no cell for the first column, which names the rows. R does this."""
    # The sample may end inside its last row.
    below = rows[index + 1 : -1 if len(sample) == headers.SAMPLE_ROWS else None]
    if not below:
        return False
    header_line, names = rows[index]
    first = [cells[0] for _, cells in below]
    if {len(cells) for _, cells in below} != {len(names) + 1} or len(set(first)) < len(first):
        return False
    if not any(cells[-1] for _, cells in below) or not headers.looks_like_names([*names, ""]):
        return False
    all_quoted = all(sample[line - 1].startswith('"') for line in (header_line, *(line for line, _ in below)))
    # One unquoted cell above two columns is more likely a title, or the name of a column of text with commas.
    is_key = all(map(str.isdecimal, first)) or (dialect.delimiter == "\t" and not any(" " in cell for cell in first))
    return all_quoted or (len(names) > 1 and is_key)
