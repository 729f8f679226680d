"""Keeping a Mac from idle sleep, which work on the GPU does not prevent."""

import logging
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

_held = ContextVar("held", default=False)


@contextmanager
def kept_awake() -> Iterator[None]:
    """The display may still sleep, and closing the lid still puts the Mac to sleep."""
    if platform.system() != "Darwin" or _held.get():
        yield
        return
    caffeinate, token = _start(), _held.set(True)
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
