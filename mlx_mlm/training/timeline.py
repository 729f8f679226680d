"""How long a run is, how its learning rate and batch size change, and when it evaluates or saves."""

import bisect
import itertools
import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import format_duration, parse_duration
from mlx_mlm.tasks.settings import DEFAULT_EPOCHS, DEFAULT_WARMUP, RunSettings
from mlx_mlm.training.checkpoints import State
from mlx_mlm.training.step import Pace

logger = logging.getLogger(__name__)

SQRT_FLOOR = 0.001  # where ModernBERT's decay ends, as a share of the peak


def _into_decay(fraction: float, decay: float) -> float:
    return max(0.0, 1 - (1 - fraction) / decay)


# Each schedule gives a share of the peak learning rate. ``fraction`` goes from 0 at the end of warm-up to 1 at the end
# of the run. ``decay`` is the share of that interval in which a wsd schedule decays.
SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "linear": lambda fraction, _: 1 - fraction,
    "cosine": lambda fraction, _: (1 + math.cos(math.pi * fraction)) / 2,
    "wsd": lambda fraction, decay: min(1.0, (1 - fraction) / decay),
    "wsd-sqrt": lambda fraction, decay: 1 - (1 - SQRT_FLOOR) * math.sqrt(_into_decay(fraction, decay)),
    "constant": lambda *_: 1.0,
}


def rounded_up(amount: float) -> int:
    """Like ``math.ceil``, except that 0.07 * 100 is 7."""
    return math.ceil(round(amount, 7))


def rate_factor(schedule: str, progress: float, stride: float, *, warmup: float, decay: float) -> float:
    """The share of the peak rate for a step that begins at ``progress`` through the run and covers ``stride`` of it.

    ``warmup`` is a share of the run, or if 1 or more, a number of steps. No step gets a rate of zero.
    """
    warm = warmup * stride if warmup >= 1 else warmup
    if progress < warm or warm >= 1:
        return min(1.0, (progress + stride) / warm)
    return SCHEDULES[schedule]((progress - warm) / (1 - warm), min(1.0, decay / (1 - warm)))


