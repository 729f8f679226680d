"""The caches' sizes, their cap, and the removal of entries.

An entry is the files in a cache's folder that share a key, which is a hash. Nothing with another name is counted or
removed, since the folder may be the user's own. An entry's last use is the latest time at which one of its files was
modified. It is in use while a process holds a lock on one of its files, or on its cache.
"""

import fcntl
import json
import os
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import cache_folder, is_finder_file, is_temporary_name, write_text
from mlx_mlm.common.units import parse_size

DEFAULT_CAP = "10GB"
CAP_VARIABLE = "MLX_MLM_CACHE_SIZE"
# For each cache, the names of its files. The first group is the entry's key.
CACHES = {
    "tokens": r"([0-9a-f]{32})(\.lock|\.partial|\.seen)?",
    "documents": r"([0-9a-f]{32})\.jsonl\.gz",
    "duplicates": r"([0-9a-f]{32})\.npz",
    "queries": r"([0-9a-f]{32})\.npz",
    "teachers": r"([0-9a-f]{32})\.npz",
    "native": r"([a-z_]+-[0-9a-f]{20})\.(so|crc32|lock|failed)",
    "races": r"([0-9a-f]{20})\.(json|lock)",
}
_STORE_FILES = ("tokens.bin", "documents.bin", "store.json")  # An entry of "tokens" is a folder of these.
_UNFINISHED_DOCUMENT = r"tmp[a-z0-9_]{8}\.partial"
_IN_USE = ".in-use.lock"
_SECONDS_TO_FINISH = 3600  # A temporary file that is older was left by a process that was killed.


@dataclass(frozen=True)
class CacheUsage:
    """Sizes are in bytes. ``caches`` has the size of each cache, and ``bytes`` is their sum."""

    path: Path
    bytes: int
    cap: int
    caches: dict[str, int]
    removed_bytes: int = 0


def cache_usage() -> CacheUsage:
    """Where the caches are, and how much they hold."""
    return _usage(0)


def clear_cache() -> CacheUsage:
    """Empty the caches, except for what a running command uses. Files that mlx-mlm did not write stay."""
    _cap()
    return _usage(_remove_down_to(0))


def trim() -> None:
    """Remove the least recently used entries, until the caches are within their cap. Call it after adding one."""
    _remove_down_to(_cap())


def _usage(removed: int) -> CacheUsage:
    sizes = {name: sum(entry.size for entry in _entries(name)) for name in CACHES}
    return CacheUsage(cache_folder(""), sum(sizes.values()), _cap(), sizes, removed)


def _cap() -> int:
    text = os.environ.get(CAP_VARIABLE) or DEFAULT_CAP
    try:
        return 0 if text == "0" else parse_size(text)
    except ValueError as error:
        raise MlxMlmError(f"{CAP_VARIABLE} cannot be {text!r}: {error}.") from None


def touch(path: Path) -> None:
    """Record that an entry has just been used."""
    with suppress(OSError):  # The cache may be read-only.
        os.utime(path)


def hold(file: IO[bytes]) -> None:
    """Keep the entry of this file from being removed, for as long as the file is open or mapped."""
    with suppress(OSError):  # Some network disks have no locks.
        fcntl.flock(file, fcntl.LOCK_SH)


@contextmanager
def using(name: str) -> Iterator[None]:
    """Keep every entry of the cache ``name``, whose folder must exist, for work on too many of them to hold each."""
    _cap()  # A wrong one is refused before the work.
    with ExitStack() as stack:
        with suppress(OSError):
            hold(stack.enter_context((cache_folder(name) / _IN_USE).open("a+b")))
        yield
    trim()


def write_checked(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON object, with a checksum of itself."""
    text = json.dumps(content)
    write_text(path, json.dumps(content | {"crc32": zlib.crc32(text.encode())}))


def read_checked(path: Path) -> dict[str, Any] | None:
    """What :func:`write_checked` wrote, or None if it is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        content = json.loads(path.read_bytes())
        recorded = content.pop("crc32")
        if recorded == zlib.crc32(json.dumps(content).encode()):
            return content
    return None


@dataclass
class _Entry:
    cache: str
    files: list[Path] = field(default_factory=list)
    folders: list[Path] = field(default_factory=list)
    size: int = 0
    used: float = 0.0
    temporary: bool = False


def _listed(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as found:
            return [each for each in found if not each.is_symlink() and not is_finder_file(each.name)]
    except OSError:
        return []


def _entries(name: str) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    for found in _listed(cache_folder(name)):
        match = re.fullmatch(CACHES[name], found.name)
        is_unfinished = name == "documents" and re.fullmatch(_UNFINISHED_DOCUMENT, found.name)
        if not (match or is_unfinished or is_temporary_name(found.name)):
            continue
        is_store = name == "tokens" and match is not None and match[2] in (None, ".partial")
        if found.is_dir() != is_store:
            continue
        entry = entries.setdefault(match[1] if match else found.name, _Entry(name, temporary=match is None))
        files = [found]
        if is_store:
            entry.folders.append(Path(found.path))
            files = [each for each in _listed(Path(found.path)) if _is_store_file(each)]
        with suppress(OSError):  # Another process has just removed it.
            for file in files:
                entry.files.append(Path(file.path))
                entry.size += file.stat().st_size
                entry.used = max(entry.used, file.stat().st_mtime)
    return list(entries.values())


def _is_store_file(found: os.DirEntry[str]) -> bool:
    return found.is_file() and (found.name in _STORE_FILES or is_temporary_name(found.name))


def _remove_down_to(cap: int) -> int:
    """Returns the bytes removed. With a cap of 0, entries that take no space go too."""
    entries = sorted((entry for name in CACHES for entry in _entries(name)), key=lambda entry: entry.used)
    total = sum(entry.size for entry in entries)
    removed = 0
    for entry in entries:
        if cap and total - removed <= cap:
            break
        if _remove(entry):
            removed += entry.size
    return removed


def _remove(entry: _Entry) -> bool:
    """Remove an entry, unless it is in use."""
    if entry.temporary and time.time() - entry.used < _SECONDS_TO_FINISH:
        return False
    try:
        with ExitStack() as stack:
            for path in (cache_folder(entry.cache) / _IN_USE, *entry.files):
                with suppress(FileNotFoundError):
                    _lock_alone(stack.enter_context(path.open("rb")))
            # A build's lock goes last, so that no new build starts among files that are being removed.
            for path in sorted(entry.files, key=lambda path: path.suffix == ".lock"):
                path.unlink(missing_ok=True)
            for folder in entry.folders:
                with suppress(OSError):  # It holds a file that is not ours.
                    folder.rmdir()
    except OSError:
        return False
    return True


def _lock_alone(file: IO[bytes]) -> None:
    """Raise BlockingIOError if the file is in use. On a disk with no locks that cannot be known."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        if time.time() - os.fstat(file.fileno()).st_mtime < _SECONDS_TO_FINISH:
            raise
