"""How long a run is, in steps or on the clock, and when it stops to evaluate or save."""

import math
import time

from mlx_mlm.common.units import parse_duration
from mlx_mlm.training.schedules import rate_factor
from mlx_mlm.training.settings import DEFAULT_EPOCHS, TrainSettings
from mlx_mlm.training.state import State

SLOW_DISK = 200e6  # bytes a second, assumed until a checkpoint has been timed
EVALUATIONS = 10
TRAINED_PER_EVALUATED_TOKEN = 3  # a token costs a third as much to evaluate, so this keeps evaluation near a tenth


class Timeline:
    """``total_steps`` and ``total_rows`` are None when the clock decides."""

    def __init__(
        self, settings: TrainSettings, state: State, *, rows: int, batch_size: int, model_bytes: int, began: float
    ) -> None:
        self.settings, self.state, self.model_bytes = settings, state, model_bytes
        self.budget = parse_duration(settings.time) if settings.time else None
        self._origin = began - state.elapsed
        self._saved_at = time.monotonic()
        self._step_seconds = 0.0
        self.total_rows: int | None = None
        self.total_steps: int | None = None
        if self.budget is None:
            epochs = settings.epochs or DEFAULT_EPOCHS
            self.total_rows = math.ceil(epochs * rows - 1e-9) or 1
            if settings.steps:
                self.total_rows = state.rows + (settings.steps - state.step) * batch_size
            self.total_steps = state.step + math.ceil((self.total_rows - state.rows) / batch_size)
            self._count_progress(self.total_steps)

    def _count_progress(self, total: int) -> None:
        self.state.progress, self.state.stride = self.state.step / max(1, total), 1 / max(1, total)

    def elapsed(self) -> float:
        return time.monotonic() - self._origin

    def learning_rate(self) -> float:
        settings, state = self.settings, self.state
        factor = rate_factor(
            settings.schedule, state.progress, state.stride, warmup=settings.warmup, decay=settings.decay
        )
        return settings.learning_rate * factor

    def seconds_to_train(self) -> float:
        """What is left of the budget, less the last evaluation, checkpoint and result, and a margin for each."""
        if self.budget is None:
            return math.inf
        saving = self.state.save_seconds or 3 * self.model_bytes / SLOW_DISK
        return self.budget - self.elapsed() - 1.5 * (self.state.evaluation_seconds + 4 / 3 * saving) - 0.5

    def advance(self, seconds: float) -> None:
        """Move on by the step that has just been counted, which took ``seconds``."""
        state = self.state
        self._step_seconds += (seconds - self._step_seconds) * (0.3 if self._step_seconds else 1)
        if self.total_steps is not None:
            self._count_progress(self.total_steps)
            return
        # Spread the rest of the schedule over the steps that still fit, so that it ends annealed whatever happens.
        steps_left = max(0, math.floor(self.seconds_to_train() / max(self._step_seconds, seconds) - 0.25))
        state.stride = (1 - state.progress) / (steps_left + 1)
        state.progress = state.progress + state.stride if steps_left else 1.0

    def seconds_left(self) -> float:
        if self.budget is not None:
            return max(0.0, self.budget - self.elapsed())
        return (1 - self.state.progress) / self.state.stride * self._step_seconds

    def evaluation_due(self, valid_tokens: int) -> bool:
        state, every = self.state, self.settings.eval_every
        if every is not None:
            return every > 0 and state.step % every == 0
        return (
            int(state.progress * EVALUATIONS + 1e-9) > int(state.latest_progress * EVALUATIONS + 1e-9)
            and state.tokens - state.latest_tokens >= TRAINED_PER_EVALUATED_TOKEN * valid_tokens
        )

    def save_due(self) -> bool:
        every = self.settings.save_every
        if every.isdecimal():
            return int(every) > 0 and self.state.step % int(every) == 0
        return time.monotonic() - self._saved_at >= parse_duration(every)

    def saved(self) -> None:
        self._saved_at = time.monotonic()