def ramped_size(batch_size: int, step: int, ramp_steps: int) -> int:
    """The rows of ``step``, counted from 0, when the batch grows evenly to its full size over ``ramp_steps``."""
    return batch_size if step >= ramp_steps else -(-batch_size * (step + 1) // ramp_steps)


def ramped_rows(batch_size: int, start: int, stop: int, ramp_steps: int) -> int:
    """The sum of :func:`ramped_size` from ``start`` to ``stop``, computed without a loop over steps."""
    return sum(max(0, stop - max(start, row * ramp_steps // batch_size)) for row in range(batch_size))


SLOW_DISK = 200e6  # bytes a second, assumed until a checkpoint has been timed
MARGIN = 1.5  # on every estimate of time
START_AND_EXIT = 2.0  # seconds for starting and exiting the process, which are not measured
RESERVED_SHARE = 0.005  # of a budget, for what cannot be timed beforehand, such as the last report
EVALUATIONS = 10
TRAINED_PER_EVALUATED_TOKEN = 3  # a token costs a third as much to evaluate, so this keeps evaluation near a tenth
# A stall is a step, an evaluation or a save that takes far longer than usual, as when the process is suspended.
STALL_FACTOR, SHORTEST_STALL = 2, 1.0
PLAUSIBLE_STEPS = 4  # An evaluation or a save may always take as long as this many steps.
SHARE_AFTER_STALL, STEPS_AFTER_STALL = 0.25, 20  # the least that a stall leaves, of the time that was left

clock = time.monotonic  # It does not advance while a laptop sleeps.


def now() -> float:
    return clock()


class Timeline:
    """``total_steps`` and ``total_rows`` are None for a run with ``--time``."""

    def __init__(
        self,
        settings: RunSettings,
        state: State,
        *,
        rows: int,
        batch_size: int,
        model_bytes: int,
        trained_bytes: int,
        began: float,
    ) -> None:
        self.settings, self.state, self.batch_size = settings, state, batch_size
        self.budget = parse_duration(settings.time) if settings.time else None
        self._result_bytes = model_bytes
        self._checkpoint_bytes = model_bytes + 2 * trained_bytes
        self._origin = began - state.elapsed
        self._saved_at = now()
        self._lap_start = began if state.step else now()  # A slow restart must not cut a schedule short either.
        self._step_seconds, self._steps_timed = 0.0, 0
        self._recent_steps: deque[float] = deque(maxlen=5)  # seconds
        self._slow_once: set[str] = set()
        self._evaluated_tokens = 0
        self._early_stall = 0.0
        self._forecasts: dict[int, Pace] = {}
        self.total_rows: int | None = None
        self.total_steps: int | None = None
        if settings.steps:
            self.total_steps = settings.steps
            self.total_rows = self._rows_after(settings.steps)
        elif self.budget is None:
            self.total_rows = rounded_up((settings.epochs or DEFAULT_EPOCHS) * rows) or 1
            # Even on a ramp, steps are half full on average.
            enough = state.step + 2 * (max(0, self.total_rows - state.rows) // batch_size + 1)
            self.total_steps = bisect.bisect_left(range(enough), self.total_rows, lo=state.step, key=self._rows_after)

        past = False
        if self.total_steps is not None and self.total_rows is not None:
            past = state.step > self.total_steps or state.rows > self.total_rows
            self._count_progress(self.total_steps)
        elif self.budget is not None and state.length not in (None, settings.length):
            past = state.elapsed >= self.budget
            state.progress = state.elapsed / self.budget
        if past:
            raise MlxMlmError(
                f"The run in {settings.output} is past {settings.length} already: it has done {state.step:,} steps, "
                f"{state.rows / rows:.2f} epochs, in {format_duration(state.elapsed)}. Ask for more."
            )

    def _ramp_steps(self, total: int) -> int:
        return rounded_up(self.settings.batch_ramp * total)

    def _rows_after(self, total: int) -> int:
        """The number of rows that a run of ``total`` steps would have trained on at its end."""
        return self.state.rows + ramped_rows(self.batch_size, self.state.step, total, self._ramp_steps(total))

    def _count_progress(self, total: int) -> None:
        self.state.progress = self.state.step / total
        self.state.stride = 1 / total

    def elapsed(self) -> float:
        return now() - self._origin

    def learning_rate(self) -> float:
        settings, state = self.settings, self.state
        warmup = DEFAULT_WARMUP if settings.warmup is None else settings.warmup
        warmup_factor = 1.0
        if warmup < 1 and self.total_steps is not None:
            warmup = rounded_up(warmup * self.total_steps)
        elif warmup >= 1 and self.total_steps is None:
            # The share of the time that these steps take is unknown, so the warm-up multiplies the schedule.
            warmup, warmup_factor = 0, min(1.0, (state.step + 1) / warmup)
        factor = rate_factor(settings.schedule, state.progress, state.stride, warmup=warmup, decay=settings.decay)
        return (settings.learning_rate or 0.0) * warmup_factor * factor

    def paces(self) -> Iterator[Pace]:
        """The pace of every step from the current one. With ``--time``, call :meth:`forecast` before each."""
        total = self.total_steps
        for step in itertools.count(self.state.step):
            if total is None:
                yield self._forecasts[step]
            else:
                yield Pace(ramped_size(self.batch_size, step, self._ramp_steps(total)), step / max(1, total - 1))

    def forecast(self) -> None:
        """Set the pace of this step and of the next, which is prefetched, so that all machines agree on both."""
        step, progress, stride, ramp = self.state.step, self.state.progress, self.state.stride, self.settings.batch_ramp

        def pace(begins: float) -> Pace:
            fullness = min(1.0, (begins + stride) / ramp) if ramp else 1.0
            return Pace(math.ceil(fullness * self.batch_size), min(1.0, begins / (1 - stride)) if stride < 1 else 0.0)

        self._forecasts = {step: self._forecasts.get(step, pace(progress)), step + 1: pace(progress + stride)}

    def _save_seconds(self) -> float:
        return self.state.save_seconds or self._checkpoint_bytes / SLOW_DISK

    def seconds_to_train(self) -> float:
        """The remaining time, minus the time for the last evaluation, the last checkpoint and the result."""
        if self.budget is None:
            return math.inf
        result = max(self._result_bytes / SLOW_DISK, self._save_seconds() / 3)
        reading_best = self._save_seconds() if self.settings.keep_best else 0.0
        ending = self.state.evaluation_seconds + self._save_seconds() + result + reading_best
        ending += self.state.general_seconds
        ending += self.state.evaluation_seconds * sum(share < 1 for share in self.settings.trained_shares)
        return (1 - RESERVED_SHARE) * self.budget - self.elapsed() - MARGIN * ending - START_AND_EXIT

    def check_time(self) -> None:
        if self.seconds_to_train() <= 0:
            raise MlxMlmError(
                f"--time {self.settings.time} leaves no time to train: {format_duration(self.elapsed())} are gone, "
                "and evaluating and saving are still to come. Allow more."
            )

    def advance(self, seconds: float) -> None:
        """Update the progress after a step that took ``seconds``."""
        state = self.state
        seconds = max(seconds, self._lap())
        self._steps_timed += 1
        if self._steps_timed == 2:  # A process's first step also compiles, so it says little about the others.
            first = self._recent_steps.pop()
            self._step_seconds = min(first, seconds)
            self._recent_steps.append(self._step_seconds)
            self._allow_for(first - self._step_seconds + self._early_stall + self._excess_of_first_evaluation())
        else:
            self._recent_steps.append(seconds)
            self._step_seconds = statistics.median_low(self._recent_steps)
        if self.total_steps is not None:
            self._count_progress(self.total_steps)
            return
        if self._steps_timed == 1:  # There is no pace yet.
            state.stride = min(state.stride, (1 - state.progress) / 2)
            state.progress += state.stride
            return
        if seconds > STALL_FACTOR * self._step_seconds:
            self._allow_for(seconds - self._step_seconds)
            seconds = self._step_seconds
        # Spread the rest of the schedule over the steps that still fit, so that the decay always finishes in time.
        steps_left = math.floor(self.seconds_to_train() / max(self._step_seconds, seconds, 1e-6) - (MARGIN - 1))
        if steps_left <= 0:
            state.progress = 1.0
            return
        state.stride = (1 - state.progress) / (steps_left + 1)
        state.progress += state.stride

    def _lap(self) -> float:
        """The seconds since the last step, evaluation or save ended."""
        began, self._lap_start = self._lap_start, now()
        return self._lap_start - began

    def _allow_for(self, stall: float) -> None:
        """A stall counts towards the budget, unless that leaves too little time to finish the schedule."""
        if self.budget is None or stall < SHORTEST_STALL:
            return
        left = self.seconds_to_train()
        before = left + stall
        needed = min(before, max(SHARE_AFTER_STALL * before, STEPS_AFTER_STALL * self._step_seconds))
        if before > 0 and needed > left and self.state.progress < 1:
            self._origin += needed - left
            logger.info(
                "The run stood still for %s. To finish its schedule, it may go %s past --time.",
                *(format_duration(stall), format_duration(needed - left)),
            )

    def _typical(self, work: str, seconds: float, expected: float) -> float:
        """The time to plan for ``work`` that has just taken ``seconds``. A far longer one must recur to be believed."""
        limit = max(STALL_FACTOR * expected, PLAUSIBLE_STEPS * self._step_seconds, SHORTEST_STALL)
        if seconds <= limit or work in self._slow_once:
            self._slow_once.discard(work)
            return seconds
        self._slow_once.add(work)
        return max(expected, self._step_seconds)

    def evaluated(self, seconds: float, tokens: int) -> None:
        """Record an evaluation of ``tokens`` that took ``seconds``."""
        state, lap = self.state, self._lap()
        self._evaluated_tokens = tokens
        if state.step == 0:
            state.evaluation_seconds = seconds
        else:
            state.evaluation_seconds = self._typical("evaluation", seconds, state.evaluation_seconds)
            self._allow_for(lap - state.evaluation_seconds)

    def evaluated_again(self, seconds: float) -> None:
        """Record a second timing of the first evaluation, which shows whether the first one stalled."""
        first = self.state.evaluation_seconds
        self._lap()
        if first > STALL_FACTOR * seconds:
            self.state.evaluation_seconds = seconds
            origin = self._origin
            self._allow_for(first)
            self._early_stall = first - (self._origin - origin)  # It is judged again once the pace is known.

    def _excess_of_first_evaluation(self) -> float:
        """Cap the first evaluation's time at that of training on as many tokens, and return the excess."""
        state = self.state
        if state.latest_step or not self._evaluated_tokens:
            return 0.0
        steps = max(PLAUSIBLE_STEPS, self._evaluated_tokens * state.step / max(1, state.tokens))
        excess = state.evaluation_seconds - steps * self._step_seconds
        if excess < SHORTEST_STALL:
            return 0.0
        state.evaluation_seconds -= excess
        return excess

    def seconds_left(self) -> float | None:
        """None until a second step has been timed, because the first one also compiles."""
        if self.total_steps is None:
            return max(0.0, (self.budget or 0.0) - self.elapsed())
        steps = self.total_steps - self.state.step
        return None if steps and self._steps_timed < 2 else steps * self._step_seconds

    def _has_time_for(self, seconds: float) -> bool:
        """Whether there is time for an evaluation or a save. One is made at the end of the run in any case."""
        return self.seconds_to_train() > MARGIN * (seconds + 2 * self._step_seconds)

    def evaluation_due(self, valid_tokens: int, *, urgent: bool = False) -> bool:
        """An ``urgent`` evaluation is added to the automatic ones, but not to those of ``--eval-every``."""
        state, every = self.state, self.settings.eval_every
        if state.latest_step == state.step or not self._has_time_for(state.evaluation_seconds + self._save_seconds()):
            return False
        if every is not None:
            return every > 0 and state.step % every == 0
        return urgent or (
            int(state.progress * EVALUATIONS + 1e-9) > int(state.latest_progress * EVALUATIONS + 1e-9)
            and state.tokens - state.latest_tokens >= TRAINED_PER_EVALUATED_TOKEN * valid_tokens
        )

    def save_due(self) -> bool:
        every = self.settings.save_every
        if not self._has_time_for(self._save_seconds()):
            return False
        if every.isdecimal():
            return int(every) > 0 and self.state.step % int(every) == 0
        return now() - self._saved_at >= parse_duration(every)

    def saved(self, seconds: float | None) -> None:
        """Record a save. ``seconds`` is None if it wrote no weights."""
        self._saved_at = now()
        lap = self._lap()
        if seconds is not None:
            self.state.save_seconds = self._typical("save", seconds, self._save_seconds())
        self._allow_for(lap - self._save_seconds())
