"""The reader of CSV and TSV files, as spreadsheets and people save them."""

import csv
import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mlx_mlm.data.fields import simplified
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes, Record, lines, too_long

SUFFIXES = (".csv", ".tsv", ".tab")

_DELIMITERS = ",;\t|"
# The delimiter of a table with one column, in which a comma is text.
_NO_DELIMITER = "\x1f"
_SAMPLE_LINES, _TITLE_ROWS = 300, 30
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d%?")

Row = tuple[int, list[str]]


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]
    header_line: int
    """0 if there is no header."""
    named: bool
    """Whether the header has the column that is wanted."""
    regularity: float


def looks_like_table(head: str, wanted: str) -> bool:
    """For a table under another name, or on standard input: its first line has to name the wanted column."""
    cells = re.split(f"[{_DELIMITERS}]", head.lstrip().partition("\n")[0][:10_000])
    named = simplified(wanted) in (simplified(cell.strip(' "')) for cell in cells)
    return len(cells) > 1 and named and not cells[1].startswith(" ") and _looks_like_names(cells)


def read_table(file: File, blocks: Iterable[str], wanted: str, notes: Notes) -> Iterator[Record]:
    """Rows as dicts. Without a header, columns are called 1, 2, ... ``wanted`` helps to find the header."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    source = lines(file, blocks)
    sample = list(itertools.islice(source, _SAMPLE_LINES))
    delimiters = "\t" + _DELIMITERS if file.suffix in (".tsv", ".tab") else _DELIMITERS
    if sample and (declared := re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*', sample[0])) and declared[1] != '"':
        delimiters, sample[0] = declared[1], ""
    layout = _find_layout(sample, delimiters, wanted)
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
                f"Put double quotes around text that holds {layout.delimiter!r}.",
            )
        else:
            yield line, dict(zip(names, cells, strict=False))


def _unique(names: list[str]) -> list[str]:
    return [
        str(number) if not name else name if names.count(name) == 1 else f"{name} ({number})"
        for number, name in enumerate(names, 1)
    ]


def _rows(file: File, source: Iterator[str], layout: _Layout) -> Iterator[Row]:
    """Rows with their first lines. Quotes are text in a row that cannot be using them as CSV does."""
    delimiter, width = layout.delimiter, len(layout.names)
    taken: list[str] = []
    again: deque[str] = deque()

    def feed() -> str | None:
        line = again.popleft() if again else next(source, None)
        if line is None:
            return None
        taken.append(line)
        return line + "\n"

    number = 1
    while (first := again.popleft() if again else next(source, None)) is not None:
        if '"' not in first or number < layout.header_line:
            yield number, first.split(delimiter)
            number += 1
            continue
        again.appendleft(first)
        taken.clear()
        try:
            cells = next(csv.reader(iter(feed, None), delimiter=delimiter, skipinitialspace=True, strict=True))
            # Many TSV files quote nothing, and there two stray quotes would swallow the whole rows between them.
            literal = delimiter == "\t" and len(taken) > 1 < width and all(t.count("\t") == width - 1 for t in taken)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(file, number) from None
            balanced = first.count('"') % 2 == 0
            padded = _padded(first, delimiter) if balanced else None
            literal = padded is None
            if padded is not None:
                again.extendleft(reversed(taken[1:]))
                del taken[1:]
                cells = padded
            elif delimiter not in ("\t", _NO_DELIMITER) and not (balanced and first.count(delimiter) == width - 1):
                raise file.error(
                    number,
                    'a quoted cell in this row does not close properly. Close it; write a quote inside it as "".',
                ) from None
        if literal:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = first.split(delimiter)
        yield number, cells
        number += len(taken)


def _padded(line: str, delimiter: str) -> list[str] | None:
    """The cells of a line whose only fault is spaces after a closing quote."""
    tight = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line)
    try:
        return next(csv.reader([tight], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def _find_layout(sample: list[str], delimiters: str, wanted: str) -> _Layout:
    single = _layout(sample, _NO_DELIMITER, wanted)
    layouts = [_layout(sample, delimiter, wanted) for delimiter in delimiters]
    tables = [
        layout
        for layout in layouts
        if len(layout.names) > 1 and (layout.named or layout.regularity >= (0.3 if layout.header_line else 0.9))
    ]
    # Where semicolons are as regular as commas, the commas are decimal.
    best = max(
        tables,
        key=lambda t: (t.named, bool(t.header_line), t.regularity, -t.header_line, t.delimiter == ";" and not t.named),
        default=single,
    )
    return single if single.named and not best.named else best


def _layout(sample: list[str], delimiter: str, wanted: str) -> _Layout:
    reader = csv.reader((line + "\n" for line in sample), delimiter=delimiter, skipinitialspace=True)
    rows: list[Row] = []
    line = 1
    for cells in reader:
        if "".join(cells).strip():
            rows.append((line, [cell.strip() for cell in cells]))
        line = reader.line_num + 1
    if not rows:
        return _Layout(delimiter, ["1"], 0, False, 0.0)

    def is_header(index: int) -> bool:
        cells = rows[index][1]
        below = [other for _, other in rows[index + 1 :] if other != cells]
        recurs = any(a and a == b for other in below for a, b in zip(cells, other, strict=False))
        return _looks_like_names(cells) and not recurs

    def layout(index: int, *, header: bool, named: bool = False) -> _Layout:
        line, cells = rows[index]
        regularity = sum(len(other) == len(cells) for _, other in rows[index:]) / len(rows[index:])
        names = cells if header else [""] * len(cells)
        return _Layout(delimiter, names, line if header else 0, named, regularity)

    top = range(min(len(rows), _TITLE_ROWS))
    naming = [i for i in top if simplified(wanted) in map(simplified, rows[i][1]) and not wanted.isdecimal()]
    if naming := [i for i in naming if i == 0 or is_header(i)]:
        return layout(max(naming, key=lambda i: _filled(rows[i][1])), header=True, named=True)
    # A title is narrower than the table under it.
    usual = max(Counter(_filled(cells) for _, cells in rows).items(), key=lambda pair: pair[::-1])[0]
    first = next((i for i in top if _filled(rows[i][1]) + (not rows[i][1][0]) >= usual), 0)
    prose = first > 0 and (first == len(rows) - 1 or rows[first][1][-1].endswith((".", "!")))
    if is_header(first) and not prose:
        return layout(first, header=True)
    return layout(0, header=_filled(rows[0][1]) > 1 and is_header(0))


def _filled(cells: list[str]) -> int:
    return sum(map(bool, cells))


def _looks_like_names(cells: list[str]) -> bool:
    """Short labels, not sentences or numbers. One cell alone needs to be shorter to pass."""
    words = 6 if len(cells) > 1 else 2
    sentences = any(len(cell) > 60 or len(cell.split()) > words or re.search(r" .* .*[.!]$|。", cell) for cell in cells)
    numbers = [bool(_NUMBER.fullmatch(cell)) for cell in cells]
    scored_pair = numbers == [False, False, True]
    return not (sentences or any(numbers[:2]) or scored_pair)
