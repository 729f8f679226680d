"""Finds a column in a record, and chooses the column that holds the text."""

import itertools
import re
import shlex
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes, NotText, Record, listing, printable, too_long

SAMPLE = 200
# Three words, or six characters of a script that is written without spaces.
PROSE = re.compile(r"[^\W\d]\S*\s+\S+\s+\S*[^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{6}")
_LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")

Key = tuple[str, ...]


class MissingColumn(ReadError):
    """A file has text, but not in the column that was asked for."""


def simplified(name: str) -> str:
    """A column's name in a form that ignores case, spaces, dashes and underscores."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def field_texts(file: File, records: Iterable[Record], wanted: str | None, notes: Notes) -> Iterator[str]:
    """The text of each record that has one. A record that is a string is used as it is."""
    records = iter(records)
    sample = list(itertools.islice(records, SAMPLE))
    key: Key = ()
    if objects := [record for _, record in sample if isinstance(record, dict)]:
        key = choose_field(file, objects, wanted)
        notes.add(f'read from the column "{printable(".".join(key), 60)}"', warning=False)
    for line, record in itertools.chain(sample, records):
        value = field(record, key) if isinstance(record, dict) else record
        if isinstance(record, dict) and isinstance(value, list) and all(isinstance(item, str) for item in value):
            value = " ".join(value)
        text = cell_text(file, line, value, notes)
        if not text or text.isspace():
            notes.add("skipped rows with no text", line=line)
        else:
            notes.line, notes.record = line, record if isinstance(record, dict) else {}
            yield text


def cell_text(file: File, line: int, value: Any, notes: Notes) -> str:
    if isinstance(value, dict | list | bytes):
        kind = {dict: "an object", list: "a list", bytes: "binary data"}[type(value)]
        raise file.error(line, f"found {kind} where text should be. Correct it, or choose another --text-field.")
    # Tables written by pandas have NaN where a cell was empty.
    text = "" if value is None or value != value else str(value)
    if len(text) > RECORD_CHARACTERS:
        raise too_long(file, line)
    if not text.isascii() and _LONE_SURROGATE.search(text):
        notes.add("replaced half of a character (a lone surrogate) with U+FFFD", line=line)
        text = _LONE_SURROGATE.sub("\ufffd", text)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def field(record: dict[str, Any], key: Key) -> Any:
    """The value under ``key``, ignoring case and spacing in names, or None."""
    value: Any = record
    for name in key:
        if not isinstance(value, dict):
            return None
        if name in value:
            value = value[name]
        else:
            value = next((item for other, item in value.items() if simplified(other) == simplified(name)), None)
    return value


def choose_field(file: File, sample: list[dict[str, Any]], wanted: str | None) -> Key:
    """The column with the name or number ``wanted``. By default, ``text`` or else the only column of prose."""
    columns: dict[Key, list[str]] = {}
    for record in sample:
        for key, value in leaves(record):
            strings = columns.setdefault(key, [])
            if isinstance(value, str) and re.search(r"[^\W\d]", value):
                strings.append(value[:200])
    names = {".".join(key): key for key in columns}
    name = wanted or "text"
    if (named := named_column(list(columns), name)) is not None:
        return named
    textual = [key for key, strings in columns.items() if strings]
    prose = [key for key in textual if sum(bool(PROSE.search(text)) for text in columns[key]) > len(columns[key]) / 2]
    if wanted is None and len(candidates := prose or textual) == 1:
        return candidates[0]
    shown = listing([printable(other, 40) for other in names], limit=30)
    problem = f'{file.name} has no column "{printable(name)}". '
    if not names:
        raise MlxMlmError(problem + "Its records are empty. Point --data at a file that holds text.")
    if not textual:
        raise NotText(problem + f"Its columns, {shown}, hold no words. Point --data at a file that holds text.")
    most_words = max(prose or textual, key=lambda key: len(re.findall(r"\w \w", "\n".join(columns[key]))))
    example = shlex.quote(printable(".".join(most_words), 60))
    raise MissingColumn(problem + f"Its columns are {shown}. Choose one with --text-field {example}.")


def named_column(columns: list[Key], name: str) -> Key | None:
    """The column with this name (compared as in :func:`simplified`), or with this number, counted from 1."""
    names = {".".join(key): key for key in columns}
    if name in names:
        return names[name]
    if similar := [key for other, key in names.items() if simplified(other) == simplified(name)]:
        return similar[0]
    return columns[int(name) - 1] if name.isdecimal() and len(name) < 6 and 1 <= int(name) <= len(columns) else None


def leaves(record: dict[str, Any], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """The path and value of every entry of a nested record that is not itself an object."""
    for name, value in record.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value
