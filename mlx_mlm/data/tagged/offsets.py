"""Checks the offsets of a file's entities, and converts those that do not count characters from 0."""

import bisect
import itertools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.options import OFFSETS
from mlx_mlm.data.tagged.tags import Span

# Thai, Lao, Tibetan, Burmese, Khmer, Chinese and Japanese have no spaces, and Korean joins particles to names.
_UNSPACED = re.compile("[\u0e00-\u11ff\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af\uf900-\ufaff\U00020000-\U0002fa1f]")
_UNQUOTED = re.compile(r'\\[nrt]|[\s"]')  # Tools escape or replace these when they quote a text.
_SAMPLE_ROWS = 30
_FEW = 3  # Fewer entities that cut words may be an annotator's slips.


class Marked(NamedTuple):
    """An entity with the offsets that its file gives, and the text that the file quotes for it, if any."""

    span: Span
    quote: str | None


class Row(NamedTuple):
    line: int
    text: str
    entities: list[Marked]


Way = tuple[str, ...]  # the words of --offsets; none for characters from 0


def checked_spans(file: File, rows: Sequence[Row], given: str | None, notes: Notes, *, stop: bool) -> list[list[Span]]:
    """Each row's entities, in characters from 0. ``given`` is --offsets. Without it, the rows decide how they count.

    With ``stop``, it is an error if entities cut words in most rows.
    """
    way = tuple(word for word in given.split(",") if word != "characters") if given else _detected(file, rows)
    if way and not given:
        notes.add(f"converted offsets that {_described(way)} (--offsets overrides)")
    converted = [_converted(row, way) for row in rows]
    cut: list[tuple[Row, Span]] = []
    for row, spans in zip(rows, converted, strict=True):
        for marked, span in zip(row.entities, spans, strict=True):
            _check(file, row.text, marked, span)
        unquoted = (span for marked, span in zip(row.entities, spans, strict=True) if marked.quote is None)
        cut += [(row, span) for span in unquoted if _cuts_word(row.text, span)][:1]
    marked_rows = sum(bool(row.entities) for row in rows)
    if stop and not given and len(cut) >= _FEW and 2 * len(cut) > marked_rows:
        row, span = cut[0]
        raise file.error(
            row.line,
            f'the entity "{printable(row.text[span.start : span.end], 40)}" begins or ends inside a word, and so do '
            f"entities in {len(cut):,} of {marked_rows:,} rows. {_likely_cause([row for row, _ in cut])} "
            "If the entities really are parts of words, give --offsets characters.",
        )
    for row, _ in () if given else cut:
        notes.add("entities begin or end inside a word (check their offsets) in rows", line=row.line)
    return converted


def _described(way: Way) -> str:
    return " and ".join(OFFSETS[word] for word in way) or OFFSETS["characters"]


def _likely_cause(rows: Sequence[Row]) -> str:
    if any(not row.text.isascii() or "\n" in row.text for row in rows):
        return (
            "The texts may have been changed after they were annotated, as by trimming them or converting accents or "
            "line ends; or the offsets count something else, which --offsets can name."
        )
    return "The texts may have been trimmed or edited after they were annotated, or the offsets may count words."


def _check(file: File, text: str, marked: Marked, span: Span) -> None:
    start, end, _, line, _ = marked.span
    if not _is_inside(text, span):
        raise file.error(
            line,
            f"the entity from {start} to {end} is not a part of this text of {len(text):,} characters. "
            "Correct it, or say what offsets count with --offsets.",
        )
    if marked.quote is not None and not _is_quoted(text, span, marked.quote):
        raise file.error(
            line,
            f'the text from {start} to {end} is "{printable(_text_of(text, span), 40)}", '
            f'not "{printable(marked.quote, 40)}". Offsets count characters from 0, and the end is not included. '
            "Correct the entity, or say what offsets count with --offsets.",
        )


def _is_inside(text: str, span: Span) -> bool:
    return all(0 <= start < end <= len(text) for start, end in (span[:2], *span.parts))


def _text_of(text: str, span: Span) -> str:
    return " ".join(text[start:end] for start, end in span.parts or [span[:2]])


def _is_quoted(text: str, span: Span, quote: str) -> bool:
    return _UNQUOTED.sub("", _text_of(text, span)) == _UNQUOTED.sub("", quote)


