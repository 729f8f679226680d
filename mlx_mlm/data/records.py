"""Files to records, and records to texts. Every reader streams, so a file need not fit in memory."""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import fasttext, formats, sheets, tables
from mlx_mlm.data.extraction.reading import read_document
from mlx_mlm.data.fields import field_texts
from mlx_mlm.data.files import (
    RECORD_CHARACTERS,
    File,
    Notes,
    NotText,
    Record,
    lines,
    reading_errors,
    text_blocks,
    too_long,
)
from mlx_mlm.data.headers import Column
from mlx_mlm.data.language import LanguageCheck
from mlx_mlm.data.options import TAGGED_FORMATS, TOOL_FORMATS, ReadOptions
from mlx_mlm.data.tagged.detection import annotated_format, open_brat, open_tagged
from mlx_mlm.data.tagged.standoff import is_beside_brat_text

_MARKDOWN = (".md", ".markdown", ".mdx", ".rmd", ".qmd")
_MARKUP = (".html", ".htm", ".xhtml", ".xml", ".nxml", ".sgml", ".sgm", ".eml", ".emlx", ".mbox", ".tex")
_WRAP_WIDTHS = range(30, 133)
_ENDS_SENTENCE = re.compile(r"""[.!?…。！？]["'”’»)\]]*$""")
_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")

Expect = Literal["documents", "lines", "table", "rows"]


def records(
    source: File,
    options: ReadOptions,
    notes: Notes | None = None,
    *,
    column: Column = "text",
    expect: Expect = "documents",
    tagged: bool = False,
) -> Iterator[Record]:
    """The rows, JSON values or documents of a file, each with its line. Documents are numbered from 1 instead.

    A table's header is the row that contains ``column``. If a text file has no such header, is not JSON, and
    ``options`` give no format, then ``expect`` says how to read it:

    - "documents": as a table if its suffix is that of one, otherwise as plain text.
    - "lines": as plain text, whatever its suffix.
    - "table": as a table, whose first row is the header if it looks like one.
    - "rows": as a table with no header. Its columns are called 1, 2, ...

    With ``tagged``, the formats of text with entities are recognised first: CoNLL, CoNLL-U, brat and PubTator.
    """
    notes = notes or Notes()
    kind, found = _open(source, options, notes, column, expect, lambda _: None, tagged=tagged)
    found = notes.opened(kind, found)
    if kind == "text":
        return ((number, text) for number, text in enumerate(found, 1) if text.strip())
    return found


def _open(
    file: File,
    options: ReadOptions,
    notes: Notes,
    column: Column,
    expect: Expect,
    advance: Callable[[float], None],
    only: str | None = None,
    *,
    tagged: bool = False,
) -> tuple[str, Iterator[Any]]:
    """The file's format, and its records; or for plain text, its documents. A corpus needs ``only`` one column."""
    if options.format in TOOL_FORMATS:
        options = dataclasses.replace(options, format=None)
    labelled = tagged and expect == "table"
    tagged = options.format in TAGGED_FORMATS or (tagged and not options.delimiter and options.header is None)
    if tagged and (opened := open_brat(file, options, notes, labelled=labelled)):
        return opened
    if (prose := read_document(file, options, notes, advance)) is not None:
        return "text", prose
    if options.format in ("parquet", "arrow") or (options.format is None and formats.is_columnar(file)):
        return "parquet", formats.read_columnar(file, advance, None if notes.keeps_records else only)
    if options.format == "xlsx" or (options.format in (None, "csv", "tsv") and sheets.is_workbook(file)):
        guess_header = expect in ("documents", "table")
        return "xlsx", sheets.read_sheet(file, options, notes, column, advance, guess_header=guess_header)
    blocks = text_blocks(file, options.encoding, notes, advance)
    head = next(blocks, "")
    if not head:
        return "text", iter(())
    blocks = itertools.chain([head], blocks)
    kind = options.format or _text_format(file, head, options, column, expect)
    is_bare_table = kind == "csv" and not (options.text_field or options.delimiter) and options.header is None
    if (kind == "text" or is_bare_table) and only and not options.format and (name := annotated_format(file, head)):
        notes.add("read the texts without their annotations (--format text keeps them)", warning=False)
        options = dataclasses.replace(options, format=name, text_field=None)
        tagged = True
        kind = name
    may_have_tags = tagged and options.format in (None, "text", *TAGGED_FORMATS) and not kind.startswith("json")
    if may_have_tags and (opened := open_tagged(file, head, blocks, options, notes, labelled=labelled)):
        return opened
    if kind == "text":
        return kind, _plain_documents(file, head, blocks, options.split_by, notes)
    if kind == "fasttext":
        return kind, fasttext.read_fasttext(file, blocks, notes)
    if kind == "jsonl":
        return kind, formats.read_json_lines(file, blocks, notes)
    if kind in ("json", "json-columns", "json-index"):
        return "json", formats.read_json(file, blocks, options, notes, column, rows=expect != "rows")
    return kind, tables.read_table(file, blocks, options, notes, column, guess_header=expect != "rows")


def _text_format(file: File, head: str, options: ReadOptions, column: Column, expect: Expect) -> str:
    """The format of a text file that starts with ``head``."""
    if file.suffix in (".jsonl", ".ndjson"):
        return "jsonl"
    if file.suffix == ".json" or formats.looks_like_json(head):
        return "json"
    if not options.delimiter and options.header is None and fasttext.looks_like_fasttext(head):
        return "fasttext"
    if options.delimiter or options.header is not None or expect in ("table", "rows"):
        return "csv"
    if expect == "lines":
        is_table = tables.has_header(file, head, column)
    else:
        is_table = file.suffix in tables.SUFFIXES or (
            options.split_by == "auto" and tables.looks_like_table(head, column)
        )
    return "csv" if is_table else "text"


