"""The one training loop."""

import logging
import math
import shlex
import time
from collections.abc import Sequence

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.prefetch import prefetched
from mlx_mlm.common.units import format_duration
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.ops import device
from mlx_mlm.training.batches import StepBatch, step_batches
from mlx_mlm.training.interrupts import deferred_stop, stop_for
from mlx_mlm.training.run import Reporter, Run
from mlx_mlm.training.run_folder import Record

logger = logging.getLogger(__name__)

MOST_FAILURES = 3  # skipped steps in a row


def resume_command(run: Run) -> str:
    piped = " (with the same standard input)" if "-" in (*run.settings.data, *run.settings.valid_data) else ""
    return f"mlx-mlm train --output {shlex.quote(run.settings.output)} --resume{piped}"


class Loop:
    def __init__(self, run: Run, reporters: Sequence[Reporter]) -> None:
        self.run, self.state, self.reporters = run, run.state, reporters
        self.saved = (run.state.step, run.state.latest_step)

    @property
    def out_of_patience(self) -> bool:
        return self.state.stale >= (self.run.settings.patience or math.inf)

    @property
    def finished(self) -> bool:
        return self.state.progress >= 1 or self.out_of_patience

    def train(self) -> None:
        """Train to the end, which leaves the last step evaluated and saved."""
        run, state, cluster, timeline = self.run, self.state, self.run.cluster, self.run.timeline
        if state.step == 0:
            self.evaluate()
            if cluster.share(timeline.seconds_to_train() <= 0)[0]:
                raise MlxMlmError(
                    f"--time {run.settings.time} leaves no time to train: {format_duration(timeline.elapsed())} are "
                    "gone, and evaluating and saving are still to come. Allow more."
                )
        batches = step_batches(
            run.objective,
            run.train_rows,
            seed=run.settings.seed,
            batch_size=run.batch_size,
            micro_batch_size=run.plan.micro_batch_size,
            start=state.rows,
            stop=timeline.total_rows,
            rank=cluster.rank,
            machines=cluster.size,
        )
        coming = prefetched(batches)
        with deferred_stop() as request:
            while not self.finished:
                self.step(next(coming))
                # The leader's clock decides, and a signal to any machine stops them all.
                views = cluster.share([state.progress, state.stride, timeline.save_due(), request.signal])
                state.progress, state.stride, save_due, _ = views[0]
                signal = max(view[3] for view in views)
                if run.corpus.valid is not None and timeline.evaluation_due(run.corpus.valid.tokens):
                    self.evaluate()
                # Weights that have just given a non-finite loss must not push good checkpoints out.
                if (save_due and not state.failures) or signal or state.best_step == state.step:
                    self.save()
                if signal:
                    logger.warning("Stopped and saved at step %s. To go on: %s", state.step, resume_command(run))
                    raise stop_for(signal)
            if state.latest_step != state.step:
                self.evaluate()
            self.save()

    def step(self, batch: StepBatch) -> None:
        run, state = self.run, self.state
        began, learning_rate = time.monotonic(), run.timeline.learning_rate()
        metrics, grad_norm, applied = run.stepper(batch, learning_rate, state)
        seconds = time.monotonic() - began
        state.step += 1
        state.rows += batch.rows
        state.tokens += batch.tokens
        state.seconds += seconds
        state.failures = 0 if applied else state.failures + 1
        run.timeline.advance(seconds)
        entry = {"step": state.step, **metrics, "learning_rate": learning_rate, "grad_norm": grad_norm}
        entry |= {"tokens": state.tokens, "seconds": state.seconds, "peak_memory": device.peak_memory()}
        self.report(entry if applied else entry | {"skipped": True})
        if applied:
            return
        what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
        if state.failures >= MOST_FAILURES or (state.progress >= 1 and not state.updates):
            raise self.diverged(
                f"The {what} has not been finite from step {state.step - state.failures + 1} to step {state.step}"
            )
        logger.warning("The %s of step %s is not finite, so the step was skipped.", what, state.step)

    def diverged(self, what: str) -> MlxMlmError:
        if not self.state.updates:
            advice = "try --dtype float32" if self.run.settings.dtype != "float32" else "its weights are damaged"
            return MlxMlmError(f"{what}. The model had not been changed yet: {advice}.")
        advice = "Lower --learning-rate" + (", or try --dtype float32" if self.run.settings.dtype != "float32" else "")
        return MlxMlmError(f"{what}, so training stopped. Earlier checkpoints are kept. {advice}.")

    def evaluate(self) -> None:
        run, state, cluster = self.run, self.state, self.run.cluster
        if run.valid_rows is None:
            return
        began, share = time.monotonic(), slice(cluster.rank, None, cluster.size)
        sums, counts = map(cluster.total, total_over(run.objective, run.valid_rows, run.plan.micro_batch_size, share))
        if not any(counts.values()):
            logger.warning("The held-out text is too short for any of it to be masked, so there is no evaluation.")
            run.valid_rows = None
            return
        metrics = run.objective.metrics(sums, counts)
        if not math.isfinite(metrics["loss"]):
            raise self.diverged(f"The held-out loss at step {state.step} is not finite")
        state.evaluation_seconds = time.monotonic() - began
        state.latest, state.latest_step = metrics, state.step
        state.latest_tokens, state.latest_progress = state.tokens, state.progress
        if state.step == 0:
            state.before = metrics
        elif state.best is None or metrics["loss"] < state.best["loss"]:
            state.best, state.best_step, state.stale = metrics, state.step, 0
        else:
            state.stale += 1
        self.report({"step": state.step, **{f"eval_{name}": value for name, value in metrics.items()}})

    def save(self) -> None:
        run, state = self.run, self.state
        if not run.cluster.leads or self.saved == (state.step, state.latest_step):
            return
        began, state.elapsed = time.monotonic(), run.timeline.elapsed()
        run.folder.sync_metrics()
        run.folder.checkpoints.write(run.pretrained, run.stepper.optimizer.state, state, run.settings.keep_checkpoints)
        self.saved, state.save_seconds = (state.step, state.latest_step), time.monotonic() - began
        run.timeline.saved()

    def report(self, entry: Record) -> None:
        if self.run.cluster.leads:
            self.run.folder.add_metrics(entry)
        for reporter in self.reporters:
            reporter.report(self.run, entry)
