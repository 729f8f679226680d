"""Turning Ctrl-C, SIGTERM and a closed terminal into a request to stop."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
ECHO_SECONDS = 0.5  # A launcher may pass on the Ctrl-C that the terminal has sent already.


@dataclass
class StopRequest:
    signal: int = 0


def stop_for(number: int) -> BaseException:
    """What the signal would have led to."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def say(message: str) -> None:
    """The signal may have ended whatever reads standard error, and that must not cost the checkpoint."""
    with suppress(OSError):
        logger.warning(message)


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Note the first signal, for the caller to act on. A second Ctrl-C stops at once."""
    request, first = StopRequest(), math.inf

    def note(number: int, _frame: object) -> None:
        nonlocal first
        if number == signal.SIGINT and time.monotonic() - first >= ECHO_SECONDS:
            raise KeyboardInterrupt
        request.signal, first = request.signal or number, min(first, time.monotonic())

    with ExitStack() as stack:
        # Only the main thread may set handlers; and a signal that is ignored, as under nohup, stays so.
        if threading.current_thread() is threading.main_thread():
            caught = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            for number in caught:
                stack.callback(signal.signal, number, signal.signal(number, note))
            stack.enter_context(_announcing(caught))
        yield request


@contextmanager
def _announcing(signals: Collection[int]) -> Iterator[None]:
    """Python runs a handler only when MLX returns, which can take a whole step. A thread can answer at once."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)

    def listen() -> None:
        said = False
        while byte := os.read(reading, 1):
            if byte[0] not in signals:
                with suppress(OSError):  # An event loop may be waiting for it.
                    os.write(previous, byte)
            elif not said:
                said = True
                again = " Press Ctrl-C again to quit without saving." if byte[0] == signal.SIGINT else ""
                say(f"Stopping after this step.{again}")

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writing)
        listener.join()
        os.close(reading)
