"""Users' text and names stay text in a terminal. Errors, logs, progress and printed results all pass through here."""

import logging
import re

# Control characters other than the tab and the line break, those that reorder a line, and undecoded bytes.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    r"""``text`` with each character that a terminal would obey spelled out, such as ``\x1b``."""
    return _UNSAFE.sub(lambda found: repr(found[0])[1:-1], text)


class _EscapingHandler(logging.Handler):
    """Escapes a record before any other handler sees it. A logger's filter would miss the records of its children."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if _UNSAFE.search(message):
            record.msg, record.args = escaped(message), None
        # Python prints warnings when a program has set up no logging, but not once it finds this handler.
        is_alone = logging.getLogger("mlx_mlm").handlers == [self] and not logging.root.handlers
        if is_alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


def escape_logs() -> None:
    logging.getLogger("mlx_mlm").addHandler(_EscapingHandler())
