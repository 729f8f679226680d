"""Splits the lines of a CSV or TSV file into rows of cells, by the way in which the file quotes them."""

import csv
import dataclasses
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from mlx_mlm.data.files import File, too_long
from mlx_mlm.data.headers import Row

# The delimiter of a table with one column, in which a comma is text.
NO_DELIMITER = "\x1f"
# Text seldom holds these delimiters, so many files that use them quote nothing.
_SELDOM_IN_TEXT = "\t|"
_QUOTED_CELL = re.compile(r' *"([^"]|"")*" *')


@dataclass(frozen=True)
class Dialect:
    """``quote`` is None if quotes are text. With ``backslashes``, a backslash escapes a quote or a delimiter."""

    delimiter: str
    quote: str | None = '"'
    backslashes: bool = False
    skips_spaces: bool = True  # those at the start of a cell

    def reader(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        """A ``csv.reader`` of ``lines``, which have no line ends."""
        if self.backslashes:
            # A backslash before any other character is text, as in C:\Users.
            escape = re.compile(rf"(\\(?:[\\\"'{re.escape(self.delimiter)}]|$))|\\")
            lines = (escape.sub(lambda found: found[1] or "\\\\", line) for line in lines)
        return csv.reader(
            (line + "\n" for line in lines),
            delimiter=self.delimiter,
            quotechar=self.quote,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar="\\" if self.backslashes else None,
            skipinitialspace=self.skips_spaces,
            strict=strict,
        )

    def is_plain(self, line: str) -> bool:
        """Whether the line's cells are just the text between its delimiters."""
        return self.quote is None or not (self.quote in line or (self.backslashes and "\\" in line))


def find_dialect(sample: list[str], delimiter: str) -> Dialect:
    """How the first lines of a file are quoted, if ``delimiter`` separates its cells."""
    filled = [line for line in sample if line.strip()]
    dialect = Dialect(delimiter)
    if delimiter in "'\\" or not filled:
        return dialect
    if re.fullmatch(rf"'[^']*'({re.escape(delimiter)} ?'[^']*')+", filled[0]):
        dialect = Dialect(delimiter, "'")
    if any(f"\\{dialect.quote}" in line or f"\\{delimiter}" in line for line in filled):
        escaped = dataclasses.replace(dialect, backslashes=True)
        if _faults(sample, escaped) < _faults(sample, dialect):
            return escaped
    if dialect.quote == '"' and delimiter in _SELDOM_IN_TEXT and _quotes_nothing(filled, delimiter):
        return Dialect(delimiter, None)
    return dialect


def _faults(sample: list[str], dialect: Dialect) -> int:
    """The number of rows that ``dialect`` cannot parse, or that it gives an unusual number of cells."""
    widths: Counter[int] = Counter()
    errors = 0
    reader = dialect.reader(sample, strict=True)
    while True:
        try:
            cells = next(reader)
        except csv.Error:
            errors += 1
        except StopIteration:
            return errors + widths.total() - max(widths.values(), default=0)
        else:
            if cells:
                widths[len(cells)] += 1


def _quotes_nothing(lines: list[str], delimiter: str) -> bool:
    """Whether every line is a row, and the quotes are not such as a program that quotes cells would write."""
    rows = [line.split(delimiter) for line in lines]
    if len({len(cells) for cells in rows}) > 1 or len(rows[0]) == 1:
        return False
    with_quotes = [cell for cells in rows for cell in cells if '"' in cell]
    quoted = [cell for cell in with_quotes if _QUOTED_CELL.fullmatch(cell)]
    is_used = len(quoted) >= len(rows) / 2 or any('""' in cell or "," in cell for cell in quoted)
    return len(quoted) < len(with_quotes) and not is_used


def sample_rows(sample: list[str], dialect: Dialect) -> list[Row]:
    """The rows that are not blank, with their cells trimmed. No line is an error."""
    read = 0

    def counted() -> Iterator[str]:
        nonlocal read
        for line in sample:
            read += 1
            yield line

    rows: list[Row] = []
    line = 1
    for cells in dialect.reader(counted()):
        if "".join(cells).strip():
            rows.append((line, [cell.strip() for cell in cells]))
        line = read + 1
    return rows


class _Lines:
    """Lines that can be read again. ``used`` holds those of the current row."""

    def __init__(self, source: Iterator[str]) -> None:
        self.used: list[str] = []
        self._source = source
        self._unread: deque[str] = deque()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        self.used.append(self._unread.popleft() if self._unread else next(self._source))
        return self.used[-1]

    def rewind(self, keep: int) -> None:
        self._unread.extendleft(reversed(self.used[keep:]))
        del self.used[keep:]


def split_rows(
    file: File, source: Iterator[str], dialect: Dialect, width: int, header_line: int, *, missing: str | None
) -> Iterator[Row]:
    """Rows with their first lines. A cell that is ``missing``, and has no quotes around it, is empty."""
    lines = _Lines(source)
    padded_quote = re.compile(rf"(^|{re.escape(dialect.delimiter)}) +{dialect.quote}")
    exact = dataclasses.replace(dialect, skips_spaces=False)
    parameters = dialect.reader([], strict=True).dialect
    number = 1
    for first in lines:
        if dialect.is_plain(first) or number < header_line:
            cells = first.split(dialect.delimiter)
        elif file.every_row and not padded_quote.search(first):
            # A copy keeps the spaces that begin a cell, unless they could come before its opening quote.
            cells = _quoted_row(file, number, lines, exact, width)
        else:
            try:  # Most rows are one valid line, and this is the quick way to read those.
                cells = next(csv.reader([first], parameters))
            except csv.Error:
                cells = []
            if len(cells) != width or dialect.backslashes:
                cells = _quoted_row(file, number, lines, dialect, width)
        if missing and missing in cells and not any(f'"{missing}"' in line for line in lines.used):
            cells = ["" if cell == missing else cell for cell in cells]
        yield number, cells
        number += len(lines.used)
        lines.used.clear()


def _quoted_row(file: File, number: int, lines: _Lines, dialect: Dialect, width: int) -> list[str]:
    """The row that starts at the line just read. If its quotes are not valid CSV, they are text."""
    first = lines.used[0]
    delimiter = dialect.delimiter
    unquoted = first.split(delimiter)
    cells = _parse(file, number, lines, dialect)
    if (cells is None or len(cells) > width) and any('\\"' in line for line in lines.used) and not dialect.backslashes:
        # The first lines of the file had no quote to escape.
        escaped = _parse(file, number, lines, dataclasses.replace(dialect, backslashes=True))
        if escaped is not None and len(escaped) == width:
            return escaped
        cells = _parse(file, number, lines, dialect)
    if cells is not None:
        # Where nothing is quoted, two stray quotes would join all the cells and rows between them.
        whole_rows = all(line.count(delimiter) == width - 1 for line in lines.used if line.strip())
        joined = len(cells) != width or (len(lines.used) > 1 and whole_rows)
        if not (delimiter in _SELDOM_IN_TEXT and len(unquoted) == width > 1 and joined):
            return cells
        lines.rewind(1)
        return unquoted
    lines.rewind(1)
    quote = str(dialect.quote)
    balanced = first.count(quote) % 2 == 0
    if balanced and (padded := _parse_padded(first, dialect)) is not None:
        return padded
    fits = len(unquoted) == width and (balanced or delimiter in _SELDOM_IN_TEXT)
    if fits or delimiter in ("\t", NO_DELIMITER):
        return unquoted
    raise file.error(
        number, f"a quoted cell in this row does not close properly. Close it; write a quote inside it as {quote * 2}."
    )


def _parse(file: File, number: int, lines: _Lines, dialect: Dialect) -> list[str] | None:
    """The current row, or None if it is not valid in ``dialect``."""
    lines.rewind(0)
    try:
        return next(dialect.reader(lines, strict=True))
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_long(file, number) from None
        return None


def _parse_padded(line: str, dialect: Dialect) -> list[str] | None:
    """Parse a line whose only error is spaces after a closing quote. None if it has other errors."""
    tight = re.sub(rf"(?<={dialect.quote}) +(?={re.escape(dialect.delimiter)}|$)", "", line)
    try:
        return next(dialect.reader([tight], strict=True))
    except csv.Error:
        return None
