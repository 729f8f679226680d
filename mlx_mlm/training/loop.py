"""The one training loop."""

import logging
import math
import shlex
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import cast

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import is_gpu_failure
from mlx_mlm.common.prefetch import prefetched
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.ops import device
from mlx_mlm.training.batches import Pace, StepBatch, step_batches
from mlx_mlm.training.cluster import OtherMachineError
from mlx_mlm.training.interrupts import StopRequest, say, stop_for
from mlx_mlm.training.run import Reporter, Run
from mlx_mlm.training.run_folder import Record
from mlx_mlm.training.timeline import now

logger = logging.getLogger(__name__)

MOST_FAILURES = 3  # skipped steps in a row


def resume_command(run: Run, flags: str = "") -> str:
    if run.record.get("masker"):
        return "call train again, with the same masker and resume=True"
    piped = " (with the same standard input)" if "-" in (*run.settings.data, *run.settings.valid_data) else ""
    return f"mlx-mlm {run.settings.command} --output {shlex.quote(run.settings.output)} --resume{flags}{piped}"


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
        """What comes before a run's first step. There is nothing to save yet."""
        if self.state.step == 0:
            self.evaluate()
            if self.run.cluster.leads:
                self.run.timeline.check_time()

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
                raise MlxMlmError("No step had a token to predict. Give more text, or raise --mask-rate.")
            if state.latest_step != state.step:
                self.evaluate()
            self.save()
        except OtherMachineError:
            self.rescue()
            raise

    def between_steps(self, request: StopRequest) -> None:
        run, state, timeline = self.run, self.state, self.run.timeline
        evaluate = run.corpus.valid is not None and timeline.evaluation_due(run.corpus.valid.tokens)
        # The leader's clock decides, and a signal to any machine stops them all.
        views = run.cluster.share([state.progress, state.stride, evaluate, request.signal])
        state.progress, state.stride, evaluate, _ = views[0]
        if signal := max(view[3] for view in views):
            self.save()  # An evaluation that is due now is made when the run resumes.
            say(f"Stopped and saved at step {state.step:,}. To go on: {resume_command(run)}")
            run.cluster.share(None)  # A launcher ends every machine once one has exited.
            raise stop_for(signal)
        if evaluate:
            self.evaluate()
        # Weights that have just given a non-finite loss must not push good checkpoints out.
        if state.best_step == state.step or (timeline.save_due() and not state.failures and not self.finished):
            self.save()

    def step(self, batches: Iterator[StepBatch]) -> None:
        run, state = self.run, self.state
        began, learning_rate, batch = now(), run.timeline.learning_rate(), next(batches)
        metrics, grad_norm, applied = run.stepper(batch, learning_rate, state)
        seconds, failed = now() - began, bool(batch.counts) and not applied
        state.step += 1
        state.rows += batch.rows
        state.tokens += batch.tokens
        state.seconds += seconds
        state.failures = 0 if applied else state.failures + failed
        run.timeline.advance(seconds)
        entry = {"step": state.step, **metrics, "learning_rate": learning_rate, "grad_norm": grad_norm}
        entry |= {"rows": batch.rows, "tokens": state.tokens, "seconds": state.seconds}
        self.report(entry | {"peak_memory": device.peak_memory()} | ({} if applied else {"skipped": True}))
        if not failed:
            return
        what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
        if state.failures >= MOST_FAILURES or (state.progress >= 1 and not state.updates):
            first = state.step - state.failures + 1
            when = f"from step {first} to step {state.step}" if first < state.step else f"at step {first}"
            raise self.diverged(f"The {what} was not finite {when}")
        logger.warning("The %s of step %s is not finite, so the step was skipped.", what, state.step)

    def diverged(self, what: str) -> MlxMlmError:
        narrow = self.run.settings.dtype != "float32"
        if not self.state.updates:
            advice = "try --dtype float32" if narrow else "its weights are damaged"
            return MlxMlmError(f"{what}. The model had not been changed yet: {advice}.")
        checkpoints = self.run.folder.checkpoints
        kept = f" Earlier checkpoints are kept in {checkpoints.folder}." if checkpoints.steps() else ""
        advice = "Start again with a lower --learning-rate" + (", or with --dtype float32" if narrow else "")
        return MlxMlmError(f"{what}, so training stopped.{kept} {advice}.")

    def evaluate(self) -> None:
        run, state, cluster = self.run, self.state, self.run.cluster
        if run.valid_rows is None:
            return
        began, share = now(), slice(cluster.rank, None, cluster.size)
        own = total_over(run.objective, run.valid_rows, run.plan.micro_batch_size, share)
        device.check_work()
        metrics = run.objective.evaluation(cluster.share(own))
        if metrics is None:
            logger.warning("The held-out text is too short for any of it to be masked, so there is no evaluation.")
            run.valid_rows = None
            return
        if not math.isfinite(metrics["loss"]):
            what = f"The held-out loss at step {state.step}"
            if not run.stepper.in_float16:
                raise self.diverged(f"{what} is not finite")
            run.stepper.fall_back(what)
            self.evaluate()
            return
        state.evaluation_seconds = now() - began
        state.latest, state.latest_step = metrics, state.step
        state.latest_tokens, state.latest_progress = state.tokens, state.progress
        if state.step == 0:
            state.before = metrics
        elif state.best is None or run.objective.badness(metrics) < run.objective.badness(state.best):
            state.best, state.best_step, state.stale = metrics, state.step, 0
        else:
            state.stale += 1
        self.report({"step": state.step, **{f"eval_{name}": value for name, value in metrics.items()}})

    def save(self) -> None:
        run, state = self.run, self.state
        if not run.cluster.leads or self.saved == (state.step, state.latest_step):
            return
        began, is_new, state.elapsed = now(), self.saved[0] != state.step, run.timeline.elapsed()
        run.folder.sync_metrics()
        moments, keep = run.stepper.optimizer.state, run.settings.keep_checkpoints
        run.folder.checkpoints.write(run.pretrained, run.objective, moments, state, keep)
        self.saved = (state.step, state.latest_step)
        if is_new:
            state.save_seconds = now() - began
        run.timeline.saved()

    @property
    def worth_saving(self) -> bool:
        """After a failure: whether the weights and moments are those of a whole, sound step."""
        return self.state.step > 0 and not self.state.failures and not self.run.stepper.updating

    def rescue(self) -> None:
        """Save after a failure that was not the run's own."""
        if self.run.cluster.leads and self.worth_saving:
            with device.without_gpu():
                self.save()
            say(f"Saved at step {self.state.step:,}. To go on: {resume_command(self.run)}")

    def report(self, entry: Record) -> None:
        if self.run.cluster.leads:
            self.run.folder.add_metrics(entry)
        try:
            for reporter in self.reporters:
                reporter.report(self.run, entry)
        except Exception as error:
            if not is_gpu_failure(error):  # That gets a rescue and a message of its own.
                self.rescue()
            raise
