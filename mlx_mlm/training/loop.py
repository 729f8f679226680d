"""The training loop, how it stops after a signal or a GPU failure, and the dry run."""

import itertools
import logging
import math
import os
import shlex
import signal
import statistics
import threading
import time
import traceback
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, cast

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import explain, is_gpu_failure
from mlx_mlm.common.prefetch import prefetched
from mlx_mlm.data.packing import RowSource
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.ops import device, dispatch
from mlx_mlm.training import divergence
from mlx_mlm.training.cluster import OtherMachineError
from mlx_mlm.training.forgetting import measure_before
from mlx_mlm.training.plan import Plan
from mlx_mlm.training.run import Estimate, Reporter, Run
from mlx_mlm.training.run_folder import Record
from mlx_mlm.training.step import Pace, StepBatch, step_batches
from mlx_mlm.training.timeline import now

logger = logging.getLogger(__name__)


_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
DUPLICATE_SIGNAL_SECONDS = 0.5  # A launcher may forward a Ctrl-C that the terminal has already sent.


@dataclass
class StopRequest:
    signal: int = 0


def exception_for(number: int) -> BaseException:
    """The exception that the signal would have raised."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


def _warn(message: str) -> None:
    """Warn, ignoring a closed standard error. The signal may have closed it, and the run must still save."""
    with suppress(OSError):
        logger.warning(message)


@contextmanager
def deferred_stop() -> Iterator[StopRequest]:
    """Record the first signal, so that the caller can stop between steps. A second Ctrl-C stops at once."""
    request = StopRequest()
    first = math.inf

    def note(number: int, _frame: object) -> None:
        nonlocal first
        if number == signal.SIGINT and time.monotonic() - first >= DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt
        request.signal = request.signal or number
        first = min(first, time.monotonic())

    with ExitStack() as stack:
        # Only the main thread may set handlers; and a signal that is ignored, as under nohup, stays so.
        if threading.current_thread() is threading.main_thread():
            caught = [number for number in _SIGNALS if signal.getsignal(number) not in (signal.SIG_IGN, None)]
            for number in caught:
                stack.callback(signal.signal, number, signal.signal(number, note))
            stack.enter_context(_announce_signals(caught))
        yield request


@contextmanager
def _announce_signals(signals: Collection[int]) -> Iterator[None]:
    """Print "Stopping" from a thread, because Python runs a signal handler only after MLX returns."""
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
                _warn(f"Stopping after this step.{again}")

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.close(writing)
        listener.join()
        os.close(reading)


MAX_FAILURES = 3  # consecutive skipped steps


def resume_command(run: Run, flags: str = "") -> str:
    if run.record.get("masker"):
        return "call train again, with the same masker and resume=True"
    piped = " (with the same standard input)" if "-" in run.settings.sources else ""
    output = shlex.quote(run.resumed_in or run.settings.output)
    return f"mlx-mlm {run.settings.command} --output {output} --resume{flags}{piped}"


def batches_of(run: Run, paces: Iterator[Pace], stop: int | None) -> Iterator[StepBatch]:
    return step_batches(
        run.objective,
        run.train_rows,
        seed=run.settings.seed,
        batch_size=run.batch_size,
        micro_batch_size=run.plan.micro_batch_size,
        start=run.state.rows,
        stop=stop,
        rank=run.cluster.rank,
        machines=run.cluster.size,
        paces=paces,
    )


class Loop:
    def __init__(self, run: Run, reporters: Sequence[Reporter]) -> None:
        self.run, self.state, self.reporters = run, run.state, reporters
        self.saved = (run.state.step, run.state.latest_step)

    @property
    def finished(self) -> bool:
        return self.state.progress >= 1 or self.state.stale >= (self.run.settings.patience or math.inf)

    def begin(self) -> None:
        """Evaluate before a run's first step, and check that there is time to train."""
        if self.state.step == 0:
            run = self.run
            self.evaluate()
            if run.valid_rows is not None and run.cluster.share(run.timeline.seconds_to_train() <= 0)[0]:
                began = now()  # The evaluation may have stalled.
                self._tally(run.valid_rows)
                run.timeline.evaluated_again(now() - began)
            if run.cluster.is_rank_zero:
                measure_before(run)
                run.timeline.check_time()

    def _tally(self, rows: RowSource) -> Any:
        """This machine's share of an evaluation."""
        run = self.run
        share = slice(run.cluster.rank, None, run.cluster.size)
        with device.training_products(run.stepper.precision.dtype):
            tally = total_over(run.objective, rows, run.plan.micro_batch_size, share)
        device.check_work()
        return tally

    def train(self, request: StopRequest) -> None:
        """Train to the end, which leaves the last step evaluated and saved."""
        run, state, timeline = self.run, self.state, self.run.timeline
        batches = prefetched(batches_of(run, timeline.paces(), timeline.total_rows))
        try:
            with closing(cast(Generator[StepBatch, None, None], batches)):
                self.between_steps(request)
                while not self.finished:
                    timeline.forecast()
                    self.step(batches)
                    self.between_steps(request)
            if not state.updates:
                raise MlxMlmError(run.task.wording.no_targets)
            if state.in_first_phase:
                logger.warning("The run ended in its %s phase. Give it more steps or time.", run.objective.first_phase)
            if state.latest_step != state.step:
                self.evaluate()
            device.release_memory()  # The system's cache of the files can take its place.
            self.save()
        except OtherMachineError:
            self.save_after_failure()
            raise

    def between_steps(self, request: StopRequest) -> None:
        run, state, timeline = self.run, self.state, self.run.timeline
        alarm = divergence.is_suspected(run)
        evaluate = run.corpus.valid is not None and timeline.evaluation_due(run.corpus.valid.tokens, urgent=alarm)
        # Rank 0's clock decides, and a signal to any machine stops them all.
        reports = run.cluster.share([state.progress, state.stride, evaluate, request.signal])
        state.progress, state.stride, evaluate, _ = reports[0]
        if signal := max(report[3] for report in reports):
            self.save()  # An evaluation that is due now is made when the run resumes.
            _warn(f"Stopped and saved at step {state.step:,}. To go on: {resume_command(run)}")
            run.cluster.share(None)  # A launcher ends every machine once one has exited.
            raise exception_for(signal)
        if evaluate:
            self.evaluate()
            diverged = divergence.has_diverged(run)
            if diverged and state.progress < 1:
                self.go_back()
            elif alarm and not diverged:
                state.lowest_loss = state.recent_loss  # so that the same rise asks for no more evaluations
        # Weights that have just given a non-finite loss must not replace good checkpoints.
        if state.best_step == state.step or (timeline.save_due() and not state.failures and not self.finished):
            self.save()

    def go_back(self) -> None:
        run = self.run
        divergence.go_back(run)
        # A run that was stopped at this step saved the diverged weights.
        if run.cluster.is_rank_zero and run.state.step in run.folder.checkpoints.steps():
            run.folder.checkpoints.remove(run.state.step)
            self.saved = (0, 0)

    def step(self, batches: Iterator[StepBatch]) -> None:
        run, state = self.run, self.state
        began = now()
        learning_rate = state.rate_factor * run.timeline.learning_rate()
        batch = next(batches)
        metrics, grad_norm, applied = run.stepper(batch, learning_rate, state)
        seconds = now() - began
        failed = bool(batch.counts) and not applied
        state.step += 1
        state.rows += batch.rows
        state.tokens += batch.tokens
        state.seconds += seconds
        if batch.counts:
            divergence.note_phase(state, first=run.objective.first_phase in batch.counts)
        if applied:
            state.failures = 0
            divergence.note_training_loss(state, metrics["loss"])
        elif failed:
            state.failures += 1
        run.timeline.advance(seconds)
        entry = {"step": state.step, **metrics, "learning_rate": learning_rate, "grad_norm": grad_norm}
        entry |= {"rows": batch.rows, "tokens": state.tokens, "seconds": state.seconds}
        self.report(entry | {"peak_memory": device.peak_memory()} | ({} if applied else {"skipped": True}))
        if not failed:
            return
        what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
        if state.failures >= MAX_FAILURES or (state.progress >= 1 and not state.updates):
            first = state.step - state.failures + 1
            when = f"from step {first} to step {state.step}" if first < state.step else f"at step {first}"
            raise self.diverged(f"The {what} was not finite {when}")
        logger.warning("The %s of step %s is not finite, so the step was skipped.", what, state.step)

    def diverged(self, what: str) -> MlxMlmError:
        low_precision = self.run.settings.dtype != "float32"
        if not self.state.updates:
            advice = "try --dtype float32" if low_precision else "its weights are damaged"
            return MlxMlmError(f"{what}. The model had not been changed yet: {advice}.")
        checkpoints = self.run.folder.checkpoints
        kept = f" Earlier checkpoints are kept in {checkpoints.folder}." if checkpoints.steps() else ""
        advice = "Start again with a lower --learning-rate" + (", or with --dtype float32" if low_precision else "")
        return MlxMlmError(f"{what}, so training stopped.{kept} {advice}.")

    def evaluate(self) -> None:
        run, state, cluster = self.run, self.state, self.run.cluster
        if run.valid_rows is None:
            return
        began = now()
        seconds_choosing = dispatch.seconds_choosing
        tally = self._tally(run.valid_rows)
        run.tallies = cluster.share(tally)
        metrics = run.objective.evaluation(run.tallies)
        if metrics is None:
            logger.warning(run.task.wording.no_evaluation)
            run.valid_rows = None
            return
        if not math.isfinite(metrics["loss"]):
            what = f"The held-out loss at step {state.step}"
            if not run.stepper.in_float16:
                raise self.diverged(f"{what} is not finite")
            run.stepper.fall_back(what)
            self.evaluate()
            return
        # Later evaluations have no kernels to choose.
        assert run.corpus.valid is not None
        run.timeline.evaluated(now() - began - (dispatch.seconds_choosing - seconds_choosing), run.corpus.valid.tokens)
        state.latest, state.latest_step = metrics, state.step
        state.latest_tokens, state.latest_progress = state.tokens, state.progress
        if state.step == 0:
            state.before = metrics
        elif state.in_first_phase:
            state.stale = 0
        elif state.best is None or run.objective.selection_loss(metrics) < run.objective.selection_loss(state.best):
            state.best, state.best_step, state.stale = metrics, state.step, 0
        else:
            state.stale += 1
        self.report({"step": state.step, **{f"eval_{name}": value for name, value in metrics.items()}})

    def save(self) -> None:
        run, state = self.run, self.state
        if not run.cluster.is_rank_zero or self.saved == (state.step, state.latest_step):
            return
        began = now()
        is_new = self.saved[0] != state.step
        state.elapsed = run.timeline.elapsed()
        run.folder.sync_metrics()
        moments, keep = run.stepper.optimizer.state, run.settings.keep_checkpoints
        run.folder.checkpoints.write(run.pretrained, run.objective, moments, state, keep)
        self.saved = (state.step, state.latest_step)
        run.timeline.saved(now() - began if is_new else None)

    @property
    def can_save(self) -> bool:
        """After a failure: whether the weights and moments are those of a complete, finite step."""
        return self.state.step > 0 and not self.state.failures and not self.run.stepper.updating

    def save_after_failure(self) -> None:
        """Save after a failure outside training, such as on another machine or in a callback."""
        if self.run.cluster.is_rank_zero and self.can_save:
            with device.without_gpu():
                self.save()
            _warn(f"Saved at step {self.state.step:,}. To go on: {resume_command(self.run)}")

    def report(self, entry: Record) -> None:
        if self.run.cluster.is_rank_zero:
            self.run.folder.add_metrics(entry)
        try:
            for reporter in self.reporters:
                reporter.report(self.run, entry)
        except Exception as error:
            if not is_gpu_failure(error):  # A GPU failure is saved and explained elsewhere.
                self.save_after_failure()
            raise


