"""The rules for every folder and file that a command writes.

A command replaces only what the same kind of command wrote. It never replaces one of its inputs, a part of a run, or
anything in the Hub's cache. Paths are compared by identity, because of links and of disks that ignore case.
"""

import fcntl
import glob
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import LOCK, PARTIAL, is_temporary_name, locked, remove_folder, replacing, temporary_prefix
from mlx_mlm.common.ownership import INDEX, RUN, OwnFiles
from mlx_mlm.common.settings import PathLike

_STAGING = f".result{PARTIAL}-"
_RUN_FOLDERS = ("checkpoints", "adapter", "generator", "1_Pooling")
_RUN_LOGS = ("run.json", "metrics.jsonl", "report.html")
_SECONDS_UNLOCKED = 60  # A temporary file has no lock just after it is created, and just before it is renamed.


def expanded(name: PathLike) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises for a loop of links.


def is_same(first: Path, second: Path) -> bool:
    """Whether both exist, and are one file or folder."""
    try:
        return _real(first).samefile(_real(second))
    except (OSError, ValueError):
        return False


def is_within(path: Path, place: Path) -> bool:
    """Whether ``path``, which need not exist, is ``place`` or lies under it."""
    real = _real(path)
    return any(is_same(each, place) for each in (real, *real.parents))


def places_of(source: PathLike) -> Iterator[Path]:
    """What a source such as ``--data`` names: itself, and its matches if it is a pattern."""
    path = expanded(source)
    yield path
    yield from map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207 (Path.glob takes no absolute pattern)


def is_empty(folder: Path) -> bool:
    """Hidden files, such as .git and .DS_Store, do not count."""
    return not folder.is_dir() or all(path.name.startswith(".") for path in folder.iterdir())


def _check_place(path: Path) -> None:
    """Refuse a path that belongs to a run or to the Hub's cache."""
    from huggingface_hub import constants

    real = _real(path)
    for inner in (real, *real.parents[:-1]):
        outer = inner.parent
        # By its layout too, for a cache that another program was told to keep elsewhere.
        is_snapshot = inner.name in ("snapshots", "blobs") and outer.name.startswith(("models--", "datasets--"))
        if is_snapshot or is_same(inner, Path(constants.HF_HUB_CACHE)):
            raise MlxMlmError(f"{path} is in the Hugging Face cache, which other programs share. Write somewhere else.")
        if any(is_same(inner, outer / name) for name in _RUN_FOLDERS + _RUN_LOGS) and OwnFiles(outer).kind == RUN:
            raise MlxMlmError(f"{path} is part of the training run in {outer}. Write somewhere else.")


def checked_folder(name: PathLike) -> Path:
    """The folder ``name``, if it is in a place where a command may write. Nothing is created."""
    if not os.fspath(name).strip():
        raise MlxMlmError("The name of the output folder is empty. Name a folder.")
    folder = expanded(name)
    if ".." in folder.parts and not folder.exists():  # Such as new/../old, which would exist once new did.
        folder = _real(folder)
    if folder.exists() and not folder.is_dir():
        raise MlxMlmError(f"{folder} is a file. Give a folder to write to.")
    _check_place(folder)
    return folder


def check_kind(own: OwnFiles, kind: str) -> None:
    """Refuse a folder that holds anything but an earlier result of this ``kind``, with the user's additions."""
    if own.kind == kind or is_empty(own.folder):
        return
    if own.kind is None:
        raise MlxMlmError(
            f"{own.folder} is not empty, and mlx-mlm did not write it. --overwrite replaces only a {kind} that "
            "mlx-mlm wrote. Choose a new or empty folder."
        )
    raise MlxMlmError(f"{own.folder} holds a {own.kind}, which a {kind} does not replace. Choose another folder.")


def in_use(folder: Path) -> MlxMlmError:
    return MlxMlmError(f"Another run is using {folder}. Stop it, or choose another folder.")


@contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Create the folder, and lock it against other commands. If it is new and stays empty, remove it again."""
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / LOCK, wait=False))
        except BlockingIOError:
            raise in_use(folder) from None
        except OSError as error:
            raise MlxMlmError(f"{folder} cannot be written: {error.strerror}. Choose another folder.") from None
        try:
            for leftover in folder.glob(f"{_STAGING}*"):
                if is_temporary_name(leftover.name):
                    remove_folder(leftover)
            yield
        finally:
            with suppress(OSError, MlxMlmError):
                if OwnFiles(folder).kind not in (RUN, INDEX):
                    (folder / LOCK).unlink()
                    for path in made:
                        path.rmdir()


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """A hidden folder inside the locked ``folder``, where a result is written before it replaces anything."""
    staging = folder / f"{_STAGING}{os.urandom(6).hex()}"
    staging.mkdir()
    try:
        yield staging
    finally:
        remove_folder(staging)


@contextmanager
def writing_folder(folder: Path, kind: str, *, overwrite: bool, reads: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield an empty folder to fill. If no error is raised, its files then take the place of ours in ``folder``.

    ``folder`` comes from :func:`checked_folder`, and ``reads`` are the command's inputs: files, folders or patterns.
    Do the work inside the ``with``, so that a folder that may not be written is refused first.
    """
    with locked_folder(folder):
        own = OwnFiles(folder)
        _protect(own, reads)
        check_kind(own, kind)
        if not overwrite and not is_empty(folder):
            raise MlxMlmError(
                f"The folder {folder} is not empty. Choose another, or replace its {kind} with --overwrite."
            )
        own.refuse_others(own.names)
        with staging_folder(folder) as staging:
            yield staging
            own.replace_with(staging, kind)


def _protect(own: OwnFiles, reads: Iterable[PathLike]) -> None:
    if is_empty(own.folder):
        return
    replaced = [own.folder, *(own.folder / name for name in own.names)]
    for source in reads:
        for place in places_of(source):
            links = [path for path in place.iterdir() if path.is_symlink()] if os.path.isdir(place) else []  # noqa: PTH112
            if any(is_same(read, path) for read in (place, *links) for path in replaced):
                raise MlxMlmError(f"This command reads {source}, and would replace it. Choose another folder.")


def checked_file(
    name: PathLike, *, reads: Iterable[PathLike], is_ours: Callable[[Path], bool], flag: str = "--output"
) -> Path:
    """The real path of the output file ``name``, if it may be written. Nothing is created.

    ``reads`` are the command's inputs. ``is_ours`` says whether an existing file has the form that the command writes.
    """
    path = _real(expanded(name))
    if path.is_dir():
        raise MlxMlmError(f"{name} is a folder. {flag} names a file.")
    _check_place(path)
    if not path.exists():
        return path
    if not path.is_file():
        raise MlxMlmError(f"{name} is a device or a pipe. {flag} names a file; --json prints to standard output.")
    for source in reads:
        for place in places_of(source):
            # Arrays in a folder of data are not read as text.
            if is_same(path, place) or (path.suffix.lower() != ".npy" and is_within(path, place)):
                raise MlxMlmError(f"{name} is part of the data in {source}. Choose another {flag}.")
    if path.stat().st_size and not is_ours(path):
        raise MlxMlmError(f"{name} exists, and is not a result of this command. Remove it, or choose another {flag}.")
    return path


@contextmanager
def writing_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of ``path``, from :func:`checked_file`, once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned(path)
    with replacing(path) as temporary, temporary.open("wb") as file:
        with suppress(OSError):  # Some network disks have no locks.
            fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _remove_abandoned(path: Path) -> None:
    """Remove what a killed process left. A process that is still writing holds a lock on its temporary file."""
    for other in path.parent.glob(f"{glob.escape(temporary_prefix(path))}*"):
        if is_temporary_name(other.name):
            with suppress(OSError), other.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if time.time() - other.stat().st_mtime > _SECONDS_UNLOCKED:
                    other.unlink()
