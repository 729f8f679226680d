"""Reads minimal pairs: the published files of BLiMP and CrowS-Pairs, and tables with two columns."""

import itertools
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import formats, tables
from mlx_mlm.data.fields import field, simplified
from mlx_mlm.data.files import File, Notes, Record, check_expansion, listing, printable
from mlx_mlm.data.labelled.reading import read_files
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import cleaned, records
from mlx_mlm.data.sources import check_sources, open_source

# The column of the better text, and that of the worse. They may be in either order, among other columns, and have a
# word such as "sentence" before or after their names.
COLUMNS = {
    "good": "bad",
    "more": "less",
    "correct": "incorrect",
    "right": "wrong",
    "grammatical": "ungrammatical",
    "acceptable": "unacceptable",
    "first": "second",
}
GROUPS = ("uid", "bias type", "paradigm", "group")

_LABEL = re.compile(r"(?ai)[a-z][\w-]*|(sentence|text|column) \w+|\w+ (sentence|text)")
_NOUN = re.compile(r"^(sentence|sent|sen|text) | (sentence|sent|sen|text)$")
_ZIPPED = (*formats.JSON_SUFFIXES, *tables.SUFFIXES)


class MinimalPair(NamedTuple):
    """``first`` should get the higher score. ``place`` is for messages, and only CrowS-Pairs has ``antistereo``."""

    first: str
    second: str
    place: str
    group: str | None = None
    antistereo: bool | None = None


def read_pairs(sources: Sequence[str], options: ReadOptions | None = None) -> list[MinimalPair]:
    """The pairs of files, folders, globs and zip archives."""

    def read(file: File, notes: Notes) -> Iterator[MinimalPair]:
        return _pairs(file, _records(file, options or ReadOptions(), notes), notes)

    check_sources(sources)
    pairs: list[MinimalPair] = []
    for name in sources:
        with ExitStack() as stack:
            files = [inner for file in stack.enter_context(open_source(name)).files for inner in _unzipped(file, stack)]
            pairs += read_files(files, name, read, "are no pairs", "Give a file with two texts in each row.")
    return pairs


def _unzipped(file: File, stack: ExitStack) -> list[File]:
    """``file`` itself, or for a zip archive, temporary copies of its JSON files and tables. ``stack`` deletes them."""
    if file.suffix != ".zip":
        return [file]
    folder, files = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="mlx-mlm-"))), list[File]()
    try:
        with file.open() as handle, zipfile.ZipFile(handle) as archive:
            check_expansion(file, file.stat().st_size, sum(member.file_size for member in archive.infolist()))
            for name in sorted(archive.namelist()):
                path = PurePosixPath(name)
                if path.suffix.lower() in _ZIPPED and not path.name.startswith("."):
                    files.append(File(folder / f"{len(files)}{path.suffix}", f"{file.name}/{printable(name)}"))
                    with archive.open(name) as member, files[-1].path.open("wb") as copy:
                        shutil.copyfileobj(member, copy)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise MlxMlmError(
            f"Cannot unpack {file.name} ({printable(str(error))}). Get a complete copy with no password."
        ) from None
    return files


def _records(file: File, options: ReadOptions, notes: Notes) -> Iterator[Record]:
    """A short pair looks like a header. So a first row with unknown names is compared with the second row."""
    found = records(file, options, notes, column=known_columns, expect="rows")
    top = list(itertools.islice(found, 2))
    if not (top and isinstance(top[0][1], dict) and "1" in top[0][1]) or known_columns(top[0][1]):
        return itertools.chain(top, found)
    labels = [len(cells := _cells(row)) == 2 and all(map(_LABEL.fullmatch, cells)) for _, row in top]
    if options.header is None and labels == [True, False]:
        notes.add("read the first row as a header, and the first column as the text that should win", warning=False)
        del top[0]
    return ((line, _two_columns(file, line, row)) for line, row in itertools.chain(top, found))


def _cells(row: dict[str, Any]) -> list[str]:
    return [text for cell in row.values() if (text := str(cell).strip())]


def _two_columns(file: File, line: int, row: dict[str, Any]) -> dict[str, Any]:
    if len(_cells(row)) > 2:
        raise file.error(
            line,
            "this row has more than two columns. Quote any text that holds a comma, name another --delimiter, "
            "or give the file a header that names two of its columns good and bad, or sent_more and sent_less.",
        )
    return {"first": row.get("1"), "second": row.get("2")}


def known_columns(names: Iterable[str]) -> tuple[str, str] | None:
    """The columns of the two texts. If both ``good`` and ``good sentence`` exist, the longer name is the text."""
    present = {_NOUN.sub("", simplified(name)): name for name in sorted(names, key=len)}
    return next(((present[a], present[b]) for a, b in COLUMNS.items() if a in present and b in present), None)


def _pairs(file: File, found: Iterable[Record], notes: Notes) -> Iterator[MinimalPair]:
    names: Sequence[str] = ()
    for line, record in found:
        if isinstance(record, list) and len(record) == 2:
            record = {"first": record[0], "second": record[1]}
        if not isinstance(record, dict):
            raise file.error(line, 'this is not a pair. Write one as {"good": "...", "bad": "..."}.')
        if not names and not (names := known_columns(record) or ()):
            names = ("first", "second") if list(record) == ["first"] else list(record)
            if len(names) != 2:
                shown = listing([printable(name, 40) for name in record], limit=30) or "none"
                raise file.error(line, f"cannot tell the pair among the columns ({shown}). Name two good and bad.")
        texts = [field(record, (name,)) for name in names]
        if len(texts := list(cleaned((text for text in texts if isinstance(text, str)), notes))) != 2:
            raise file.error(line, "one of the two texts is missing. Add it, or remove the line if it is not a pair.")
        plain = {simplified(name): value for name, value in record.items()}
        group = next((str(plain[name]).strip() for name in GROUPS if plain.get(name) not in (None, "")), None)
        direction = simplified(str(plain.get("stereo antistereo"))).replace(" ", "")
        antistereo = direction == "antistereo" if simplified(names[0]) == "sent more" else None
        yield MinimalPair(texts[0], texts[1], f"{file.name}, line {line}", group, antistereo)
