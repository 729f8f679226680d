"""Puts the lines of PDF pages in reading order, and joins them into paragraphs."""

import itertools
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mlx_mlm.data.extraction.base import Paragraph
from mlx_mlm.data.extraction.prose import SOFT_HYPHEN, Spelling, space_between

ENDS_SENTENCE = re.compile(r"""[.!?:…。！？：؟।]["'”’»」)\]]*(?:(?<=[a-z]\.)\d{1,2})?$""")
_STOPS_IN_SENTENCE = re.compile(r"[a-z]{2}\. [A-Z][^.]* [a-z]+$")
_STARTS_ITEM = re.compile(r"[•◦▪▫■□●○‣⁃∙\uf000-\uf0ff]")
_STARTS_NUMBERED_ITEM = re.compile(r"(\(?(\d{1,2}|[a-z])[.)]|\[\d+\]|[-–*·]) ")
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
_DOTS_TO_PAGE_NUMBER = re.compile(r"(?:\. ?){5}\s*[\divxlc]+$")
_COLUMN_WIDTH = 7  # The narrowest line of a column of prose, in heights of its text.
_CELL_GAP = 4  # Justified text has no gap this wide, in the same unit.


@dataclass(slots=True, eq=False)
class Line:
    """A word, a line or a piece of one. y grows downwards. ``index`` is its first character's place in the page."""

    text: str
    left: float
    right: float
    top: float
    bottom: float
    size: float
    index: int
    is_pagination: bool = False
    has_cells: bool = False

    @classmethod
    def of(cls, parts: Sequence["Line"]) -> "Line":
        """Parts that stand side by side. The one with most text gives the height, so a footnote's mark does not."""
        if len(parts) == 1:
            return parts[0]
        sizes: Counter[float] = Counter()
        for part in parts:
            sizes[part.size] += len(part.text)
        size = max(sizes, key=sizes.__getitem__)
        main = next(part for part in parts if part.size == size)
        left, right = min(part.left for part in parts), max(part.right for part in parts)
        return cls(" ".join(part.text for part in parts), left, right, main.top, main.bottom, size, parts[0].index)

    @property
    def middle(self) -> float:
        return (self.top + self.bottom) / 2

    def is_level_with(self, other: "Line") -> bool:
        return abs(self.middle - other.middle) < 0.5 * max(self.size, other.size)

    def has_size_of(self, other: "Line") -> bool:
        return abs(self.size - other.size) <= 0.08 * max(self.size, other.size)


@dataclass
class Page:
    """``turned`` are the lines that do not run in the direction of most of the page."""

    number: int
    top: float
    bottom: float
    lines: list[Line]
    turned: list[Line]
    has_picture: bool  # known only for a page with little or no text


def rows_of(lines: Sequence[Line]) -> list[list[Line]]:
    """The lines that are level with each other, from the top down."""
    rows: list[list[Line]] = []
    for line in sorted(lines, key=lambda line: line.middle):
        if rows and line.is_level_with(rows[-1][0]):
            rows[-1].append(line)
        else:
            rows.append([line])
    return rows


def _columns(lines: list[Line], depth: int = 0) -> Iterator[list[Line]]:
    """The page's columns in reading order. A line that crosses two columns ends both, as a title or a caption does."""
    gutter = _gutter(lines) if depth < 4 else None
    if gutter is None:
        if lines:
            yield _whole_lines(lines)
        return
    single: list[Line] = []
    for crosses, rows in itertools.groupby(rows_of(lines), lambda row: any(_crosses(line, gutter) for line in row)):
        band = [line for row in rows for line in row]
        sides = _sides(band, gutter)
        if crosses or not _are_columns(*sides):
            single += band
            continue
        if single:
            yield from _columns(single, depth + 1)
            single = []
        text = "".join(line.text for line in band)
        for side in reversed(sides) if 3 * len(_RIGHT_TO_LEFT.findall(text)) > len(text) else sides:
            yield from _columns(side, depth + 1)
    if single:
        yield from _columns(single, 4 if len(single) == len(lines) else depth + 1)


