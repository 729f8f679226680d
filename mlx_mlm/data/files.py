"""Opens, decompresses and decodes a data file, within size limits, and collects notes for the user."""

import bz2
import codecs
import gzip
import hashlib
import importlib.util
import io
import itertools
import logging
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeVar

from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.common.macos import download
from mlx_mlm.common.units import counted

if TYPE_CHECKING:
    from mlx_mlm.data.extraction.reading import Batch

log = logging.getLogger(__name__)

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz")
_EXAMPLES = 3

T = TypeVar("T")

# The line on which a row, object or string starts, and its value.
Record = tuple[int, Any]


class NotText(ReadError):
    """A file that holds no text. This is an error if the user named the file. A file found in a folder is skipped.

    A skipped file is counted under ``note``, which ends with any ``advice`` and names up to ``named`` files.
    """

    def __init__(
        self, message: str, note: str = "skipped, not being text", advice: str = "", named: int = _EXAMPLES
    ) -> None:
        super().__init__(message)
        self.note = note
        self.advice = advice
        self.named = named


def require(package: str, name: str) -> None:
    """Refuse to read ``name`` without a package of the ``datasets`` extra."""
    if importlib.util.find_spec(package) is None:
        raise MlxMlmError(f"Reading {name} needs {package}. Install it with: pip install 'mlx-mlm[datasets]'")


def printable(text: str, limit: int = 200) -> str:
    """``text`` made safe and short enough for a message."""
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:limit])
    return shown + "..." if len(text) > limit else shown


def listing(items: Sequence[str], total: int | None = None, limit: int = _EXAMPLES) -> str:
    """The first ``limit`` items, separated by commas, with "..." if ``total`` says that there are more."""
    shown = ", ".join(items[:limit])
    return shown + ", ..." if (total or len(items)) > min(limit, len(items)) else shown


@dataclass(frozen=True)
class File:
    """``name`` is for messages. An ``optional`` file was found in a folder or by a pattern, not named.

    The texts of a ``verbatim`` file keep their spaces and invisible characters, since offsets count them.
    With ``every_row``, a table also gives its blank rows and the repeats of its header, so that it can be copied.
    ``batch`` extracts the text of a source's documents together.
    """

    path: Path
    name: str
    optional: bool = False
    verbatim: bool = False
    every_row: bool = False
    batch: "Batch | None" = field(default=None, compare=False, repr=False)

    @property
    def suffix(self) -> str:
        """The suffix in lower case, ignoring a compression suffix such as .gz."""
        path = self.path.with_suffix("") if self.path.suffix.lower() in _COMPRESSED else self.path
        return path.suffix.lower()

    def open(self) -> BinaryIO:
        download([self.path], self.name)
        try:
            return self.path.open("rb")
        except OSError as error:
            raise self._unreadable(error) from None

    def digest(self) -> str:
        """The SHA-256 of its bytes."""
        digest = hashlib.sha256()
        with self.open() as handle:
            try:
                while block := handle.read(1 << 20):
                    digest.update(block)
            except OSError as error:
                raise self._unreadable(error) from None
        return digest.hexdigest()

    def stat(self) -> os.stat_result:
        try:
            return self.path.stat()
        except OSError as error:
            raise self._unreadable(error) from None

    def error(self, line: int, cause: str) -> MlxMlmError:
        return MlxMlmError(f"{self.name}, line {line}: {cause}")

    def _unreadable(self, error: OSError) -> MlxMlmError:
        return MlxMlmError(f"Cannot read {self.name}: {error.strerror}. Make it readable, or leave it out.")


