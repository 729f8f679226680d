"""Removes running headers, footers, page numbers and watermarks from the pages of a PDF.

Text is removed only on evidence: the file marks it, it is a page number, or it recurs at the same height on a page
nearby. It must also stand apart from the body, or else be the first or last line of nearly every page.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from mlx_mlm.data.extraction.pdf_layout import ENDS_SENTENCE, Line, Page, rows_of

_MARGIN = 0.2  # The share of a page's height, at each end, in which such text may be.
_OUTER_MARGIN = 0.075  # Body text is seldom printed this near the edge.
_NEARBY = 4  # pages
_MOST_ROWS = 4
_NUMBER = re.compile(r"\d{1,9}")
_PAGE_NUMBER = re.compile(
    r"[-–—\[(| ]*(?:(?:[Pp]age|PAGE|[Pp]ágina|[Pp]agina|Seite|[Pp]\.|第) ?)?"
    r"(?:\d{1,3}|(?=[ivx])x{0,3}(?:ix|iv|v?i{0,3}))"
    r"(?: ?(?:/|of|de|di|von|sur|van) ?\d{1,4})?(?: ?[页頁])?[-–—\])| ]*"
)
_NAMES_PAGE = re.compile(r"(?i)\b(page|página|pagina|seite|p\.)|[页頁|]")

Group = list[Line]


def remove_margins(pages: Sequence[Page]) -> None:
    sizes: Counter[int] = Counter()
    for page in pages:
        for line in page.lines:
            sizes[round(line.size)] += len(line.text)
    body_size = max(sizes, key=sizes.__getitem__, default=0)
    edges = [[list(_groups(page, from_top=top)) for top in (True, False)] for page in pages]
    outer = [[line for groups in both for group in groups for line in group] for both in edges]
    offset = _numbering_offset(pages, outer)
    stamps = Counter(text for page in pages for text in {line.text for line in page.turned})
    bodies = []
    for index, page in enumerate(pages):
        nearby = [
            (page.number - pages[other].number, line)
            for other in range(max(0, index - _NEARBY), min(len(pages), index + _NEARBY + 1))
            if other != index
            for line in outer[other]
        ]
        removed = {line for line in page.lines if line.is_pagination}
        for groups in edges[index]:
            for depth, group in enumerate(groups):
                running = _running(group, page, nearby, offset, body_size, is_outermost=depth == 0)
                removed.update(running)
                if not removed.issuperset(group):
                    break
        bodies.append([line for line in page.lines if line not in removed])
    for end in (0, -1):
        adjoining = _adjoining(pages, bodies, end, body_size)
        bodies = [[line for line in body if line not in adjoining] for body in bodies]
    has_body = any(bodies)
    for page, body in zip(pages, bodies, strict=True):
        page.lines = body or _text_of_short_page(page, may_be_blank=has_body or page.has_picture)
        page.turned = [line for line in page.turned if stamps[line.text] <= max(1, len(pages) / 2)]


def _adjoining(pages: Sequence[Page], bodies: list[list[Line]], end: int, body_size: int) -> set[Line]:
    """Headers (``end`` is 0) or footers (-1) that are set as a line of the body, as in a printout of plain text."""
    found: dict[str, dict[Line, str]] = {}  # under each text, its lines and the text next to each
    for page, body in zip(pages, bodies, strict=True):
        rows = rows_of(page.lines)[:: -1 if end else 1]
        if len(rows) < 2 or len(rows[0]) > 1 or (line := rows[0][0]) not in body or line.size > 1.15 * body_size:
            continue
        if ENDS_SENTENCE.search(line.text) or line.text.endswith(",") or line.text[0].islower():
            continue
        text = line.text
        if _PAGE_NUMBER.fullmatch(text) or _NAMES_PAGE.search(text):
            text = re.sub(rf"\b{page.number}\b", "#", text, count=1)
        found.setdefault(text, {})[line] = rows[1][0].text
    text, lines = max(found.items(), key=lambda item: len(item[1]), default=("", {}))
    # Forms and letters begin alike for more than a line.
    is_running = len(lines) >= max(2 if "#" in text else 3, 0.8 * len(pages)) and len(set(lines.values())) > 1
    return set(lines) if is_running else set()


def _text_of_short_page(page: Page, *, may_be_blank: bool) -> list[Line]:
    """For a page on which everything recurs. Some of that may be its own text."""
    lines = [line for line in page.lines if not line.is_pagination and not _PAGE_NUMBER.fullmatch(line.text)]
    inner = [line for line in lines if _distance_to_edge(line, page) >= _OUTER_MARGIN]
    if not inner:
        return [] if may_be_blank else lines
    # A paragraph may begin in the outer margin.
    for line in sorted(set(lines) - set(inner), key=lambda line: -_distance_to_edge(line, page)):
        if any(line.has_size_of(other) and not _are_apart(line, other) for other in inner):
            inner.append(line)
    return inner


def _are_apart(line: Line, other: Line) -> bool:
    return abs(other.middle - line.middle) > 1.7 * min(line.size, other.size)


def _distance_to_edge(line: Line, page: Page) -> float:
    """As a share of the page's height."""
    return min(line.middle - page.top, page.bottom - line.middle) / max(1.0, page.bottom - page.top)


