"""Finds the header among the first rows of a table or a sheet, and turns the rows under it into records."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from mlx_mlm.data.fields import simplified
from mlx_mlm.data.files import File, Notes, Record, listing, printable

SAMPLE_ROWS, TITLE_ROWS = 300, 30
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d%?")
_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z\d]*(_[A-Za-z\d]+)+|[a-z]{2,}([A-Z][a-z]+)+")
_RULE = re.compile(r"[ :]*-{3}[-+: ]*")  # under the header of a Markdown table, or of a database's output
_FENCE = re.compile(r"```\w*")  # around a table that was copied from a chat or a Markdown file
_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")
_USUAL_NAME = re.compile(
    r"(abstract|anchor|answer|author|body|caption|category|class|col|column|comment|content|context|data|date"
    r"|description|doc|document|entry|feedback|headline|hypothesis|id|idx|index|input|intent|item|key|keyword|label"
    r"|language|line|message|name|negative|note|output|paragraph|passage|phrase|positive|premise|product|prompt|query"
    r"|question|rating|response|review|score|sentence|sentiment|source|string|subject|summary|tag|target|term|text"
    r"|title|token|topic|tweet|type|url|utterance|v|value|word)s?\d*|\d+"
)

# The name of a column that the caller looks for, or a function that says whether some cells are the header.
Column = str | Callable[[list[str]], object]
Row = tuple[int, list[str]]


class Header(NamedTuple):
    """``row`` is the index of the header, or None if there is none. ``doubt`` is a warning for the user."""

    row: int | None
    doubt: str = ""


class WholeRow(dict[str, str]):
    """A row of a file that is read with ``every_row``. It has a cell for every column.

    Keys are made unique, so ``header`` holds the names as they were written. It is None if the table has no header.
    """

    header: list[str] | None = None


def table_records(
    file: File, rows: Iterable[Row], names: list[str], header_line: int, notes: Notes
) -> Iterator[Record]:
    """The rows under the header, as dicts."""
    keys = column_keys(names)
    blank_lines: list[int] = []

    def record(cells: list[str]) -> dict[str, str]:
        if len(cells) > len(keys):
            keys.extend(column_keys(names + [""] * (len(cells) - len(names)))[len(keys) :])
        if not file.every_row:
            return dict(zip(keys, cells, strict=False))
        row = WholeRow(zip(keys, cells + [""] * (len(keys) - len(cells)), strict=True))
        row.header = names + [""] * (len(keys) - len(names)) if header_line else None
        return row

    written = [name for name in names if name]
    totals: Row | None = None  # It is an ordinary row if another follows it.
    for line, cells in rows:
        text = "".join(cells).strip()
        if line == header_line or (header_line and line == header_line + 1 and _is_rule(cells, text)):
            continue
        if _FENCE.fullmatch(text):
            notes.add("skipped code fences", line=line, warning=False)
        elif line < header_line:
            if text:
                notes.add("skipped rows above the header", line=line)
        elif file.every_row and not text and len(cells) <= 1:
            blank_lines.append(line)  # Those at the end of the file are not rows.
        elif file.every_row:
            yield from ((blank, record([])) for blank in blank_lines)
            blank_lines.clear()
            yield line, record(cells)
        elif written and text.startswith(written[0]) and [*filter(None, map(str.strip, cells))] == written:
            notes.add("skipped repeats of the header", line=line)
        elif text:
            if totals:
                yield totals[0], record(totals[1])
            totals = (line, cells) if header_line and _is_totals(cells, text) else None
            if not totals:
                yield line, record(cells)
    if totals:
        notes.add("skipped the row of totals", line=totals[0])


def _is_totals(cells: list[str], text: str) -> bool:
    """Whether a row has the word Total and otherwise only numbers. A lone 0 or 1 beside that word is its label."""
    if not _TOTAL.match(text):
        return False
    first, *others = filter(None, map(str.strip, cells))
    return bool(_TOTAL.fullmatch(first)) and all(map(_NUMBER.fullmatch, others)) and bool(set(others) - {"0", "1"})


def _is_rule(cells: list[str], text: str) -> bool:
    return bool(text) and all(_RULE.fullmatch(cell) for cell in cells if cell.strip())


def column_keys(names: list[str]) -> list[str]:
    """A different key for each column. One with no name is called by its number, from 1."""
    if _are_numbered(names):
        names = [""] * len(names)
    counts = Counter(names)
    keys = []
    for number, name in enumerate(names, 1):
        if not name and str(number) not in counts:
            keys.append(str(number))
        elif name and counts[name] == 1:
            keys.append(name)
        else:
            keys.append(f"{name} ({number})".lstrip())
    return keys


def _are_numbered(cells: list[str]) -> bool:
    """pandas calls columns with no names 0, 1, 2, and leaves the cell above its index empty."""
    names = cells[1:] if cells[:1] == [""] else cells
    return bool(names) and names == list(map(str, range(len(names))))


def has_column(cells: list[str], column: Column) -> bool:
    """Whether ``cells`` name the column that the caller looks for."""
    cells = [cell.strip(" \"'") for cell in cells]
    if callable(column):
        return bool(column(cells))
    return not column.isdecimal() and simplified(column) in map(simplified, cells)


def named_header(rows: list[Row], column: Column) -> int | None:
    """The index of the row that names ``column``, if one near the top does. ``rows`` are trimmed, and none is blank."""
    naming = [index for index, (_, cells) in enumerate(rows[:TITLE_ROWS]) if has_column(cells, column)]
    naming = [index for index in naming if index == 0 or _could_be_header(rows, index)]
    return max(naming, key=lambda index: _filled(rows[index][1]), default=None)


def unnamed_header(rows: list[Row], declared: bool | None, *, guess: bool) -> Header:
    """The header of a table in which no row names the wanted column. ``declared`` is the value of ``--header``."""
    if not rows or declared is False or (declared is None and not guess):
        return Header(None)
    if declared:
        return Header(0)
    if _are_numbered(rows[0][1]) and any(cell and not _NUMBER.fullmatch(cell) for _, row in rows[1:2] for cell in row):
        return Header(0)
    index = _candidate(rows)
    if index is None:
        return Header(None)
    cells = rows[index][1]
    below = [other for _, other in rows[index + 1 :] if other != cells and not _is_rule(other, "-")]
    columns = [
        (name, [other[at] for other in below if at < len(other) and other[at]]) for at, name in enumerate(cells) if name
    ]
    stands_out = index > 0 or not cells[0] or any(_stands_out(name, values) for name, values in columns)
    # In a single column of words, a usual name may be just the first of them.
    if (stands_out or len(columns) > 1) and any(_is_name(name, values) for name, values in columns):
        return Header(index)
    shown = listing([f'"{printable(name, 40)}"' for name, _ in columns])
    if stands_out or any(is_usual_name(name) or _is_name(name, values) for name, values in columns):
        return Header(index, f"took the row {shown} as the header (if it is data, give --no-header)")
    return Header(None, f"took the first row, {shown}, as data (if it is the header, give --header)")


def _candidate(rows: list[Row]) -> int | None:
    """The index of the only row that could be the header, if one could."""
    # A title is narrower than the table under it.
    common_width = max(Counter(_filled(cells) for _, cells in rows).items(), key=lambda pair: pair[::-1])[0]
    top = enumerate(rows[:TITLE_ROWS])
    first = next((index for index, (_, cells) in top if _filled(cells) + (not cells[0]) >= common_width), 0)
    prose = first > 0 and (first == len(rows) - 1 or rows[first][1][-1].endswith((".", "!")))
    if _could_be_header(rows, first) and not prose:
        return first
    return 0 if _filled(rows[0][1]) > 1 and _could_be_header(rows, 0) else None


def _is_name(cell: str, values: list[str]) -> bool:
    """Whether ``cell`` is clearly the name of a column with these values, and not one of them."""
    if _NUMBER.fullmatch(cell):
        return False
    if values and all(map(_NUMBER.fullmatch, values)):
        return True
    if is_usual_name(cell) and not any(map(is_usual_name, values)):
        return True
    return bool(_IDENTIFIER.fullmatch(cell)) and not any(map(_IDENTIFIER.fullmatch, values))


def is_usual_name(cell: str) -> bool:
    return not _NUMBER.fullmatch(cell) and all(map(_USUAL_NAME.fullmatch, simplified(cell[:60]).split(" ")))


def _stands_out(cell: str, values: list[str]) -> bool:
    """Whether ``cell`` differs in kind from the values under it."""
    if not values:
        return False
    words = [len(value.split()) for value in values]
    return (
        len(set(values)) <= len(values) / 2  # labels, among which the cell does not occur
        or len(cell.split()) < min(words)
        or len(cell.split()) + 2 <= statistics.median(words)
        or 3 * len(cell) <= statistics.median(map(len, values))
        or (len(values) > 2 and len(styles := set(map(_style, values))) == 1 and _style(cell) not in styles)
    )


def _style(cell: str) -> tuple[bool, bool, bool]:
    return cell[0].isupper(), cell.isupper(), any(map(str.isdigit, cell))


def _could_be_header(rows: list[Row], index: int) -> bool:
    """Whether the row's cells look like names, and none of them comes again in its column."""
    cells = rows[index][1]
    below = [other for _, other in rows[index + 1 :] if other != cells]
    recurs = any(a and a == b for other in below for a, b in zip(cells, other, strict=False))
    return looks_like_names(cells) and not recurs


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def looks_like_names(cells: list[str]) -> bool:
    """Short labels, not sentences or numbers. A row of one cell has a lower limit on its words."""
    words = 6 if len(cells) > 1 else 2
    sentences = any(len(cell) > 60 or len(cell.split()) > words or re.search(r" .* .*[.!]$|。", cell) for cell in cells)
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    scored_pair = numbers == [False, False, True]
    return not (sentences or any(numbers[:2]) or scored_pair)
