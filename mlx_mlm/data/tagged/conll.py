"""CoNLL files: a word and its tag on each line, and an empty line after each sentence."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.fields import named_column, simplified
from mlx_mlm.data.files import File, Notes, Record, listing, printable
from mlx_mlm.data.tagged.tags import OUTSIDE, is_tag, is_typed_tag, parts_of, usual_spellings

WORDS = ("tokens", "words", "token", "word", "form")
TAGS = ("ner tags", "tags", "ner", "ner tag", "tag", "labels", "label")
SENTENCES = ("sentence #", "sentence id", "sent id", "sentence", "sentence idx")
_BLANK = re.compile(r'[ \t]*|[,;]+|""([,;\t]"")*')  # Spreadsheets keep the delimiters of an empty row.
_QUOTED = re.compile(r'"((?:[^"]|"")+)"')
_LONGEST_ROW = 100_000
_MIN_OUTSIDE = 0.1  # the share of O in a column of bare types
# The phrases of CoNLL-2000 and CoNLL-2003, whose tags look like those of entities.
_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP", "NC", "VC", "PC"}

Word = tuple[int, str, str]  # a line, its word and its tag


class Sentence(dict[str, Any]):
    """A record of words and their tags, which are not checked yet."""

    def __init__(self, words: Sequence[Word]) -> None:
        self.words = words
        super().__init__(text=" ".join(word for _, word, _ in words), tags=[tag for _, _, tag in words])


class Columns(NamedTuple):
    """``delimiter`` is empty for tabs or spaces. ``header`` is the row of names. ``tags`` are those of the sample."""

    delimiter: str
    width: int
    word: int
    tag: int
    sentence: int | None
    header: list[str] | None
    tags: frozenset[str]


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
    file: File, sample: Sequence[str], word: str | None, tag: str | None, notes: Notes, *, labelled: bool
) -> Columns | None:
    """None if no column is mostly tags. ``word`` and ``tag`` are the user's choices.

    If the file is to be ``labelled`` data, its tags may be numbers, and it matters which column they come from.
    """
    lines = [line for line in sample if not _BLANK.fullmatch(line) and not line.startswith(("#", "-DOCSTART-"))]
    for delimiter in ("", ",", ";", "|") if lines else ():
        split = [_cells(line, delimiter) for line in lines]
        # A type with a space makes its row longer, so the rows outside entities give the width.
        width = Counter(map(len, [row for row in split if OUTSIDE in row] or split)).most_common(1)[0][0]
        rows = [row for row in split if len(row) == width]
        longer = [row for row in split if len(row) > width and any(map(is_typed_tag, row))]
        columns = list(zip(*rows, strict=True))
        tagged = [i for i, column in enumerate(columns) if holds_tags(column)]
        tagged = tagged or [i for i, column in enumerate(columns) if labelled and _mostly(map(str.isdecimal, column))]
        if width < 2 or not tagged or len(rows) + len(longer) < len(lines) / 2:
            continue
        header = _header(rows, tagged[-1], tag)
        names = [simplified(cell) for cell in header or ()]
        usual = [[names.index(name) for name in group if name in names] for group in (TAGS, WORDS)]
        is_numeric = [_mostly(cell.isdecimal() or not cell for cell in column) for column in columns]
        if labelled and tag is None and not usual[0] and not is_numeric[tagged[-1]]:
            body = [row for row in rows + longer if row != header]
            layers = {str(i + 1): [row[i] for row in body] for i in tagged}
            usual[0] = [int(entity_layer(file, layers, notes, may_nest=is_numeric[0])) - 1]
        tag_at = _chosen(file, tag, "--label-field", header, width, [*usual[0], tagged[-1]][0])
        word_candidates = sorted(set(range(width)) - {tag_at}, key=lambda i: (is_numeric[i], i in tagged, i))
        word_at = _chosen(file, word, "--text-field", header, width, [*usual[1], *word_candidates][0])
        if word_at == tag_at:
            raise MlxMlmError(f"Column {tag_at + 1} of {file.name} cannot be both the words and the tags.")
        ids = [names.index(name) for name in SENTENCES if name in names]
        sentence_at = next((i for i in ids if i != word_at), None)
        return Columns(delimiter, width, word_at, tag_at, sentence_at, header, frozenset(columns[tag_at]))
    return None


def holds_tags(column: Sequence[str]) -> bool:
    """Whether most cells are tags. A column of bare types must have a fair share of O."""
    if _mostly(map(is_tag, column)):
        return True
    spelled = usual_spellings(column[1:] if len(column) > 2 else column)  # The first cell may be a header.
    outside = sum(spelled.get(cell) == OUTSIDE for cell in column)
    has_places = any(map(is_typed_tag, spelled))
    repeats = outside > 1 and outside >= _MIN_OUTSIDE * len(column)
    return _mostly(cell in spelled for cell in column) and (has_places or repeats)


def entity_layer(file: File, layers: Mapping[str, Sequence[str]], notes: Notes, *, may_nest: bool = False) -> str:
    """The name of the column of entities, among those that hold tags.

    With ``may_nest``, as in GermEval's layout, a second column may hold the entities inside those of the first.
    """
    spellings = {name: usual_spellings(tags) for name, tags in layers.items()}
    types = {name: {parts_of(tag)[1] for tag in spelled.values()} - {""} for name, spelled in spellings.items()}
    names = list(layers)
    names = [name for name in names if 2 * len(types[name] & _CHUNKS) <= len(types[name])] or names
    names = [name for name in names if types[name]] or names
    names = [name for name in names if any(map(is_typed_tag, spellings[name]))] or names
    if all(layers[name] == layers[names[-1]] for name in names):
        return names[-1]
    if may_nest and len(names) == 2:
        outer, inner = ({i for i, tag in enumerate(layers[name]) if tag != OUTSIDE} for name in names)
        if len(inner) < len(outer) and len(inner & outer) > 0.9 * len(inner):
            notes.add(f"left out the nested entities of column {names[1]} (--label-field chooses the column of tags)")
            return names[0]
    shown = [f"{printable(name, 40)} ({printable(listing(sorted(types[name])))})" for name in names]
    raise MlxMlmError(
        f"{file.name} has tags in the columns {' and '.join(shown)}. "
        f"Choose one, as in --label-field {printable(names[0], 40)}."
    )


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


def read_conll(file: File, lines: Iterable[str], columns: Columns, notes: Notes) -> Iterator[Record]:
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
                yield words[0][0], Sentence(words)
            words = []
            continue
        if len(cells) == columns.width - 1 and line[0].isspace() and is_tag(cells[-1]) and columns.word == 0:
            cells.insert(0, "")  # The word is a space.
        if len(cells) > columns.width and not columns.delimiter and "\t" not in line.rstrip():
            cells = _with_whole_type(cells, columns)
        fits = len(cells) == columns.width
        # "#" is a word too, and so is a hashtag.
        if line.startswith("#") and not (fits and (words or _tag_like(cells[columns.tag], columns.tags))):
            continue
        if above:
            notes.add("skipped rows above the header", line=number)
            continue
        if not fits:
            hint = (
                " A word or a type with a space needs tabs between the columns." if len(cells) > columns.width else ""
            )
            raise file.error(
                number,
                f"this line has {counted(len(cells), 'column')} where the others have {columns.width}. "
                f"Correct it, or begin it with # if it is a comment.{hint}",
            )
        if columns.sentence is not None and cells[columns.sentence] not in ("", current):
            if words:
                yield words[0][0], Sentence(words)
            words = []
            current = cells[columns.sentence]
        words.append((number, cells[columns.word], cells[columns.tag]))


def _with_whole_type(cells: list[str], columns: Columns) -> list[str]:
    """Join the cells of a type that has spaces, such as B-First Name."""
    end = columns.tag + 1 + len(cells) - columns.width
    first, *others = cells[columns.tag : end]
    if not is_typed_tag(first) or any(cell == OUTSIDE or is_typed_tag(cell) for cell in others):
        return cells
    return [*cells[: columns.tag], " ".join([first, *others]), *cells[end:]]


def _tag_like(cell: str, seen: frozenset[str] = frozenset()) -> bool:
    return is_tag(cell) or cell.isdecimal() or cell in seen
