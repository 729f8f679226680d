"""Learning-rate schedules."""

import math
from collections.abc import Callable

# The share of the peak rate, from the share of the way from the end of warm-up to the end of the run, and the
# share of that way which a schedule with a stable phase spends on decay.
SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "linear": lambda way, _: 1 - way,
    "cosine": lambda way, _: (1 + math.cos(math.pi * way)) / 2,
    "wsd": lambda way, decay: min(1.0, (1 - way) / decay),
    "constant": lambda *_: 1.0,
}


def rate_factor(schedule: str, progress: float, stride: float, *, warmup: float, decay: float) -> float:
    """The share of the peak rate for a step that begins at ``progress`` through the run and covers ``stride`` of it.

    ``warmup`` is a share of the run, or from 1 up a number of steps. No step gets a rate of zero.
    """
    warm = warmup * stride if warmup >= 1 else warmup
    if progress < warm or warm >= 1:
        return min(1.0, (progress + stride) / warm)
    return SCHEDULES[schedule]((progress - warm) / (1 - warm), min(1.0, decay / (1 - warm)))
