"""Turning Ctrl-C and SIGTERM into a request to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass
class StopRequest:
    signal: int = 0


def stop_for(number: int) -> BaseException:
    """What the signal would have led to."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Note the first signal, for the caller to act on. A second Ctrl-C stops at once."""
    request = StopRequest()

    def note(number: int, _frame: object) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    # Only the main thread may set handlers; and a signal that is ignored, as under nohup, stays so.
    main = threading.current_thread() is threading.main_thread()
    caught = [number for number in _SIGNALS if main and signal.getsignal(number) not in (signal.SIG_IGN, None)]
    previous = {number: signal.signal(number, note) for number in caught}
    try:
        yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