class Notes:
    """What reading assumed or skipped, with counts and the first few locations.

    A note refers to a file by its index, because notes are stored with the tokens and shown again for a renamed copy.
    """

    def __init__(self, entries: dict[str, Any] | None = None) -> None:
        self.entries = entries or {}
        self.file = 0
        self.place = ""  # the page, slide, chapter or message that is being read
        self.line = 0  # where the text that was last read starts, in a file that has lines or rows
        self.record: Any = None  # the row or JSON value that it came from
        self.keeps_records = False  # whether that row must have all its columns

    def add(
        self, what: str, *, line: int | None = None, warning: bool = True, advice: str = "", named: int = _EXAMPLES
    ) -> None:
        """Add a note on the current file or a ``line`` of it. A plain account of how it was read is no ``warning``."""
        self.count(what, 1, warning=warning)
        if advice:
            self.entries[what]["advice"] = advice
        if len(places := self.entries[what]["places"]) < named:
            places.append([self.file, line])

    def count(self, what: str, number: int, *, warning: bool = True) -> None:
        """Add to a note's count, with no file or line."""
        if number:
            self.entries.setdefault(what, {"count": 0, "places": [], "warning": warning})["count"] += number

    def found_format(self, name: str) -> None:
        """Tell ``inspect`` the current file's format, if it is more exact than the one given to :meth:`opened`."""

    def opened(self, kind: str, found: Iterator[T]) -> Iterator[T]:
        """Pass on the records of the current file, whose format is ``kind``. ``inspect`` observes them here."""
        return found

    def show(self, files: Sequence[File], name: str) -> None:
        for what, entry in self.entries.items():
            count = entry["count"]
            places = entry["places"]
            level = logging.WARNING if entry["warning"] else logging.INFO
            if not places:
                log.log(level, "%s: %s: %s.", name, what, f"{count:,}")
            elif advice := entry.get("advice"):
                paths = listing([files[file].name for file, _ in places], count, len(places))
                log.log(level, "%s: %s: %s (%s). %s", name, what, counted(count, "file"), paths, advice)
            elif count == 1 and places[0][1] is None:
                log.log(level, "%s: %s.", files[places[0][0]].name, what)
            else:
                names = [printable(files[file].path.name) if len(files) > 1 else "" for file, _ in places]
                shown = [f"{n} line {line}".strip() if line else n for n, (_, line) in zip(names, places, strict=True)]
                shown = list(dict.fromkeys(shown))  # A JSON file may have all its rows on one line.
                unit = " files" if places[0][1] is None else ""
                log.log(
                    level,
                    "%s: %s: %s%s (%s).",
                    name,
                    what,
                    f"{count:,}",
                    unit,
                    listing(shown, count),
                )


@contextmanager
def reading_errors(file: File, notes: Notes) -> Iterator[None]:
    """Skip a file that holds no text if the user did not name it. Any other problem becomes a ``ReadError``."""
    try:
        yield
    except NotText as error:
        if not file.optional:
            raise
        notes.add(error.note, advice=error.advice, named=error.named)
    except ReadError:
        raise
    except MlxMlmError as error:
        raise ReadError(str(error)) from None


# Each limit is far above real use, and keeps a wrong file from using up memory or disk.
RECORD_CHARACTERS = 250_000_000
NESTING = 100
# Prose compresses to about a fifth of its size. Files that stay small are exempt from the limit.
EXPANSION = 200
EXPANSION_EXEMPT_BYTES = 64_000_000


def too_long(file: File, line: int) -> MlxMlmError:
    return file.error(
        line, f"this record is longer than the limit of {RECORD_CHARACTERS:,} characters. Divide it into smaller ones."
    )


def check_expansion(file: File, stored: int, expanded: int) -> None:
    if expanded > max(EXPANSION_EXEMPT_BYTES, EXPANSION * stored):
        raise MlxMlmError(
            f"{file.name} expands to more than {EXPANSION} times its size, which is the limit. "
            "If it really is text, unpack it first."
        )


BLOCK_BYTES = 1 << 20

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an Office document. Unpack it, or export it as text or CSV",
    rb"%PDF-": "a PDF. To read its text, leave out --format",
    rb"\{\\rtf": "rich text. To read its text, leave out --format",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip, bzip2 or xz",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive. Unpack it",
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data. Run git lfs pull",
}
_BYTE_ORDER_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_STRAY_MARKS = re.compile(r"(?m)^\ufeff+|\x1a\Z")
_CONTROLS = re.compile(rb"[\x00-\x08\x0e-\x19]")
_NOT_ASCII = re.compile(rb"[\x00\x80-\xff]")  # UTF-16 has zero bytes


