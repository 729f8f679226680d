"""Tags such as B-PER, and CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.fields import named_column, simplified
from mlx_mlm.data.files import File, Notes, NotText, printable

OUTSIDE = "O"
MAX_TYPE_LENGTH = 200
_TAG = re.compile(rf"([BIESLUM])(?:-(\S.{{0,{MAX_TYPE_LENGTH}}}))?")
_SPELLINGS = {"L": "E", "U": "S", "M": "I"}  # of BILOU and BMES
_UNTYPED = "ENTITY"


class Span(NamedTuple):
    """An entity: the words from ``start`` up to ``end``. ``line`` is where a file has it."""

    start: int
    end: int
    type: str
    line: int = 0


def is_tag(text: str) -> bool:
    return text == OUTSIDE or bool(_TAG.fullmatch(text))


def parts_of(tag: str) -> tuple[str, str]:
    """One of B, I, E, S and O, and the type. Some models' labels are bare types, which are read as I."""
    if tag == OUTSIDE:
        return OUTSIDE, ""
    if found := _TAG.fullmatch(tag):
        return _SPELLINGS.get(found[1], found[1]), found[2] or _UNTYPED
    return "I", tag


def spans_of(tags: Iterable[str]) -> list[Span]:
    """The entities in ``tags``, by conlleval's rules: a tag that cannot continue an entity begins a new one."""
    spans: list[Span] = []
    unfinished = None
    for index, tag in enumerate(tags):
        place, kind = parts_of(tag)
        if place in "IE" and kind == unfinished:
            spans[-1] = Span(spans[-1].start, index + 1, kind)
        elif place != OUTSIDE:
            spans.append(Span(index, index + 1, kind))
        unfinished = kind if place in "BI" else None
    return spans


def tags_of(spans: Iterable[Span], words: int) -> list[str]:
    """In IOB2, the one scheme that transformers' pipeline understands."""
    tags = [OUTSIDE] * words
    for start, end, kind, _ in spans:
        tags[start:end] = [f"B-{kind}", *[f"I-{kind}"] * (end - start - 1)]
    return tags


def checked_tag(file: File, line: int, value: Any, names: Sequence[str]) -> str:
    """Validate a tag from a file. A number is converted to its name in ``names``."""
    tag = "" if value is None else str(value).strip()
    if is_tag(tag):
        return tag
    if not re.fullmatch(r"-?\d{1,9}", tag):
        found = f'"{printable(tag, 60)}" is not a tag' if tag else "a tag is missing"
        raise file.error(
            line,
            f"{found}. A tag is O; or B, I, E, S, L or U, a hyphen and a type, as in B-PER. "
            "Correct it, or check --label-field.",
        )
    if not names:
        raise file.error(
            line, f"the tag {tag} is a number. Name the numbers from 0 up, as in --tag-names O,B-PER,I-PER."
        )
    if not 0 <= int(tag) < len(names):
        raise file.error(
            line, f"the tag {tag} has no name: only 0 to {len(names) - 1} have. Correct it, or check --tag-names."
        )
    if not is_tag(name := names[int(tag)]):
        raise file.error(
            line,
            f'the tag {tag} is called "{printable(name, 60)}", which is neither O nor like B-PER. '
            "Give other --tag-names, or check --label-field.",
        )
    return name


WORDS = ("tokens", "words", "token", "word", "form")
TAGS = ("ner tags", "tags", "ner", "ner tag", "tag", "labels", "label")
SAMPLE_LINES = 2000
_SENTENCES = ("sentence #", "sentence id", "sent id", "sentence", "sentence idx")
_BLANK = re.compile(r'[ \t]*|[,;]+|""([,;\t]"")*')  # Spreadsheets keep the delimiters of an empty row.
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')
_LONGEST_ROW = 100_000

Word = tuple[int, str, str]  # a line, its word and its tag