def _cuts_word(text: str, span: Span) -> bool:
    """Whether an end lies between two letters or two digits. 50|mg and anti|Rome are not cut."""
    for at in span[:2]:
        pair = text[max(0, at - 1) : at + 1]
        is_run = pair.isdecimal() or (pair.isalpha() and not (pair[0].islower() and pair[-1].isupper()))
        if len(pair) == 2 and is_run and not _UNSPACED.search(pair):
            return True
    return False


def _is_wrong(text: str, marked: Marked, span: Span) -> bool:
    """Whether the span is evidence against the way in which it was read."""
    if not _is_inside(text, span):
        return True
    if marked.quote is not None:
        return not _is_quoted(text, span, marked.quote)
    return _cuts_word(text, span) or text[span.start].isspace() or text[span.end - 1].isspace()


def _wrong(row: Row, spans: Sequence[Span]) -> list[bool]:
    return [_is_wrong(row.text, marked, span) for marked, span in zip(row.entities, spans, strict=True)]


def _detected(file: File, rows: Sequence[Row]) -> Way:
    """The one way to count that explains the entities that do not fit their text. By default, characters from 0."""
    suspects = (row for row in rows if any(_wrong(row, _converted(row, ()))))
    sample = list(itertools.islice(suspects, _SAMPLE_ROWS))
    if not sample:
        return ()
    units = [(), ("utf-16",), ("bytes",)] if any(not row.text.isascii() for row in sample) else [()]
    line_ends = [(), ("crlf",), ("lf",)] if any("\n" in row.text for row in sample) else [()]
    edges = [(), ("inclusive",), ("from-1",), ("from-1", "inclusive")]
    ways = [(*unit, *line_end, *edge) for edge in edges for line_end in line_ends for unit in units]
    errors = {way: sum(sum(_wrong(row, _converted(row, way))) for row in sample) for way in ways}
    fewest = min(errors.values())
    if fewest == errors[()]:
        return ()
    found: dict[Way, list[list[str]]] = {}  # the words of every entity
    for way in (way for way in ways if errors[way] == fewest):
        converted = [_converted(row, way) for row in rows]
        words = [_text_of(row.text, span).split() for row, spans in zip(rows, converted, strict=True) for span in spans]
        if words not in found.values() and _explains(rows, converted, way):
            found[way] = words
    if len(found) > 1:
        first, second, *_ = found
        raise MlxMlmError(
            f"The offsets in {file.name} could {_described(first)}, or {_described(second)}. "
            f"Give --offsets {','.join(first)} or --offsets {','.join(second)}."
        )
    return next(iter(found), ())


def _explains(rows: Sequence[Row], converted: Sequence[list[Span]], way: Way) -> bool:
    """Whether most of the entities that ``way`` moves did not fit before, and nearly all fit now."""
    moved = 0
    before = 0
    after = 0
    is_quoted = False
    for row, spans in zip(rows, converted, strict=True):
        for marked, span in zip(row.entities, spans, strict=True):
            if span != marked.span:
                moved += 1
                before += _is_wrong(row.text, marked, marked.span)
                after += _is_wrong(row.text, marked, span)
                is_quoted |= marked.quote is not None
    moves_all = "inclusive" in way or "from-1" in way
    if moves_all and before < _FEW and not is_quoted:
        return False
    return 2 * before > moved and 10 * after <= before


def _converted(row: Row, way: Way) -> list[Span]:
    if not way or not row.entities:
        return [marked.span for marked in row.entities]
    position = _positions(row.text, way)
    first = 1 if "from-1" in way else 0
    last = 1 if "inclusive" in way else 0

    def edges(start: int, end: int) -> tuple[int, int]:
        return position(start - first), position(end - first + last)

    return [
        Span(*edges(span.start, span.end), span.type, span.line, tuple(itertools.starmap(edges, span.parts)))
        for span, _ in row.entities
    ]


def _positions(text: str, way: Way) -> Callable[[int], int]:
    """A function from an offset to its character. It gives -1 for an offset inside a character or outside the text."""
    if "bytes" in way:
        sizes = [len(character.encode(errors="surrogatepass")) for character in text]
    elif "utf-16" in way:
        sizes = [2 if character > "\uffff" else 1 for character in text]
    else:
        sizes = [1] * len(text)
    for found in re.finditer("(?<!\r)\n", text) if "crlf" in way else ():
        sizes[found.start()] = 2
    for found in re.finditer("\r\n", text) if "lf" in way else ():
        sizes[found.start() + 1] = 0
    starts = [0, *itertools.accumulate(sizes)]

    def position(offset: int) -> int:
        at = bisect.bisect_right(starts, offset) - 1
        return at if at >= 0 and starts[at] == offset else -1

    return position
