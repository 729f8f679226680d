"""How the learning rate and the batch size change over a run."""

import math
from collections.abc import Callable

SQRT_FLOOR = 0.001  # where ModernBERT's decay ends, as a share of the peak


def _into_decay(way: float, decay: float) -> float:
    return max(0.0, 1 - (1 - way) / decay)


# The share of the peak rate, from the share of the way from the end of warm-up to the end of the run, and the
# share of that way which a schedule with a stable phase spends on decay.
SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "linear": lambda way, _: 1 - way,
    "cosine": lambda way, _: (1 + math.cos(math.pi * way)) / 2,
    "wsd": lambda way, decay: min(1.0, (1 - way) / decay),
    "wsd-sqrt": lambda way, decay: 1 - (1 - SQRT_FLOOR) * math.sqrt(_into_decay(way, decay)),
    "constant": lambda *_: 1.0,
}


def rounded_up(amount: float) -> int:
    """Like ``math.ceil``, except that 0.07 * 100 is 7."""
    return math.ceil(round(amount, 7))


def rate_factor(schedule: str, progress: float, stride: float, *, warmup: float, decay: float) -> float:
    """The share of the peak rate for a step that begins at ``progress`` through the run and covers ``stride`` of it.

    ``warmup`` is a share of the run, or from 1 up a number of steps. No step gets a rate of zero.
    """
    warm = warmup * stride if warmup >= 1 else warmup
    if progress < warm or warm >= 1:
        return min(1.0, (progress + stride) / warm)
    return SCHEDULES[schedule]((progress - warm) / (1 - warm), min(1.0, decay / (1 - warm)))


def ramped_size(batch_size: int, step: int, ramp_steps: int) -> int:
    """The rows of ``step``, counted from 0, when the batch grows evenly to its full size over ``ramp_steps``."""
    return batch_size if step >= ramp_steps else -(-batch_size * (step + 1) // ramp_steps)


def ramped_rows(batch_size: int, start: int, stop: int, ramp_steps: int) -> int:
    """The sum of :func:`ramped_size` from ``start`` to ``stop``, counted by row: each joins at some step and stays."""
    return sum(max(0, stop - max(start, row * ramp_steps // batch_size)) for row in range(batch_size))