def _crosses(line: Line, gutter: float) -> bool:
    return line.left < gutter < line.right


def _sides(lines: list[Line], gutter: float) -> tuple[list[Line], list[Line]]:
    return [line for line in lines if line.right <= gutter], [line for line in lines if line.left >= gutter]


def _is_wide(line: Line) -> bool:
    return line.right - line.left >= _COLUMN_WIDTH * line.size


def _gutter(lines: list[Line]) -> float | None:
    """The x, just left of where many lines start, that has most wide lines on its poorer side."""
    wide = list(filter(_is_wide, lines))
    starts = Counter(int(line.left) - 2 for line in wide)
    scores = {x: min(map(len, _sides(wide, x))) for x, _ in starts.most_common(8)}
    best = max(sorted(scores), key=scores.__getitem__, default=None)
    return best if best is not None and scores[best] else None


def _are_columns(left: list[Line], right: list[Line]) -> bool:
    """Whether two sides hold prose and stand beside each other. A table's cells are mostly short."""
    if not left or not right or len(left) + len(right) < 4:
        return False
    for side in (left, right):
        wide = sum(len(line.text) for line in side if _is_wide(line))
        if 3 * wide < 2 * sum(len(line.text) for line in side):
            return False
    tops = [min(line.top for line in side) for side in (left, right)]
    bottoms = [max(line.bottom for line in side) for side in (left, right)]
    return max(tops) < min(bottoms)


def _whole_lines(pieces: list[Line]) -> list[Line]:
    """The lines of one column. If some stand side by side, as cells with wrapped text do, the file's order is kept."""
    runs: list[list[Line]] = []
    for piece in sorted(pieces, key=lambda line: line.index):
        if runs and piece.is_level_with(runs[-1][-1]):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    lines = [Line.of(run) for run in runs]
    for line, run in zip(lines, runs, strict=True):
        line.has_cells = any(
            after.left - piece.right > _CELL_GAP * line.size for piece, after in itertools.pairwise(run)
        )
    rows = rows_of(lines)
    return [row[0] for row in rows] if len(rows) == len(lines) else lines


@dataclass
class _Block:
    """A paragraph so far. ``is_full`` says whether its last line reaches the edge of its column."""

    lines: list[Line]
    page: int
    is_full: bool = False


def in_paragraphs(pages: Sequence[Page]) -> Iterator[Paragraph]:
    """A paragraph may go on in the next column or page, also past footnotes. Its place is the page where it starts."""
    columns = [(page, column) for page in pages for column in _columns(page.lines)]
    spacings = _usual_spacings([column for _, column in columns])
    blocks: list[_Block] = []
    previous: list[_Block] = []
    for page, column in columns:
        found = list(_blocks(column, page.number, spacings))
        if found and (unfinished := _continued(previous, found[0])):
            unfinished.lines += found[0].lines
            unfinished.is_full = found[0].is_full
            blocks += found[1:]
            previous = [unfinished, *found[1:]]
        else:
            blocks += found
            previous = found
    for page in pages:
        blocks += _blocks(page.turned, page.number, spacings)
    spelling = Spelling(line.text for _, column in columns for line in column)
    for block in sorted(blocks, key=lambda block: block.page):
        yield Paragraph(spelling.join([line.text for line in block.lines]), f"page {block.page}")


