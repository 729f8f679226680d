"""The training loop, its optimizers and schedules, and the run folder."""

from contextvars import ContextVar

# The ``time.monotonic`` at which the command began. ``--time`` counts from it; if None, from the call to ``train``.
command_start: ContextVar[float | None] = ContextVar("command_start", default=None)