def read_texts(
    files: Sequence[File], options: ReadOptions, notes: Notes, advance: Callable[[float], None] = lambda _: None
) -> Iterator[str]:
    """The documents of each file in turn: trimmed, with composed accents, never empty.

    ``advance`` is called with each number of bytes read from disk.
    """
    has_other_files = any(file.suffix not in sheets.SUFFIXES for file in files)
    language = LanguageCheck()
    for number, file in enumerate(files):
        notes.file, notes.line, notes.record = number, 0, None
        found = False
        with reading_errors(file, notes):
            try:
                for text in cleaned(_texts(file, options, notes, advance), notes):
                    found = True
                    language.add(text, number)
                    yield text
            except MlxMlmError:
                # Among documents, a workbook is more often a budget than a table of texts.
                if found or not (file.optional and file.suffix in sheets.SUFFIXES and has_other_files):
                    raise
                notes.add("skipped workbooks with no obvious sheet or column of text (name one with --data to see why)")
                continue
            if not found and len(files) > 1:
                notes.add("skipped, having no text")
    language.report(notes)


def cleaned(texts: Iterator[str], notes: Notes) -> Iterator[str]:
    # Each step assigns to ``text``, so that at most two copies of a very long text are in memory.
    for text in texts:
        if "\x1b" in text:
            text, count = _TERMINAL_CODE.subn("", text)
            notes.count("removed terminal colour codes", count)
        if "\0" in text:
            notes.count("replaced NUL characters with spaces", text.count("\0"))
            text = text.replace("\0", " ")
        if not text.isascii():
            text = unicodedata.normalize("NFC", text)
            # A byte-level tokenizer does not treat a no-break space as the end of a word.
            for space in "\xa0\u202f":
                text = text.replace(space, " ")
        if text := text.strip():
            yield text


def _texts(file: File, options: ReadOptions, notes: Notes, advance: Callable[[float], None]) -> Iterator[str]:
    column = options.text_field or "text"
    if file.optional and not options.format and (what := _annotations_in(file)):
        raise NotText(f"{file.name} holds {what}.", f"skipped {what}")
    kind, found = _open(file, options, notes, column, "documents", advance, only=column)
    found = notes.opened(kind, found)
    return found if kind == "text" else field_texts(file, found, options.text_field, notes)


def _annotations_in(file: File) -> str | None:
    """What a file holds, if it only annotates the texts of other files."""
    if is_beside_brat_text(file):
        return "brat's annotations and settings"
    folder = file.path.parent
    if folder.name == "qrels" or (file.path.name.startswith("queries.") and (folder / "qrels").is_dir()):
        return "BEIR's queries and judgements"
    return None


def _plain_documents(file: File, head: str, blocks: Iterable[str], split_by: str, notes: Notes) -> Iterator[str]:
    """``head`` is the start of ``blocks``, from which the automatic choice is made."""
    if file.suffix in _MARKUP:
        notes.add("read as plain text, markup included", warning=False)
    if split_by == "auto":
        markdown = file.suffix in _MARKDOWN
        split_by = "paragraph" if markdown or is_hard_wrapped(head) else "line"
        name = "Markdown" if markdown else "hard-wrapped text" if split_by == "paragraph" else "text"
        notes.add(f"read as {name}, a document per {split_by} (--split-by overrides)", warning=False)
    if split_by == "line":
        return _counted(lines(file, blocks), notes)
    if split_by == "file":
        return _joined(file, lines(file, blocks), "\n", notes, whole=True)
    if file.verbatim:
        return _joined(file, (line if line.strip() else "" for line in lines(file, blocks)), "\n", notes, whole=False)
    return _joined(file, map(_unpadded, lines(file, blocks)), " ", notes, whole=False)


def _counted(source: Iterable[str], notes: Notes) -> Iterator[str]:
    for notes.line, line in enumerate(source, 1):
        yield line


def _unpadded(line: str) -> str:
    """A line without the spaces that indent, centre or justify it."""
    line = line.strip()
    return re.sub(" {2,}", " ", line) if "  " in line else line


def _joined(file: File, source: Iterable[str], joiner: str, notes: Notes, *, whole: bool) -> Iterator[str]:
    collected: list[str] = []
    size = 0
    for number, line in enumerate(source, 1):
        if line or whole:
            if not collected:
                notes.line = number
            collected.append(line)
            size += len(line) + 1
            if size > RECORD_CHARACTERS:
                raise too_long(file, number - len(collected) + 1)
        elif collected:
            yield joiner.join(collected)
            collected, size = [], 0
    yield joiner.join(collected)


def is_hard_wrapped(head: str) -> bool:
    """Whether most lines end inside a sentence, at a width where the next word would not have fitted."""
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
    continues = sum(letter.isalpha() and not letter.isupper() for letter in continuations) > len(continuations) / 3
    if len(sample) - len(widths) >= len(widths) / 50:
        return continues and len(continuations) > len(pairs) / 3
    # Be stricter with no blank lines: a wrong answer makes the file one document, and equal-length lines look wrapped.
    punctuated = _ENDS_SENTENCE.search(sample[-1]) or sum(bool(_ENDS_SENTENCE.search(line)) for line in sample) > 2
    return continues and bool(punctuated) and len(continuations) > 0.6 * len(pairs)
