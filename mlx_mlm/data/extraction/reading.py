"""Gives the reader of records the text of a document, or the cause for which the document is skipped."""

import dataclasses
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from mlx_mlm.common import cache
from mlx_mlm.common.macos import download
from mlx_mlm.common.progress import progress
from mlx_mlm.common.units import counted
from mlx_mlm.data.extraction.base import ATTACHMENTS, Paragraph
from mlx_mlm.data.extraction.cache import Result, paragraphs_of, private_folder
from mlx_mlm.data.extraction.formats import MAILBOX, Format, is_installed, recognise
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes, NotText, printable, too_long
from mlx_mlm.data.options import ReadOptions

NOT_INSTALLED = "readable only with the documents extra. Install it with: pip install 'mlx-mlm[documents]'"
_NAMED = 100  # The most files that are named for one cause.


class Batch:
    """The files of one source. When the first document among them is read, all are extracted, on all cores."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files = files
        self.results: dict[tuple[Path, str | None], Result] = {}
        self._keeping: weakref.finalize | None = None

    def _keep_entries(self) -> None:
        """Nothing evicts the extracted text for as long as this batch exists."""
        if self._keeping is None:
            with suppress(OSError):  # The extraction reports a cache that cannot be written.
                private_folder()
            stack = ExitStack()
            stack.enter_context(cache.using("documents"))
            self._keeping = weakref.finalize(self, stack.close)

    def result(self, file: File, kind: Format, encoding: str | None) -> Result:
        from mlx_mlm.data.extraction.pool import extract

        self._keep_entries()
        key = (file.path, encoding)
        if key in self.results:
            entry, _ = self.results[key]
            if entry is None or entry.exists():
                return self.results[key]
        others = [] if self.results else [other for other in self.files if other.path != file.path]
        download((other.path for other in others), "Documents")
        documents = [(file, kind)]
        for other in others:
            if isinstance(found := recognise(other), Format) and is_installed(found.library):
                documents.append((other, found))
        with progress(f"Extracting the text of {counted(len(documents), 'document')}", len(documents)) as advance:
            for (each, _), result in zip(documents, extract(documents, encoding, advance), strict=True):
                self.results[each.path, encoding] = result
        return self.results[key]

    def paragraphs(self, entry: Path) -> Iterator[Paragraph]:
        """This keeps the batch, and so the entry, until they have been read."""
        yield from paragraphs_of(entry)


def batched(files: Sequence[File]) -> list[File]:
    """The same files, marked so that the documents among them are extracted together."""
    batch = Batch(files)
    return [dataclasses.replace(file, batch=batch) for file in files]


def read_document(
    file: File, options: ReadOptions, notes: Notes, advance: Callable[[float], None]
) -> Iterator[str] | None:
    """The texts of a document, divided as ``--split-by`` says, or None for another kind of file.

    ``notes.place`` is the page, slide, chapter or message of the text that was last yielded.
    """
    kind = None if options.format else recognise(file)
    if kind is None:
        return None
    advance(file.stat().st_size)
    if isinstance(kind, str):
        raise _skipped(file, kind)
    notes.found_format(kind.name)
    if not is_installed(kind.library):
        raise _skipped(file, NOT_INSTALLED)
    batch = file.batch or Batch([])
    entry, outcome = batch.result(file, kind, options.encoding)
    if entry is None or outcome.cause:
        raise _skipped(file, outcome.cause, outcome.detail)
    split_by = "paragraph" if options.split_by == "auto" else options.split_by
    if split_by == "file" and kind is MAILBOX:
        split_by = "message"
    notes.add(f"read as {kind.name}, a document per {split_by} (--split-by overrides)", warning=False)
    for what, count in outcome.notes.items():
        if what == ATTACHMENTS:
            notes.count(what, count, warning=False)
        else:
            notes.add(what)
    return _texts(file, batch.paragraphs(entry), split_by, notes)


def _skipped(file: File, cause: str, detail: str = "") -> NotText:
    what, _, advice = cause.partition(". ")
    detail = f" ({printable(detail)})" if detail else ""
    if cause == NOT_INSTALLED:
        return NotText(f"{file.name} is {what}. {advice}", f"skipped, being {what}", advice)
    return NotText(f"{file.name} is {what}{detail}. {advice}.", f"skipped, being {what}", f"{advice}.", _NAMED)


def _texts(file: File, paragraphs: Iterator[Paragraph], split_by: str, notes: Notes) -> Iterator[str]:
    try:
        if split_by == "file":
            yield _whole(file, paragraphs)
        elif split_by == "message":
            for notes.place, message in itertools.groupby(paragraphs, lambda paragraph: paragraph.place):
                yield _whole(file, message)
        else:
            for text, notes.place in paragraphs:
                yield from text.split("\n") if split_by == "line" else [text.replace("\n", " ")]
    finally:
        notes.place = ""


def _whole(file: File, paragraphs: Iterator[Paragraph]) -> str:
    texts = []
    size = 0
    for paragraph in paragraphs:
        texts.append(paragraph.text)
        size += len(paragraph.text) + 2
        if size > RECORD_CHARACTERS:
            raise too_long(file, 1)
    return "\n\n".join(texts)