class Columns(NamedTuple):
    """``delimiter`` is empty for tabs or spaces. ``header`` is the row of names, if there is one."""

    delimiter: str
    width: int
    word: int
    tag: int
    sentence: int | None
    header: list[str] | None


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter and len(line) < _LONGEST_ROW:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    elif "\t" in line.rstrip():
        cells = line.split("\t")
    else:
        cells = re.split(" +", line.strip(" \t"))
    cells = [cell.strip() for cell in cells]
    if '"' in line and not delimiter:
        cells = [found[1].replace('""', '"') if (found := _QUOTED.fullmatch(cell)) else cell for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def find_columns(
    file: File, sample: Sequence[str], word: str | None, tag: str | None, *, numbers: bool
) -> Columns | None:
    """None if no column is mostly tags, which may be ``numbers``. ``word`` and ``tag`` are the user's choices."""
    lines = [line for line in sample if not _BLANK.fullmatch(line) and not line.startswith(("#", "-DOCSTART-"))]
    for delimiter in ("", ",", ";", "|") if lines else ():
        rows = [_cells(line, delimiter) for line in lines]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        rows = [row for row in rows if len(row) == width]
        columns = list(zip(*rows, strict=True))
        tagged = [i for i, column in enumerate(columns) if _mostly(map(is_tag, column))]
        tagged = tagged or [i for i, column in enumerate(columns) if numbers and _mostly(map(str.isdecimal, column))]
        if width < 2 or not tagged or len(rows) < len(lines) / 2:
            continue
        header = _header(rows, tagged[-1], tag)
        names = [simplified(cell) for cell in header or ()]
        usual = [[names.index(name) for name in group if name in names] for group in (TAGS, WORDS)]
        # CoNLL-2003 has chunk tags before those of entities.
        tag_at = _chosen(file, tag, "--label-field", header, width, [*usual[0], tagged[-1]][0])
        is_numeric = [_mostly(cell.isdecimal() or not cell for cell in column) for column in columns]
        word_candidates = sorted(set(range(width)) - {tag_at}, key=lambda i: (is_numeric[i], i))
        word_at = _chosen(file, word, "--text-field", header, width, [*usual[1], *word_candidates][0])
        if word_at == tag_at:
            raise MlxMlmError(f"Column {tag_at + 1} of {file.name} cannot be both the words and the tags.")
        ids = [names.index(name) for name in _SENTENCES if name in names]
        return Columns(delimiter, width, word_at, tag_at, next((i for i in ids if i != word_at), None), header)
    return None


def _header(rows: list[list[str]], column: int, tag: str | None) -> list[str] | None:
    """The header: a row with a known column name, above the first row that has a tag in ``column``."""
    above = itertools.takewhile(lambda row: not _tag_like(row[column]), rows)
    return next((row for row in above if {*map(simplified, row)} & {*TAGS, *WORDS, simplified(tag or "tag")}), None)


def _mostly(answers: Iterable[bool]) -> bool:
    counts = Counter(answers)
    return counts[True] >= counts[False]


def _chosen(file: File, given: str | None, flag: str, header: list[str] | None, width: int, usual: int) -> int:
    if given is None:
        return usual
    keys: list[tuple[str, ...]] = [(name,) for name in header or map(str, range(1, width + 1))]
    if (key := named_column(keys, given)) is None:
        raise MlxMlmError(f'{file.name} has no column "{printable(given)}". Give {flag} a number from 1 to {width}.')
    return keys.index(key)


def not_conll(file: File) -> NotText:
    return NotText(
        f"{file.name} has no column of tags such as O and B-PER. Give a word and its tag on each line, "
        'or JSON Lines with "tokens" and "tags", or with "text" and "entities".'
    )


def sentences(file: File, lines: Iterable[str], columns: Columns, notes: Notes) -> Iterator[list[Word]]:
    """The words of each sentence, with tags that are not checked yet."""
    if columns.width > 2:
        notes.add(
            f"read the words from column {columns.word + 1}, the tags from column {columns.tag + 1}", warning=False
        )
    words: list[Word] = []
    current = ""
    above = columns.header is not None
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        cells = [] if _BLANK.fullmatch(line) else _cells(line, columns.delimiter)
        if not cells or "-DOCSTART-" in cells[:2] or cells == columns.header:
            above &= cells != columns.header
            if words:
                yield words
            words = []
            continue
        if len(cells) == columns.width - 1 and line[0].isspace() and is_tag(cells[-1]) and columns.word == 0:
            cells.insert(0, "")  # The word is a space.
        fits = len(cells) == columns.width
        # "#" is a word too, and so is a hashtag.
        if line.startswith("#") and not (fits and (words or _tag_like(cells[columns.tag]))):
            continue
        if above:
            notes.add("skipped rows above the header", line=number)
            continue
        if not fits:
            hint = " A word that holds a space needs tabs between the columns." if len(cells) > columns.width else ""
            raise file.error(
                number,
                f"this line has {counted(len(cells), 'column')} where the others have {columns.width}. "
                f"Correct it, or begin it with # if it is a comment.{hint}",
            )
        if columns.sentence is not None and cells[columns.sentence] not in ("", current):
            if words:
                yield words
            words = []
            current = cells[columns.sentence]
        words.append((number, cells[columns.word], cells[columns.tag]))


def _tag_like(cell: str) -> bool:
    return is_tag(cell) or cell.isdecimal()