def _usual_spacings(columns: list[list[Line]]) -> dict[int, float]:
    """For each size of text, the distance between the lines of a paragraph."""
    inside: dict[int, list[float]] = {}  # from lines that end inside a sentence
    others: dict[int, list[float]] = {}
    for column in columns:
        for line, after in itertools.pairwise(column):
            distance = after.bottom - line.bottom
            if line.has_size_of(after) and 0.8 * line.size < distance < 3 * line.size:
                goes_on = after.text[0].islower() and not ENDS_SENTENCE.search(line.text)
                (inside if goes_on else others).setdefault(round(line.size), []).append(distance)
    lowest = {size: min(sorted(found)[len(found) // 4], 1.6 * size) for size, found in others.items()}
    return lowest | {size: statistics.median_low(found) for size, found in inside.items()}


def _blocks(column: list[Line], page: int, spacings: dict[int, float]) -> Iterator[_Block]:
    column = [line for line in column if not _DOTS_TO_PAGE_NUMBER.search(line.text[-40:])]  # a table of contents
    if not column:
        return
    block = _Block([column[0]], page)
    for index, (line, after) in enumerate(itertools.pairwise(column)):
        neighbours = column[max(0, index - 4) : index + 5]
        if _starts_paragraph(line, after, neighbours, spacings):
            block.is_full = _is_full(line, after, neighbours)
            yield block
            block = _Block([], page)
        block.lines.append(after)
    block.is_full = len(column) > 1 and _is_full(column[-1], column[-1], column[-8:-1])
    yield block


def _is_full(line: Line, after: Line, neighbours: Sequence[Line]) -> bool:
    """Whether the first word of ``after`` would not have fitted on ``line``."""
    letters = 1 if space_between(line.text, after.text) == "" else len(after.text.split(" ", 1)[0]) + 1
    needed = (letters + 2) * (after.right - after.left) / len(after.text)
    if _RIGHT_TO_LEFT.search(line.text):
        room = line.left - min(each.left for each in neighbours)
    else:
        room = max(each.right for each in neighbours) - line.right
    # Text that was wrapped by counting letters has a ragged edge, which shows where a line stops inside a sentence.
    share = 0.3 if _STOPS_IN_SENTENCE.search(line.text) else 0.12
    return _is_wide(line) and room < max(needed, share * (line.right - line.left))


def _is_divided(line: Line, after: Line) -> bool:
    return line.text.endswith(("-", "‐", SOFT_HYPHEN)) and line.text[-2:-1].isalpha() and after.text[0].islower()


def _starts_paragraph(line: Line, after: Line, neighbours: Sequence[Line], spacings: dict[int, float]) -> bool:
    distance = after.bottom - line.bottom
    if _is_divided(line, after) and distance < 4 * line.size:
        return False
    if _STARTS_ITEM.match(after.text):
        return True
    ends_sentence = bool(ENDS_SENTENCE.search(line.text))
    goes_on = after.text[0].islower() and not ends_sentence
    spacing = spacings.get(round(line.size), 1.3 * line.size)
    if goes_on and _is_full(line, after, neighbours):  # A formula or another font may change the size and spacing.
        return not (distance < 1.7 * spacing and 0.8 * line.size < after.size < 1.25 * line.size)
    if line.has_cells or after.has_cells or not line.has_size_of(after) or not 0 < distance < 1.25 * spacing:
        return True
    if _STARTS_NUMBERED_ITEM.match(after.text) and not (_is_full(line, after, neighbours) and not ends_sentence):
        return True
    if ends_sentence and after.left - line.left > 0.8 * after.size and not _STARTS_NUMBERED_ITEM.match(line.text):
        return not _STARTS_ITEM.match(line.text) and not _RIGHT_TO_LEFT.search(line.text)
    return not goes_on and not line.text.endswith(",") and not _is_full(line, after, neighbours)


def _continued(previous: list[_Block], block: _Block) -> _Block | None:
    """The paragraph of the previous column, if any, that ``block`` goes on with."""
    first = block.lines[0]
    for candidate in reversed(previous):
        last = candidate.lines[-1]
        if last.has_size_of(first):
            if ENDS_SENTENCE.search(last.text) or _STARTS_ITEM.match(first.text):
                return None
            is_prose = candidate.is_full and len(candidate.lines) > 1 and _is_wide(first)
            return candidate if first.text[0].islower() or is_prose else None
        if last.size > first.size:
            return None
    return None
