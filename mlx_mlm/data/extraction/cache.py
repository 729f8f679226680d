"""The cache of extracted text: a file for each document, named after its content and the reader.

An entry is gzipped JSON Lines: a ``[text, place]`` for each paragraph, and last an ``Outcome``. gzip's checksum shows
any damage. The text is private, so only its owner can read the folder and the entries.
"""

import gzip
import hashlib
import json
import os
import zlib
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mlx_mlm.common.files import cache_folder
from mlx_mlm.data.extraction.base import Paragraph
from mlx_mlm.data.extraction.formats import VERSION, Format, library_version


@dataclass(frozen=True)
class Outcome:
    """If there is a ``cause``, the file is skipped. ``notes`` count what was left out of a file that was read."""

    cause: str = ""
    detail: str = ""
    notes: dict[str, int] = field(default_factory=dict)


# The cache entry, or None if the outcome may depend on the machine and so is not kept.
Result = tuple[Path | None, Outcome]


def private_folder() -> Path:
    folder = cache_folder("documents").absolute()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def entry_name(digest: str, kind: Format, encoding: str | None) -> str:
    key = [VERSION, kind.reader, library_version(kind.library), encoding, digest]
    return f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.jsonl.gz"


def outcome_of(entry: Path) -> Outcome | None:
    """The end of an entry, or None if the entry is missing or damaged."""
    try:
        with gzip.open(entry) as lines:
            outcome = Outcome(**json.loads(deque(lines, maxlen=1).pop()))
    except (OSError, EOFError, zlib.error, ValueError, TypeError, IndexError):
        return None
    with suppress(OSError):
        os.utime(entry)  # The entries that were used longest ago are removed first.
    return outcome


def paragraphs_of(entry: Path) -> Iterator[Paragraph]:
    with gzip.open(entry, "rt", encoding="utf-8", newline="\n") as lines:
        for line in lines:
            if line.startswith("["):
                yield Paragraph(*json.loads(line))
