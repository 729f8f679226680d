"""Long jobs on macOS: prevent idle sleep, and download files that were moved to a cloud drive to save space."""

import logging
import os
import platform
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted, format_size

logger = logging.getLogger(__name__)

_held = ContextVar("held", default=False)
SF_DATALESS = 0x40000000  # of sys/stat.h. Python names it only from 3.13.


@contextmanager
def kept_awake() -> Iterator[None]:
    """Prevent idle sleep; GPU work alone does not. The display may still sleep, and so does a closed laptop."""
    if platform.system() != "Darwin" or _held.get():
        yield
        return
    caffeinate = _start()
    token = _held.set(True)
    try:
        yield
    finally:
        _held.reset(token)
        if caffeinate:
            caffeinate.terminate()
            caffeinate.wait()


def _start() -> subprocess.Popen[bytes] | None:
    try:
        return subprocess.Popen(
            ["caffeinate", "-i", "-w", str(os.getpid())],  # With -w it ends even if this process is killed.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C must not end it before the run has saved.
        )
    except OSError as error:
        logger.warning("This Mac may sleep while the command runs: caffeinate did not start (%s).", error.strerror)
        return None


def is_evicted(path: Path) -> bool:
    try:
        return bool(getattr(path.stat(), "st_flags", 0) & SF_DATALESS)
    except OSError:  # Whoever opens the file will report this.
        return False


def download(paths: Iterable[Path], name: str) -> None:
    """Download the ``paths`` that are only in the cloud, with a notice. ``name`` describes them in messages."""
    evicted = [path for path in paths if is_evicted(path)]
    if not evicted:
        return
    size = format_size(sum(path.stat().st_size for path in evicted))
    logger.info("%s: downloading %s (%s) from iCloud.", name, counted(len(evicted), "file"), size)
    for path in evicted:
        try:
            with path.open("rb") as file:
                file.read(1)  # macOS fetches the file before it answers.
        except OSError as error:
            raise not_downloaded(str(path), error) from None


def not_downloaded(name: str, error: OSError) -> MlxMlmError:
    return MlxMlmError(
        f"{name} is in iCloud or another cloud drive, and could not be downloaded: {error.strerror}. "
        "Check the network, or choose Download Now for it in the Finder."
    )