@contextmanager
def saving_after_gpu_failure(loop: Loop) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_gpu_failure(error):
            raise
        lines = [explain(error, _memory_advice(loop.run.plan))]
        if loop.run.cluster.is_rank_zero:
            traceback.clear_frames(error.__traceback__)  # They hold the failed step's arrays, and saving needs room.
            lines.append(f"{_try_to_save(loop)}{_checkpoint_status(loop)} To go on: {resume_command(loop.run)}")
        raise MlxMlmError("\n".join(lines)) from error


def _memory_advice(plan: Plan) -> str:
    """How to use less memory. Flags that a resumed run accepts come first."""
    if plan.micro_batch_size > 1:
        return f"add --micro-batch-size {plan.micro_batch_size // 2}"
    if not plan.checkpointing:
        return "add --grad-checkpoint"
    return "start again with a lower --max-seq-length or a smaller model"


def _try_to_save(loop: Loop) -> str:
    """Save if possible. Returns a sentence on why saving failed, or an empty string."""
    if loop.run.stepper.updating:
        return "The weights were being updated, so they were not saved. "
    if loop.can_save:
        try:
            device.release_memory()
            with device.without_gpu():
                loop.save()
        except (RuntimeError, OSError, MemoryError) as error:
            reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(".") or "no memory"
            return f"Saving step {loop.state.step:,} failed too ({reason}). "
    return ""


