"""Files to records, and records to texts. Every reader streams, so a file need not fit in memory."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence

from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.readers import columnar, json_values, tables
from mlx_mlm.data.readers.decoding import text_blocks
from mlx_mlm.data.readers.fields import field_texts
from mlx_mlm.data.readers.files import File, Notes, NotText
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
            for text in _cleaned(_texts(file, options, notes, advance), notes):
                found = True
                yield text
        except NotText:
            if not file.optional:
                raise
            notes.add("skipped, not being text")
            continue
        if not found and len(files) > 1:
            notes.add("skipped, having no text")


def _cleaned(texts: Iterator[str], notes: Notes) -> Iterator[str]:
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


def _texts(file: File, options: ReadOptions, notes: Notes, advance: Callable[[float], None]) -> Iterator[str]:
    if columnar.is_columnar(file):
        return field_texts(file, columnar.read_columnar(file, advance), options.text_field, notes)
    blocks = text_blocks(file, options.encoding, notes, advance)
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    wanted = options.text_field or "text"
    if not head:
        return iter(())
    if file.suffix in json_values.SUFFIXES or json_values.looks_like_json(head):
        records = json_values.read_json(file, blocks, notes)
    elif file.suffix in tables.SUFFIXES or (options.split_by == "auto" and tables.looks_like_table(head, wanted)):
        records = tables.read_table(file, blocks, wanted, notes)
    else:
        return read_text(file, head, blocks, options.split_by, notes)
    return field_texts(file, records, options.text_field, notes)
