"""Reads CSV and TSV, including irregular files. CleverCSV finds the delimiter, and ``csv`` parses."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import simplified
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes, Record, lines, too_long
from mlx_mlm.data.options import ReadOptions

SUFFIXES = (".csv", ".tsv", ".tab")

_DELIMITERS = ",;\t|"
# The delimiter of a table with one column, in which a comma is text.
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES, _TITLE_ROWS = 300, 30
_DETECTION_LINES, _DETECTION_CHARACTERS = 60, 200_000
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_SEPARATOR_LINE = re.compile(r'(?i)"?sep=([^"])"?[,;\t]*')  # Excel's way to declare the delimiter

# The name of a column that the caller looks for, or a function that says whether some cells are the header.
Column = str | Callable[[list[str]], object]
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]
    header_line: int  # 0 if there is no header
    regularity: float  # the share of rows that have a cell for each name


def looks_like_table(head: str, column: Column) -> bool:
    """For a table with another suffix, or on standard input: its first line must be a header that has ``column``."""
    cells = re.split(f"[{_DELIMITERS}]", head.lstrip().partition("\n")[0][:10_000])
    return len(cells) > 1 and _has_column(cells, column) and not cells[1].startswith(" ") and _looks_like_names(cells)


def has_header(file: File, head: str, column: Column) -> bool:
    """Whether the first line has ``column``. In a file with a table's suffix, a title may come before it."""
    count = _TITLE_ROWS if file.suffix in SUFFIXES else 1
    top = head.strip().split("\n", count)[:count]
    return any(_has_column(re.split(f"[{_DELIMITERS}]", line), column) for line in top)


def _has_column(cells: list[str], column: Column) -> bool:
    """Whether ``cells`` name the column that the caller looks for."""
    cells = [cell.strip(' "') for cell in cells]
    if callable(column):
        return bool(column(cells))
    return not column.isdecimal() and simplified(column) in map(simplified, cells)