def _groups(page: Page, *, from_top: bool) -> Iterator[Group]:
    """The first few rows from one edge, in groups that each stand apart from the text further in."""
    rows = rows_of(page.lines)
    if not from_top:
        rows.reverse()
    centre = (page.top + page.bottom) / 2
    group: Group = []
    for index, row in enumerate(rows[:_MOST_ROWS]):
        line = row[0]
        distance = _distance_to_edge(line, page)
        # A word processor may put the number of a short page further in.
        limit = 0.3 if index == 0 and _PAGE_NUMBER.fullmatch(line.text) else _MARGIN
        if distance > limit or (line.middle < centre) != from_top:
            return
        group += row
        inner = rows[index + 1][0] if index + 1 < len(rows) else None
        if inner is None or _are_apart(line, inner) or (distance < _OUTER_MARGIN and not inner.has_size_of(line)):
            yield group
            group = []


def _numbers_at_ends(line: Line) -> set[int]:
    words = line.text.split(" ")
    return {int(word) for word in (words[0], words[-1]) if _NUMBER.fullmatch(word)}


def _numbering_offset(pages: Sequence[Page], outer: list[list[Line]]) -> int | None:
    """A page's printed number less its place in the file, if a good share of the pages agree on one."""
    votes: Counter[int] = Counter()
    for page, lines in zip(pages, outer, strict=True):
        votes.update({number - page.number for line in lines for number in _numbers_at_ends(line)})
    offset, count = votes.most_common(1)[0] if votes else (0, 0)
    return offset if count >= max(3, len(pages) / 3) else None


def _running(
    group: Group, page: Page, nearby: list[tuple[int, Line]], offset: int | None, body_size: int, *, is_outermost: bool
) -> list[Line]:
    """The lines of a group that are not the page's own text. ``nearby`` has other pages' lines and their distances."""
    found = []
    rows = rows_of(group)
    for row in rows:
        is_alone = is_outermost and len(group) == 1
        running = [
            line
            for line in row
            if _is_page_number(line, body_size, is_alone=is_alone) or _recurs(line, page, nearby, body_size)
        ]
        # A header may name the current section, and so be on one page only. The page's number beside it shows it.
        if is_outermost and len(row) <= 3 and offset is not None and _has_number(row, page, nearby, offset, body_size):
            running = row
        elif len(running) < len(row) and len(row) > 3:
            running = []  # a table's row, in which only some cells recur
        found += running
    # Body text recurs too, in forms and letters, but then the rest of its paragraph does not.
    whole_rows = all(not set(row).isdisjoint(found) for row in rows)
    is_paragraph = len(rows) > 2 and all(round(line.size) == body_size for line in group)
    if whole_rows and not is_paragraph:
        return found
    small = [line for line in found if line.size < 0.95 * body_size or _PAGE_NUMBER.fullmatch(line.text)]
    return [line for line in small if _distance_to_edge(line, page) < _OUTER_MARGIN]


def _is_page_number(line: Line, body_size: int, *, is_alone: bool) -> bool:
    """A bare number beside other text may be a table's cell, and a large one may number a chapter."""
    is_named = line.text[0].isupper()
    return (is_alone or is_named) and line.size < 1.3 * body_size and bool(_PAGE_NUMBER.fullmatch(line.text))


def _has_number(row: Group, page: Page, nearby: list[tuple[int, Line]], offset: int, body_size: int) -> bool:
    """Whether the row has the page's number at one end, as the same row of a nearby page has."""
    for line in row:
        is_number = len(row) > 1 and _NUMBER.fullmatch(line.text)
        if is_number and int(line.text) == page.number + offset and line.size < 1.15 * body_size:
            return any(
                other.is_level_with(line) and page.number - distance + offset in _numbers_at_ends(other)
                for distance, other in nearby
            )
    return False


def _recurs(line: Line, page: Page, nearby: list[tuple[int, Line]], body_size: int) -> bool:
    """Whether a nearby page has the same text at the same height, but for numbers that count the pages."""
    is_outer = _distance_to_edge(line, page) < _OUTER_MARGIN
    pattern = _NUMBER.sub("0", line.text)
    numbers = list(map(int, _NUMBER.findall(line.text)))
    for distance, other in nearby:
        if not other.is_level_with(line) or _NUMBER.sub("0", other.text) != pattern:
            continue
        steps = [mine - int(its) for mine, its in zip(numbers, _NUMBER.findall(other.text), strict=True)]
        is_heading = line.size > 1.15 * body_size
        is_sentence = bool(ENDS_SENTENCE.search(line.text)) and len(line.text.split()) > 3
        if not any(steps):
            if is_outer or not is_heading:
                return True
        elif set(steps) <= {0, distance} and not is_heading:
            # "Patient 2 went home." and "Exercise 2" may each head a page of their own.
            names_page = bool(_NAMES_PAGE.search(line.text))
            is_smaller = line.size < 0.95 * body_size
            is_footer = line.middle > (page.top + page.bottom) / 2
            if is_smaller or (not is_sentence and (is_outer or names_page or is_footer or pattern == "0")):
                return True
    return False