def text_blocks(file: File, encoding: str | None, notes: Notes, advance: Callable[[float], None]) -> Iterator[str]:
    """The text of ``file`` in non-empty blocks, with every line end a line feed. ``advance`` gets the bytes read."""
    # Detection also sees the following block, because a block can end inside a character.
    blocks = itertools.pairwise(itertools.chain(byte_blocks(file, advance), [b"", b""]))
    head, following = next(blocks)
    if encoding is None or head.startswith(_BYTE_ORDER_MARKS):
        encoding = _detect_encoding(head, following, notes)
    _refuse_if_not_text(file, head, encoding or "utf-8")
    decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for block, after in itertools.chain([(head, following)], blocks):
        if encoding is None and not block.isascii():  # All blocks before this one were ASCII.
            encoding = _detect_encoding(block, after, notes)
            decoder = codecs.getincrementaldecoder(encoding or "utf-8")()
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding or "utf-8", "replace")
            raise _undecodable(file, line + len(re.findall(r"\r\n?|\n", before)), encoding) from None
        except UnicodeError:
            raise _undecodable(file, line, encoding) from None
        # Byte-order marks occur inside files that were joined. CR CR LF comes from converting line ends twice.
        text = _STRAY_MARKS.sub("", text) if file.verbatim else text.replace("\ufeff", "").replace("\x1a", "")
        text = newlines.decode(text.replace("\r\r\n", "\n"), final=not block)
        if "\0" in text:
            notes.count("replaced NUL characters with spaces", text.count("\0"))
            text = text.replace("\0", " ")
        line += text.count("\n")
        if text:
            yield text


def lines(file: File, blocks: Iterable[str]) -> Iterator[str]:
    """Lines without their ends. Only a line feed ends one: U+2028 and similar characters are text."""
    line_parts: list[str] = []
    number = 1
    size = 0
    for block in blocks:
        first, *others = block.split("\n")
        line_parts.append(first)
        size += len(first)
        if size > RECORD_CHARACTERS:
            raise too_long(file, number)
        if others:
            number += len(others)
            yield _join_and_clear(line_parts)
            line_parts.append(others.pop())
            size = len(line_parts[0])
            yield from others
    if size:
        yield _join_and_clear(line_parts)


def _join_and_clear(parts: list[str]) -> str:
    """Join ``parts`` and clear the list, so that a very long line is in memory once."""
    whole = "".join(parts)
    parts.clear()
    return whole


def is_compressed(file: File) -> bool:
    with file.open() as raw:
        magic = raw.read(16)
    return any(re.match(pattern, magic) for pattern in _COMPRESSIONS)


def byte_blocks(file: File, advance: Callable[[float], None], size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """The bytes of ``file``, decompressed, in blocks of ``size``."""
    with file.open() as raw:
        magic = raw.read(16)
        raw.seek(0)
        stream = next((unpack(raw) for pattern, unpack in _COMPRESSIONS.items() if re.match(pattern, magic)), raw)
        stored = expanded = 0
        while True:
            try:
                block = stream.read(size)
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                raise MlxMlmError(f"{file.name} is damaged or cut short ({error}). Get a complete copy.") from None
            if not block:
                return
            advance(raw.tell() - stored)
            stored = raw.tell()
            expanded += len(block)
            check_expansion(file, stored, expanded)
            yield block


def _detect_encoding(block: bytes, following: bytes, notes: Notes) -> str | None:
    """The encoding that chardet detects, or None for ASCII, because a later block may have other characters."""
    if block.isascii() and b"\0" not in block:
        return None

    import chardet

    # chardet reads only the start of what it is given, so give it the part that is not ASCII.
    first = next(_NOT_ASCII.finditer(block)).start()
    sample = block[max(0, first - 1024) // 4 * 4 :] + following
    era = chardet.EncodingEra.MODERN_WEB | chardet.EncodingEra.LEGACY_ISO | chardet.EncodingEra.LEGACY_MAC
    encoding = chardet.detect(sample, encoding_era=era, prefer_superset=not sample.isascii())["encoding"] or "utf-8"
    if encoding == "ascii":
        return None
    if not encoding.lower().startswith("utf-8"):
        notes.add(f"decoded as {encoding}, which was detected (--encoding overrides)")
    return encoding


def _refuse_if_not_text(file: File, head: bytes, encoding: str) -> None:
    for pattern, what in _NOT_TEXT.items():
        if re.match(pattern, head):
            raise NotText(f"{file.name} is {what}.")
    start = head[:65536].decode(encoding, "ignore").encode(errors="ignore")
    if len(_CONTROLS.findall(start)) > len(start) / 100:
        raise NotText(f"{file.name} is binary, not text. If it is text, name its encoding with --encoding.")


def _undecodable(file: File, line: int, encoding: str | None) -> MlxMlmError:
    return file.error(
        line,
        f"this is not {(encoding or 'utf-8').upper()}. "
        "Correct the line, or name the encoding with --encoding (such as cp1252, mac-roman or shift-jis).",
    )
