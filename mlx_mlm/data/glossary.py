"""Reads the glossary of ``--masking terms``."""

import html
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import formats, tables
from mlx_mlm.data.fields import field, simplified
from mlx_mlm.data.files import File, Notes, Record, printable
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import records

MAX_TERMS, MAX_CHARACTERS = 1_000_000, 200
_COLUMN = "term"
_BULLET = re.compile(r"^(?:[-*•]|\d+[.)]) ")
_NOT_A_TERM = re.compile(r'#+(\s.*)?|```\w*|"?sep=.?"?')  # a comment or heading, a code fence, Excel's sep= line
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
            raise file.error(
                line, f"a term must be valid text of up to {MAX_CHARACTERS} characters. Put one on each line."
            )
        if term:
            terms.add(term)
        if len(terms) > MAX_TERMS:
            raise MlxMlmError(f"{file.name} has more than {MAX_TERMS:,} terms, which is the limit. Shorten it.")
    notes.show([file], file.name)
    if not terms:
        raise MlxMlmError(f"{file.name} holds no terms. Write one on each line.")
    return tuple(sorted(terms))


def _records(file: File, notes: Notes) -> Iterator[Record]:
    for number, record in records(file, ReadOptions(split_by="line"), notes, column=_COLUMN, expect="lines"):
        if isinstance(record, str) and file.suffix not in formats.JSON_SUFFIXES:
            record = _term_of_line(file, number, record)
        elif isinstance(record, dict) and list(record) == ["1"]:  # a sheet with one column and no header
            record = record["1"]
        yield number, record


def _term_of_line(file: File, number: int, line: str) -> str:
    """The term on a line of a plain list, or "" if it has none. A line with several columns is an error."""
    line = html.unescape(line).strip().rstrip(",;").strip()
    if _NOT_A_TERM.fullmatch(line):
        return ""
    term = _BULLET.sub("", line.replace("\xa0", " ")).strip()
    if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', term):
        term = quoted[1].replace('""', '"')
    elif term.startswith('"') and term.count('"') % 2:
        raise file.error(number, "a quote does not close on this line. Keep each term on one line.")
    elif re.search("[,;\t|]" if file.suffix in tables.SUFFIXES else "\t", term):
        raise file.error(
            number,
            f'this line has several columns. Add a header that calls one "{_COLUMN}", or keep only that one.',
        )
    return term