def _checkpoint_status(loop: Loop) -> str:
    if steps := loop.run.folder.checkpoints.steps():
        return f"The checkpoint of step {steps[0]:,} is kept."
    return "There is no checkpoint yet, so the run will start from the beginning."


DRY_RUN_STEPS = 6
DRY_RUN_SECONDS = 10.0


def estimate(run: Run) -> Estimate:
    """Time a few full-sized steps. They change the weights in memory, but nothing is written."""
    timeline, state = run.timeline, run.state
    if run.cluster.is_rank_zero and state.progress < 1:
        timeline.check_time()
    budget = max(0.0, timeline.seconds_to_train())
    times = list[float]()
    paces = itertools.repeat(Pace(run.batch_size, state.progress))
    for batch in prefetched(itertools.islice(batches_of(run, paces, None), DRY_RUN_STEPS)):
        began = now()
        run.stepper(batch, timeline.learning_rate() if state.progress < 1 else 0.0, state)
        times.append(run.cluster.share(now() - began)[0])
        if len(times) > 1 and sum(times) > DRY_RUN_SECONDS:
            break
    step_seconds = statistics.median(times[1:])  # The first step also compiles.
    if timeline.total_steps is not None:
        steps = timeline.total_steps - state.step
    else:
        steps = max(1, int(budget / step_seconds)) if state.progress < 1 else 0
    return Estimate(steps, step_seconds, steps * step_seconds, device.peak_memory(), run.plan)
