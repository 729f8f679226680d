"""Files of minimal pairs: BLiMP's and CrowS-Pairs' as they are published, and plain ones of two columns."""

import csv
import itertools
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data import formats, tables
from mlx_mlm.data.fields import field, simplified
from mlx_mlm.data.files import File, Notes, Record, check_expansion, listing, printable, text_blocks
from mlx_mlm.data.labelled.reading import each_in
from mlx_mlm.data.records import cleaned
from mlx_mlm.data.sources import check_sources, open_source

# The column of the text that should win, and the other. They may stand in either order, among any others, and have a
# word such as "sentence" before or after them.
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

_DELIMITERS = "\t;|,"
_SAMPLE_LINES = 30
_LABEL = re.compile(r"(?ai)[a-z][\w-]*|(sentence|text|column) \w+|\w+ (sentence|text)")
_NOUN = re.compile(r"^(sentence|sent|sen|text) | (sentence|sent|sen|text)$")
_FENCE = re.compile(r"\s*```\w*\s*")
_ZIPPED = (*formats.JSON_SUFFIXES, *tables.SUFFIXES)


class MinimalPair(NamedTuple):
    """``first`` is the text that should win. ``place`` is for messages, and ``antistereo`` is CrowS-Pairs' alone."""

    first: str
    second: str
    place: str
    group: str | None = None
    antistereo: bool | None = None


def read_pairs(sources: Sequence[str], encoding: str | None = None) -> list[MinimalPair]:
    """The pairs of files, folders, globs and zip archives."""

    def read(file: File, notes: Notes) -> Iterator[MinimalPair]:
        return _pairs(file, _records(file, encoding, notes), notes)

    check_sources(sources)
    pairs: list[MinimalPair] = []
    for name in sources:
        with ExitStack() as stack:
            files = [inner for file in stack.enter_context(open_source(name)).files for inner in _unzipped(file, stack)]
            pairs += each_in(files, name, read, "are no pairs", "Give a file with two texts in each row.")
    return pairs


def _unzipped(file: File, stack: ExitStack) -> list[File]:
    """``file`` itself, or copies of the JSON files and tables in it, which last as long as ``stack``."""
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
        raise MlxMlmError(f"Cannot unpack {file.name} ({printable(str(error))}). Get a whole, plain copy.") from None
    return files


def _records(file: File, encoding: str | None, notes: Notes) -> Iterator[Record]:
    if formats.is_columnar(file):
        return formats.read_columnar(file, lambda _: None)
    blocks = text_blocks(file, encoding, notes, lambda _: None)
    if not (head := next(blocks, "")):
        return iter(())
    blocks = itertools.chain([head], blocks)
    if file.suffix in formats.JSON_SUFFIXES or formats.looks_like_json(head):
        return formats.read_json(file, blocks, notes)
    sample = [line[:10_000] for line in head.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES]]
    for line in sample:
        if names := _known_columns(cell.strip(' "') for cell in re.split(f"[{_DELIMITERS}]", line)):
            return _unfenced(tables.read_table(file, blocks, names[0], notes))
    return _two_columns(file, sample, blocks, notes)


def _known_columns(names: Iterable[str]) -> tuple[str, str] | None:
    """Of ``good`` and ``good sentence``, the longer is the text: the other may be a rating of it."""
    present = {_NOUN.sub("", simplified(name)): name for name in sorted(names, key=len)}
    return next(((present[a], present[b]) for a, b in COLUMNS.items() if a in present and b in present), None)


def _unfenced(rows: Iterable[Record]) -> Iterator[Record]:
    """Without the lines that surround a table copied from Markdown."""
    return ((line, row) for line, row in rows if not _FENCE.fullmatch("".join(row.values())))


class _UnderHeader(File):
    """A file read under two lines that are not its own."""

    def error(self, line: int, cause: str) -> MlxMlmError:
        return super().error(line - 2, cause)


def _two_columns(file: File, sample: list[str], blocks: Iterator[str], notes: Notes) -> Iterator[Record]:
    """A short pair looks much like a header, so the table reader is given one, and the first row is judged here."""

    def rows_of_two(delimiter: str) -> int:
        rows = csv.reader(sample, delimiter=delimiter, skipinitialspace=True)
        return sum(sum(bool(cell.strip()) for cell in row) == 2 for row in rows)

    tabbed = sum("\t" in line.strip() for line in sample) > sum(bool(line.strip()) for line in sample) / 2
    delimiter = "\t" if tabbed else max(_DELIMITERS, key=rows_of_two)
    if not rows_of_two(delimiter) and any(mark in line.strip() for line in sample for mark in _DELIMITERS):
        raise MlxMlmError(
            f"{file.name} does not have two columns. Quote any text that holds a comma, "
            "or give the file a header that names two of its columns good and bad, or sent_more and sent_less."
        )
    header = f"sep={delimiter}\nfirst{delimiter}second\n"
    table = tables.read_table(_UnderHeader(file.path, file.name), itertools.chain([header], blocks), "first", Notes())
    rows = ((line - 2, row) for line, row in _unfenced(table) if not re.fullmatch("(?i)sep=.?", row["first"]))
    top = list(itertools.islice(rows, 2))
    labels = [len(row) == 2 and all(_LABEL.fullmatch(cell.strip()) for cell in row.values()) for _, row in top]
    if labels == [True, False]:
        notes.add("read the first row as a header, and the first column as the text that should win")
        del top[0]
    return itertools.chain(top, rows)


def _pairs(file: File, records: Iterable[Record], notes: Notes) -> Iterator[MinimalPair]:
    names: Sequence[str] = ()
    for line, record in records:
        if isinstance(record, list) and len(record) == 2:
            record = {"first": record[0], "second": record[1]}
        if not isinstance(record, dict):
            raise file.error(line, 'this is no pair. Write one as {"good": "...", "bad": "..."}.')
        if not names and not (names := _known_columns(record) or ()):
            names = ("first", "second") if list(record) == ["first"] else list(record)
            if len(names) != 2:
                shown = listing([printable(name, 40) for name in record], limit=30) or "none"
                raise file.error(line, f"cannot tell the pair among the columns ({shown}). Name two good and bad.")
        texts = [field(record, (name,)) for name in names]
        if len(texts := list(cleaned((text for text in texts if isinstance(text, str)), notes))) != 2:
            raise file.error(line, "one of the two texts is missing. Add it, or remove the line if it is no pair.")
        plain = {simplified(name): value for name, value in record.items()}
        group = next((str(plain[name]).strip() for name in GROUPS if plain.get(name) not in (None, "")), None)
        direction = simplified(str(plain.get("stereo antistereo"))).replace(" ", "")
        antistereo = direction == "antistereo" if simplified(names[0]) == "sent more" else None
        yield MinimalPair(texts[0], texts[1], f"{file.name}, line {line}", group, antistereo)
