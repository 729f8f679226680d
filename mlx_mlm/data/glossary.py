"""A user's list of terms."""

import html
import itertools
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import formats, tables
from mlx_mlm.data.fields import field, simplified
from mlx_mlm.data.files import File, Notes, Record, lines, printable, text_blocks

MAX_TERMS, MAX_CHARACTERS = 1_000_000, 200
_COLUMN = "term"
_TITLE_LINES = 30
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)]) ")
_NO_TERM = re.compile(r'#+(\s.*)?|```\w*|"?sep=.?"?')  # a comment or heading, a code fence, Excel's note
_MARKUP = re.compile(r"[\u00ad\u200b\u2060`]|\x1b\[[0-9;]*m|\*\*|</?(?:b|i|em|strong)>")


def read_glossary(path: str | os.PathLike[str]) -> tuple[str, ...]:
    """The distinct terms of a file, sorted: its lines, or the ``term`` column of a table or of JSON."""
    file, notes = File(Path(os.path.expanduser(path)), printable(os.fspath(path))), Notes()  # noqa: PTH111
    if not os.path.isfile(file.path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        raise MlxMlmError(f"There is no glossary file {file.name}. Check the path.")
    terms: set[str] = set()
    for line, record in _records(file, notes):
        if isinstance(record, dict) and not any(simplified(name) == _COLUMN for name in record) and not terms:
            raise file.error(line, f'there is no "{_COLUMN}" here. Give that name to the column or key of the terms.')
        value = field(record, (_COLUMN,)) if isinstance(record, dict) else record
        if not isinstance(value, str | None):
            raise file.error(line, "a term must be text. Write the glossary with a term on each line.")
        term = " ".join(unicodedata.normalize("NFC", html.unescape(_MARKUP.sub("", value or ""))).split())
        if len(term) > MAX_CHARACTERS or re.search("[\ud800-\udfff]", term):
            raise file.error(line, f"this is no term of up to {MAX_CHARACTERS} characters. Put one on each line.")
        if term:
            terms.add(term)
        if len(terms) > MAX_TERMS:
            raise MlxMlmError(f"{file.name} has more than {MAX_TERMS:,} terms, which is the limit. Shorten it.")
    notes.show([file], file.name)
    if not terms:
        raise MlxMlmError(f"{file.name} holds no terms. Write one on each line.")
    return tuple(sorted(terms))


def _records(file: File, notes: Notes) -> Iterator[Record]:
    blocks = text_blocks(file, None, notes, lambda _: None)
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    if file.suffix in formats.JSON_SUFFIXES:
        return formats.read_json(file, blocks, notes)
    table = file.suffix in tables.SUFFIXES
    top = head.strip().split("\n", _TITLE_LINES)[: _TITLE_LINES if table else 1]
    if any(simplified(cell.strip(' "')) == _COLUMN for line in top for cell in re.split("[,;\t|]", line)):
        return tables.read_table(file, blocks, _COLUMN, notes)
    return _listed(file, lines(file, blocks), table=table)


def _listed(file: File, source: Iterator[str], *, table: bool) -> Iterator[Record]:
    """A term on each line. Without a header there is no telling which of several columns holds them."""
    for number, line in enumerate(source, 1):
        line = html.unescape(line).strip().rstrip(",;").strip()
        if _NO_TERM.fullmatch(line):
            continue
        term = _BULLET.sub("", line.replace("\xa0", " ")).strip()
        if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', term):
            term = quoted[1].replace('""', '"')
        elif term.startswith('"') and term.count('"') % 2:
            raise file.error(number, "a quote does not close on this line. Keep each term on one line.")
        elif re.search("[,;\t|]" if table else "\t", term):
            raise file.error(
                number,
                f'this line has several columns. Add a header that calls one "{_COLUMN}", or keep only that one.',
            )
        yield number, term