def read_table(
    file: File, blocks: Iterable[str], options: ReadOptions, notes: Notes, column: Column, *, guess_header: bool
) -> Iterator[Record]:
    """Rows as dicts. Without a header, columns are called 1, 2, ..."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    source = lines(file, blocks)
    sample = list(itertools.islice(source, _SAMPLE_LINES))
    delimiter = _NO_DELIMITER if options.delimiter == "none" else options.delimiter
    if options.format == "tsv":
        delimiter = delimiter or "\t"
    if sample and (declared := _SEPARATOR_LINE.fullmatch(sample[0])):
        delimiter = delimiter or declared[1]
        sample[0] = ""
    layout = _layout(file, sample, delimiter, options.header, column, guess_header)
    names = _unique(layout.names)
    width = len(names)
    for line, cells in _rows(file, itertools.chain(sample, source), layout):
        if line == layout.header_line or not "".join(cells).strip():
            continue
        if line < layout.header_line:
            notes.add("skipped rows above the header", line=line)
        elif layout.header_line and [cell.strip() for cell in cells] == layout.names:
            notes.add("skipped repeats of the header", line=line)
        elif "".join(cells[width:]).strip():
            raise file.error(
                line,
                f"this row has {len(cells)} cells where the table has {width}. "
                f"Put double quotes around text that holds {layout.delimiter!r}, or name another --delimiter.",
            )
        else:
            yield line, dict(zip(names, cells, strict=False))


def _unique(names: list[str]) -> list[str]:
    return [
        str(number) if not name else name if names.count(name) == 1 else f"{name} ({number})"
        for number, name in enumerate(names, 1)
    ]


def _rows(file: File, source: Iterator[str], layout: _Layout) -> Iterator[Row]:
    """Rows with their first lines. In a row whose quotes are not valid CSV, the quotes are text."""
    delimiter = layout.delimiter
    width = len(layout.names)
    used: list[str] = []
    unread: deque[str] = deque()

    def next_line() -> str | None:
        line = unread.popleft() if unread else next(source, None)
        if line is None:
            return None
        used.append(line)
        return line + "\n"

    number = 1
    while (first := unread.popleft() if unread else next(source, None)) is not None:
        if '"' not in first or number < layout.header_line:
            yield number, first.split(delimiter)
            number += 1
            continue
        unread.appendleft(first)
        used.clear()
        try:
            cells = next(csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=True, strict=True))
            # Many TSV files quote nothing, and there two stray quotes would join all the rows between them.
            literal = delimiter == "\t" and len(used) > 1 < width and all(t.count("\t") == width - 1 for t in used)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(file, number) from None
            balanced = first.count('"') % 2 == 0
            padded = _parse_padded(first, delimiter) if balanced else None
            literal = padded is None
            if padded is not None:
                unread.extendleft(reversed(used[1:]))
                del used[1:]
                cells = padded
            elif delimiter not in ("\t", _NO_DELIMITER) and not (balanced and first.count(delimiter) == width - 1):
                raise file.error(
                    number,
                    'a quoted cell in this row does not close properly. Close it; write a quote inside it as "".',
                ) from None
        if literal:
            unread.extendleft(reversed(used[1:]))
            del used[1:]
            cells = first.split(delimiter)
        yield number, cells
        number += len(used)


def _parse_padded(line: str, delimiter: str) -> list[str] | None:
    """Parse a line whose only error is spaces after a closing quote. None if it has other errors."""
    tight = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([tight], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def _layout(
    file: File, sample: list[str], delimiter: str | None, header: bool | None, column: Column, guess_header: bool
) -> _Layout:
    """``delimiter`` and ``header`` are what the user or the file has declared, if anything."""
    rows = {each: _sample_rows(sample, each) for each in delimiter or _DELIMITERS + _NO_DELIMITER}
    # A row that names the column is the header, and shows which delimiters are possible.
    named = {
        each: _layout_from(found, each, index)
        for each, found in rows.items()
        if header is not False and (index := _named_header(found, column)) is not None
    }
    tables = {each: layout for each, layout in named.items() if len(layout.names) > 1}
    if len(tables) > 1:
        return tables.get(_detect_delimiter(file, sample, "".join(tables))) or next(iter(tables.values()))
    if tables:
        return next(iter(tables.values()))
    if named:
        return named.get(_NO_DELIMITER) or next(iter(named.values()))

    def layout_with(each: str) -> _Layout:
        if header is None and guess_header:
            return _layout_from(rows[each], each, _likely_header(rows[each]))
        return _layout_from(rows[each], each, 0 if header else None)

    layout = layout_with(delimiter or _detect_delimiter(file, sample, _DELIMITERS))
    # Commas in a single column of prose also give cells, but not the same number in each row.
    is_prose = len(layout.names) == 1 or layout.regularity < (0.3 if layout.header_line else 0.9)
    return layout_with(_NO_DELIMITER) if is_prose and guess_header and not delimiter else layout


def _detect_delimiter(file: File, sample: list[str], candidates: str) -> str:
    filled = [line for line in sample if line.strip()][:_DETECTION_LINES]
    text = "\n".join(filled)[:_DETECTION_CHARACTERS]
    present = [each for each in candidates if each in text]
    if len(present) < 2:
        return present[0] if present else _NO_DELIMITER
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
    return dialect.delimiter or _NO_DELIMITER


def _is_regular(sample: list[str], delimiter: str) -> bool:
    """Whether ``delimiter`` gives every row the same number of cells, and more than one."""
    widths = {len(cells) for _, cells in _sample_rows(sample, delimiter)}
    return len(widths) == 1 and widths != {1}


def _sample_rows(sample: list[str], delimiter: str) -> list[Row]:
    """The rows that are not blank, with their cells trimmed."""
    reader = csv.reader((line + "\n" for line in sample), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    for cells in reader:
        if "".join(cells).strip():
            rows.append((line, [cell.strip() for cell in cells]))
        line = reader.line_num + 1
    return rows


def _layout_from(rows: list[Row], delimiter: str, header: int | None) -> _Layout:
    """``header`` is an index into ``rows``, or None if there is no header."""
    if not rows:
        return _Layout(delimiter, [""], 0, 0.0)
    widths = Counter(len(cells) for _, cells in rows[header:])
    if header is None:
        line, names = 0, [""] * max(widths, key=lambda width: (width > 1 and widths[width] >= widths[1], widths[width]))
    else:
        line, names = rows[header]
    return _Layout(delimiter, names, line, widths[len(names)] / widths.total())


def _named_header(rows: list[Row], column: Column) -> int | None:
    """The index of the row that names ``column``, if one near the top does."""
    naming = [index for index, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if _has_column(cells, column)]
    naming = [index for index in naming if index == 0 or _could_be_header(rows, index)]
    return max(naming, key=lambda index: _filled(rows[index][1]), default=None)


def _likely_header(rows: list[Row]) -> int | None:
    """The index of the row that looks like a header, if one does."""
    if not rows:
        return None
    # A title is narrower than the table under it.
    common_width = max(Counter(_filled(cells) for _, cells in rows).items(), key=lambda pair: pair[::-1])[0]
    top = enumerate(rows[:_TITLE_ROWS])
    first = next((index for index, (_, cells) in top if _filled(cells) + (not cells[0]) >= common_width), 0)
    prose = first > 0 and (first == len(rows) - 1 or rows[first][1][-1].endswith((".", "!")))
    if _could_be_header(rows, first) and not prose:
        return first
    return 0 if _filled(rows[0][1]) > 1 and _could_be_header(rows, 0) else None


def _could_be_header(rows: list[Row], index: int) -> bool:
    """Whether the row's cells look like names, and none of them comes again in its column."""
    cells = rows[index][1]
    below = [other for _, other in rows[index + 1 :] if other != cells]
    recurs = any(a and a == b for other in below for a, b in zip(cells, other, strict=False))
    return _looks_like_names(cells) and not recurs


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _looks_like_names(cells: list[str]) -> bool:
    """Short labels, not sentences or numbers. A row of one cell has a lower limit on its words."""
    words = 6 if len(cells) > 1 else 2
    sentences = any(len(cell) > 60 or len(cell.split()) > words or re.search(r" .* .*[.!]$|。", cell) for cell in cells)
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    scored_pair = numbers == [False, False, True]
    return not (sentences or any(numbers[:2]) or scored_pair)
