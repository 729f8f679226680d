"""Progress on standard error: a bar on a terminal, an occasional plain line anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from mlx_mlm.common.terminal import escaped

SECONDS_BETWEEN_LINES = 10.0
_shown: list[Any] = []  # The display that is on the terminal. Work inside other work adds a bar to it.


@contextmanager
def progress(description: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the amount just done. Work that ends quickly leaves nothing on the screen."""
    description = escaped(description)
    if not sys.stderr.isatty():
        yield _plain(description, total)
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
    )
    with ExitStack() as stack:
        is_inner = bool(_shown)
        if not is_inner:
            display = bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            _shown.append(stack.enter_context(display))
            stack.callback(_shown.clear)
        bar = _shown[0]
        task = bar.add_task(description, total=total)
        if is_inner:
            stack.callback(bar.remove_task, task)
        yield lambda amount: bar.advance(task, amount)


def _plain(description: str, total: float) -> Callable[[float], None]:
    started = shown = time.monotonic()
    done = 0.0

    def advance(amount: float) -> None:
        nonlocal done, shown
        done += amount
        now = time.monotonic()
        if now - shown >= SECONDS_BETWEEN_LINES and 0 < done < total:
            shown = now
            left = (now - started) * (total - done) / done
            print(f"{description}: {done / total:.0%}, about {left:.0f} s left", file=sys.stderr, flush=True)

    return advance
