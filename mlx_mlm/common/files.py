"""File writes that leave either the old content or the new, even if the power fails."""

import fcntl
import os
import re
import shutil
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError

PARTIAL = ".partial"
LOCK = ".mlx-mlm.lock"  # Every run folder and index has this file, so readers of a corpus know to skip the folder.
MANIFEST = ".mlx-mlm.json"  # lists the files that a command wrote in a folder
_TEMPORARY_NAME = re.compile(rf"\..*{re.escape(PARTIAL)}-[0-9a-f]{{12}}(\.[^.]*)?", re.DOTALL)


def cache_folder(name: str) -> Path:
    """The folder of the cache ``name``. The folder may not exist yet."""
    if chosen := os.environ.get("MLX_MLM_CACHE"):
        return Path(chosen).expanduser() / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-mlm" / name


def is_finder_file(name: str) -> bool:
    """Whether macOS created the file by itself. On exFAT and SMB, it stores a file's attributes in ``._NAME``."""
    return name == ".DS_Store" or name.startswith("._")


def is_pipe(name: str) -> bool:
    """Whether a source of data can be read only once: standard input, a named pipe or a device."""
    if name == "-":
        return True
    try:
        mode = Path(name).stat().st_mode
    except (OSError, ValueError):  # a pattern, or a data set on the Hub
        return False
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


def remove_folder(path: Path) -> None:
    """macOS removes ``._NAME`` together with ``NAME``, and ``rmtree`` alone would then fail to find it."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":
            # There fsync stops at the drive's own cache. Network volumes refuse the stronger call.
            try:
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
            except OSError:
                pass
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> int:
    """The CRC-32 of a file."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**20):
            value = zlib.crc32(block, value)
    return value


def check_version(path: Path, content: dict[str, Any], known: int) -> None:
    if content["format_version"] > known:
        raise MlxMlmError(
            f"{path} has format version {content['format_version']}, and this mlx-mlm reads up to {known}. "
            "Upgrade mlx-mlm."
        )


def temporary_prefix(path: Path) -> str:
    """How the temporary names for ``path`` begin. A long name is cut, to stay within the disk's limit."""
    return f".{path.stem[:48]}{PARTIAL}-"


def is_temporary_name(name: str) -> bool:
    return _TEMPORARY_NAME.fullmatch(name) is not None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside ``path``, which replaces it once it is complete and on the disk.

    Each call has a name of its own, so if several write at once, the result is wholly that of one of them.
    """
    temporary = path.with_name(f"{temporary_prefix(path)}{os.urandom(6).hex()}{path.suffix}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
        sync(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock, which is also released if the process dies. Without ``wait``, a busy lock raises BlockingIOError."""
    import filelock  # Its import takes 0.05 s, which --help must not spend.

    # The file stays after the lock is released, because it marks a run's folder.
    lock = filelock.FileLock(path, preserve_lock_file=True)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError(f"{path} is locked") from None
    try:
        yield
    finally:
        lock.release()
