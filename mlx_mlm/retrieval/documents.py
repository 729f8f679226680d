"""Reads files as the documents of a search: each has an id, and each of its paragraphs has a place."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import is_within
from mlx_mlm.common.progress import progress
from mlx_mlm.data.fields import cell_text, field
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.labelled.beir import collection_of
from mlx_mlm.data.labelled.cells import is_empty
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import cleaned, read_texts
from mlx_mlm.data.sources import Source, check_sources, open_source

_ID_COLUMNS = ("_id", "id", "doc_id", "docid")
_SAMPLED_LINES = 200


class Paragraph(NamedTuple):
    """``place`` is such as "page 3" or "line 12". A ``section`` is a page, slide, chapter or message, or empty."""

    text: str
    place: str = ""
    section: str = ""


class Document(NamedTuple):
    """``is_row`` marks a row of a table or a line of a list of texts, and not a whole file."""

    id: str
    title: str
    paragraphs: list[Paragraph]
    file: str = ""
    is_row: bool = True


class _Text(NamedTuple):
    file: int
    text: str
    line: int  # 0 in a format that has no lines
    section: str
    is_record: bool
    id: str
    title: str


def read_documents(sources: Sequence[str], options: ReadOptions, outside: Path | None = None) -> Iterator[Document]:
    """The documents of every file of ``sources``, whatever its split. The files lie ``outside`` that folder."""
    check_sources(sources)
    for name in sources:
        with open_source(name) as source:
            if outside and source.is_pattern:
                files = [file for file in source.files if not is_within(file.path, outside)]
                source = dataclasses.replace(source, files=files)
            yield from documents_of(source, options, short_ids=len(sources) == 1)


def documents_of(source: Source, options: ReadOptions, *, short_ids: bool = True) -> Iterator[Document]:
    """With ``short_ids``, the id of a file is its path within the source."""
    files = [file for file in source.files if not _is_queries_or_judgements(file)]
    notes, has_text = Notes(), False
    notes.keeps_records = True
    with progress(f"Reading {printable(source.name)}", sum(file.stat().st_size for file in files)) as advance:
        texts = (_located(text, files, notes) for text in read_texts(files, options, notes, advance))
        for number, found in itertools.groupby(texts, lambda text: text.file):
            has_text = True
            file = files[number]
            name = _name_within(source, file) if short_ids else file.name
            yield from _documents(found, name, file.name, options.split_by)
    if options.split_by == "auto":  # These notes describe the documents of training, which are smaller.
        notes.entries = {what: entry for what, entry in notes.entries.items() if "a document per" not in what}
    notes.count("skipped files of BEIR's queries and judgements", len(source.files) - len(files), warning=False)
    notes.show(files, source.name)
    if not has_text:
        raise MlxMlmError(f"There is no text in {printable(source.name)}. Point --data at files that hold some.")


def _is_queries_or_judgements(file: File) -> bool:
    is_queries = file.path.name.startswith("queries.") and any(file.path.parent.glob("corpus.*"))
    return file.optional and (is_queries or collection_of(file) is not None)


def _name_within(source: Source, file: File) -> str:
    if source.folder is None:
        return file.name.rpartition("/")[2]
    return printable(str(file.path.relative_to(source.folder)), 1000)


def _located(text: str, files: Sequence[File], notes: Notes) -> _Text:
    """``text`` has just been read, so ``notes`` say where it is."""
    if notes.record is None:
        return _Text(notes.file, text, notes.line, notes.place, False, "", "")
    name = _cell(files[notes.file], notes, _ID_COLUMNS)
    title = _cell(files[notes.file], notes, ("title",))
    return _Text(notes.file, text, notes.line, "", True, name, "" if title == text else title)


def _cell(file: File, notes: Notes, columns: Sequence[str]) -> str:
    """The text in the first of ``columns`` that the current record has."""
    for column in columns:
        value = field(notes.record, (column,))
        if isinstance(value, str | int | float) and not is_empty(value):
            return next(cleaned(iter([cell_text(file, notes.line, value, notes)]), notes), "")
    return ""


def _documents(texts: Iterator[_Text], name: str, file: str, split_by: str) -> Iterator[Document]:
    head = list(itertools.islice(texts, _SAMPLED_LINES))
    numbered = enumerate(itertools.chain(head, texts), 1)
    if head[0].is_record or split_by in ("line", "paragraph") or (split_by == "auto" and _is_list(head)):
        for number, text in numbered:
            yield Document(text.id or f"{name}:{number}", text.title, [_paragraph(text, number)], file)
    elif head[0].section.startswith("message "):
        for number, (_, message) in enumerate(itertools.groupby(numbered, lambda each: each[1].section), 1):
            yield Document(f"{name}:{number}", "", [_paragraph(text, at) for at, text in message], file, is_row=False)
    else:
        yield Document(name, "", [_paragraph(text, number) for number, text in numbered], file, is_row=False)


def _is_list(texts: Sequence[_Text]) -> bool:
    """Whether they are lines with hardly a blank line between them."""
    steps = [after.line - before.line for before, after in itertools.pairwise(texts)]
    return steps.count(1) > 0.9 * len(steps)


def _paragraph(text: _Text, number: int) -> Paragraph:
    place = text.section or (f"line {text.line}" if text.line else f"paragraph {number}")
    return Paragraph(text.text, place, text.section)
