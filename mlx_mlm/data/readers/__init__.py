"""Files to records, and records to texts. Every reader streams, so a file need not fit in memory."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.readers import columnar, json_values, tables
from mlx_mlm.data.readers.decoding import text_blocks
from mlx_mlm.data.readers.fields import field_texts
from mlx_mlm.data.readers.files import File, Notes, NotText, Record
from mlx_mlm.data.readers.text import read_text

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def read_texts(
    files: Sequence[File], options: ReadOptions, notes: Notes, advance: Callable[[float], None] = lambda _: None
) -> Iterator[str]:
    """The documents of each file in turn: trimmed, with composed accents, never empty.

    ``advance`` is told of the bytes read from disk.
    """
    for number, file in enumerate(files):
        notes.file = number
        found = False
        try:
            for text in cleaned(_texts(file, options, notes, advance), notes):
                found = True
                yield text
        except NotText:
            if not file.optional:
                raise
            notes.add("skipped, not being text")
            continue
        if not found and len(files) > 1:
            notes.add("skipped, having no text")


def cleaned(texts: Iterator[str], notes: Notes) -> Iterator[str]:
    # Each step rebinds the one name, so that a very long text never has more than two copies.
    for text in texts:
        if "\x1b" in text:
            text, count = _TERMINAL_CODE.subn("", text)
            notes.count("removed terminal colour codes", count)
        if "\0" in text:
            notes.count("replaced NUL characters with spaces", text.count("\0"))
            text = text.replace("\0", " ")
        if not text.isascii():
            text = unicodedata.normalize("NFC", text)
            # A byte-level tokenizer would not take a no-break space for the end of a word.
            for space in "\xa0\u202f":
                text = text.replace(space, " ")
        if text := text.strip():
            yield text


def read_records(file: File, options: ReadOptions, notes: Notes, header: str, *, tabular: bool) -> Iterator[Record]:
    """Rows and JSON values. Any other file is a table if ``tabular``, and otherwise documents, numbered from 1."""
    found, plain = _read(file, options, notes, lambda _: None, header, tabular)
    return ((line, text) for line, text in enumerate(found, 1) if text.strip()) if plain else found


def _texts(file: File, options: ReadOptions, notes: Notes, advance: Callable[[float], None]) -> Iterator[str]:
    found, plain = _read(file, options, notes, advance, options.text_field or "text", False)
    return found if plain else field_texts(file, found, options.text_field, notes)


def _read(
    file: File, options: ReadOptions, notes: Notes, advance: Callable[[float], None], header: str, tabular: bool
) -> tuple[Iterator[Any], bool]:
    """Records or plain documents, and whether they are the latter. ``header`` is a name that a table may have."""
    if columnar.is_columnar(file):
        return columnar.read_columnar(file, advance), False
    blocks = text_blocks(file, options.encoding, notes, advance)
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    if not head:
        return iter(()), True
    if file.suffix in json_values.SUFFIXES or json_values.looks_like_json(head):
        return json_values.read_json(file, blocks, notes), False
    tabular = tabular or (options.split_by == "auto" and tables.looks_like_table(head, header))
    if tabular or file.suffix in tables.SUFFIXES:
        return tables.read_table(file, blocks, header, notes), False
    return read_text(file, head, blocks, options.split_by, notes), True
