"""Repeats a request that the Hub answered with HTTP 429 or 5xx, after the time that the Hub asks for.

huggingface_hub's own backoff is not used: it skips 5xx on a download and most of its other requests, repeats the
first request without waiting, and obeys a Retry-After of any length.
"""

import collections
import contextlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_RETRIES = 5  # of one request
MAX_WAIT = 300  # seconds in all, for one file or data set. The Hub counts requests over five minutes.
_FIRST_WAIT = 0.5  # seconds, if the Hub names no time. It doubles with each retry.
_SHORTEST_WAIT = 0.05


class HubBusy(Exception):
    """The Hub answered with ``status``. ``asked`` is how many seconds it asked us to wait, if it said."""

    def __init__(self, response: Any) -> None:
        self.status: int = response.status_code
        self.request = (response.request.method, str(response.url).partition("?")[0])
        self.asked = _seconds_asked(response.headers)
        when = f"in {self.asked:,.0f} seconds" if self.asked and self.asked >= 1 else "later"
        super().__init__(f"the Hub answered with HTTP {self.status}. Try again {when}")


def _seconds_asked(headers: Mapping[str, str]) -> float | None:
    """From Retry-After, in seconds or as a date; or else from the Hub's RateLimit header, if no request is left."""
    from email.utils import parsedate_to_datetime

    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"\d+(\.\d+)?", value):
        return float(value)
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    reset = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return float(reset[1]) if reset else None


@contextlib.contextmanager
def _raising_when_busy() -> Iterator[None]:
    """Make requests raise HubBusy, before huggingface_hub can retry them or take them for a miss.

    That covers this thread and new ones, in which ``datasets`` downloads. The program's other threads are left alone.
    """
    from huggingface_hub.utils import get_session

    others = set(threading.enumerate()) - {threading.current_thread()}

    def check(response: Any, **_: Any) -> None:
        is_busy = response.status_code == 429 or response.status_code >= 500
        if is_busy and threading.current_thread() not in others:
            raise HubBusy(response)

    session: Any = get_session()
    # The session is one of httpx since huggingface_hub 1.0, and one of requests before.
    hooks = (session.event_hooks if hasattr(session, "event_hooks") else session.hooks)["response"]
    hooks.append(check)
    try:
        yield
    finally:
        hooks.remove(check)


def _busy_cause(error: BaseException | None) -> HubBusy | None:
    """Libraries wrap errors in their own."""
    while error is not None and not isinstance(error, HubBusy):
        error = error.__cause__
    return error


def with_retries(call: Callable[[], T]) -> T:
    """The result of ``call``, which asks the Hub and is safe to repeat. Past the limits, it raises HubBusy."""
    retries: collections.Counter[tuple[str, str]] = collections.Counter()
    waited = 0.0
    while True:
        try:
            with _raising_when_busy():
                return call()
        except Exception as error:
            busy = _busy_cause(error)
            if busy is None:
                raise
        count = retries[busy.request]
        wait = _FIRST_WAIT * 2**count if busy.asked is None else max(_SHORTEST_WAIT, busy.asked)
        if count == MAX_RETRIES or waited + wait > MAX_WAIT:
            raise busy
        log.info("The Hub answered with HTTP %d. Trying again in %.1f s.", busy.status, wait)
        time.sleep(wait)
        retries[busy.request] += 1
        waited += wait
