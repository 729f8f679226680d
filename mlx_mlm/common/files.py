"""File writes that leave either the old content or the new, even if the power fails."""

import fcntl
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PARTIAL = ".partial"
LOCK = ".mlx-mlm.lock"  # Every run folder has this file, so readers of a corpus know to skip the folder.


def cache_folder(name: str) -> Path:
    """The folder of the cache ``name``. The folder may not exist yet."""
    if chosen := os.environ.get("MLX_MLM_CACHE"):
        return Path(chosen).expanduser() / name
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlx-mlm" / name


def is_finder_file(name: str) -> bool:
    """Whether macOS created the file by itself. On exFAT and SMB, it stores a file's attributes in ``._NAME``."""
    return name == ".DS_Store" or name.startswith("._")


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


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside ``path``, which replaces it once it is complete and on the disk."""
    temporary = path.with_name(f".{path.stem}{PARTIAL}{path.suffix}")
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
