"""Files to records, and records to texts. Every reader streams, so a file need not fit in memory."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from mlx_mlm.data import formats, tables
from mlx_mlm.data.fields import field_texts
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes, NotText, Record, lines, text_blocks, too_long
from mlx_mlm.data.options import ReadOptions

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
    if formats.is_columnar(file):
        return formats.read_columnar(file, advance), False
    blocks = text_blocks(file, options.encoding, notes, advance)
    head = next(blocks, "")
    blocks = itertools.chain([head], blocks)
    if not head:
        return iter(()), True
    if file.suffix in formats.JSON_SUFFIXES or formats.looks_like_json(head):
        return formats.read_json(file, blocks, notes), False
    tabular = tabular or (options.split_by == "auto" and tables.looks_like_table(head, header))
    if tabular or file.suffix in tables.SUFFIXES:
        return tables.read_table(file, blocks, header, notes), False
    return read_text(file, head, blocks, options.split_by, notes), True


_MARKDOWN = (".md", ".markdown", ".mdx", ".rmd", ".qmd")
_MARKUP = (".html", ".htm", ".xhtml", ".xml", ".tex")
_WRAP_WIDTHS = range(30, 133)
_ENDS_SENTENCE = re.compile(r"""[.!?…。！？]["'”’»)\]]*$""")


def read_text(file: File, head: str, blocks: Iterable[str], split_by: str, notes: Notes) -> Iterator[str]:
    """``head`` is the start of ``blocks``, from which the automatic choice is made."""
    if file.suffix in _MARKUP:
        notes.add("read as plain text, markup included")
    if split_by == "auto":
        markdown = file.suffix in _MARKDOWN
        split_by = "paragraph" if markdown or is_hard_wrapped(head) else "line"
        kind = "Markdown" if markdown else "hard-wrapped text" if split_by == "paragraph" else "text"
        notes.add(f"read as {kind}, a document per {split_by} (--split-by overrides)")
    if split_by == "line":
        return lines(file, blocks)
    if split_by == "file":
        return _joined(file, lines(file, blocks), "\n", whole=True)
    if file.verbatim:
        return _joined(file, (line if line.strip() else "" for line in lines(file, blocks)), "\n", whole=False)
    return _joined(file, map(_unpadded, lines(file, blocks)), " ", whole=False)


def _unpadded(line: str) -> str:
    """A line without the spaces that indent, centre or justify it."""
    line = line.strip()
    return re.sub(" {2,}", " ", line) if "  " in line else line


def _joined(file: File, source: Iterable[str], joiner: str, *, whole: bool) -> Iterator[str]:
    held: list[str] = []
    size = 0
    for number, line in enumerate(source, 1):
        if line or whole:
            held.append(line)
            size += len(line) + 1
            if size > RECORD_CHARACTERS:
                raise too_long(file, number - len(held) + 1)
        elif held:
            yield joiner.join(held)
            held, size = [], 0
    yield joiner.join(held)


def is_hard_wrapped(head: str) -> bool:
    """Whether lines mostly end in mid-sentence, at a margin that the next word would have crossed."""
    sample = [line.rstrip() for line in head.strip().split("\n", 5000)[:5000]]
    widths = sorted(len(line) for line in sample if line)
    if len(widths) < 2 or (margin := widths[len(widths) * 9 // 10]) not in _WRAP_WIDTHS:
        return False
    pairs = [(line, after) for line, after in itertools.pairwise(sample) if line and after]
    continuations = [
        after.lstrip()[0]
        for line, after in pairs
        if 0.85 * margin < len(line) + 1 + len(after.split()[0][:15])
        and len(line) <= 1.15 * margin
        and not _ENDS_SENTENCE.search(line)
    ]
    running_on = sum(letter.isalpha() and not letter.isupper() for letter in continuations) > len(continuations) / 3
    if len(sample) - len(widths) >= len(widths) / 50:
        return running_on and len(continuations) > len(pairs) / 3
    # With no blank lines a mistake would make the file one document, and records of one length look wrapped too.
    punctuated = _ENDS_SENTENCE.search(sample[-1]) or sum(bool(_ENDS_SENTENCE.search(line)) for line in sample) > 2
    return running_on and bool(punctuated) and len(continuations) > 0.6 * len(pairs)
