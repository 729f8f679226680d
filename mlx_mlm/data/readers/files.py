"""A file to read, and the notes that reading it leaves for the user."""

import hashlib
import importlib.util
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.macos import download

log = logging.getLogger(__name__)

_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz")
_EXAMPLES = 3

# The line on which a row, object or string starts, and its value.
Record = tuple[int, Any]


class NotText(MlxMlmError):
    """A file that is no kind of corpus. Named by the user it is an error; found in a folder it is skipped."""


def require(package: str, name: str) -> None:
    """Refuse to read ``name`` without a package of the ``datasets`` extra."""
    if importlib.util.find_spec(package) is None:
        raise MlxMlmError(f"Reading {name} needs {package}. Install it with: pip install 'mlx-mlm[datasets]'")


def printable(text: str, limit: int = 200) -> str:
    """``text`` made safe and short enough for a message."""
    shown = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text[:limit])
    return shown + "..." * (len(text) > limit)


def listing(items: Sequence[str], total: int | None = None, limit: int = _EXAMPLES) -> str:
    """The first few of ``total`` items."""
    return ", ".join(items[:limit]) + ", ..." * ((total or len(items)) > min(limit, len(items)))


@dataclass(frozen=True)
class File:
    """``name`` is for messages. An ``optional`` file was found in a folder or by a pattern, not named.

    The texts of a ``verbatim`` file keep their spaces and invisible characters, since offsets count them.
    """

    path: Path
    name: str
    optional: bool = False
    verbatim: bool = False

    @property
    def suffix(self) -> str:
        """The lower-case suffix under any of compression."""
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
    """What was assumed and what was skipped, with counts and first places.

    Files go by their numbers, because the notes are kept with the tokens and shown again for a renamed copy.
    """

    def __init__(self, entries: dict[str, Any] | None = None) -> None:
        self.entries = entries or {}
        self.file = 0

    def add(self, what: str, *, line: int | None = None) -> None:
        """Note something of the current file, or of a ``line`` in it. "read ..." is news; the rest are warnings."""
        self.count(what, 1)
        if len(places := self.entries[what]["places"]) < _EXAMPLES:
            places.append([self.file, line])

    def count(self, what: str, number: int) -> None:
        """Note things whose places are not known."""
        if number:
            self.entries.setdefault(what, {"count": 0, "places": []})["count"] += number

    def show(self, files: Sequence[File], name: str) -> None:
        for what, entry in self.entries.items():
            count, places = entry["count"], entry["places"]
            level = logging.INFO if what.startswith("read") else logging.WARNING
            if not places:
                log.log(level, "%s: %s: %s.", name, what, f"{count:,}")
            elif count == 1 and places[0][1] is None:
                log.log(level, "%s: %s.", files[places[0][0]].name, what)
            else:
                names = [printable(files[file].path.name) if len(files) > 1 else "" for file, _ in places]
                shown = [f"{n} line {line}".strip() if line else n for n, (_, line) in zip(names, places, strict=True)]
                unit = " files" if places[0][1] is None else ""
                log.log(level, "%s: %s: %s%s (%s).", name, what, f"{count:,}", unit, listing(shown, count))
