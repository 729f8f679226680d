"""A run's progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
from collections import deque

from rich import progress as bars
from rich.console import Console as RichConsole

from mlx_mlm.common.units import format_duration, format_size
from mlx_mlm.ops import device
from mlx_mlm.training.objective import describe_masking
from mlx_mlm.training.run import Reporter, Run
from mlx_mlm.training.run_folder import Record

logger = logging.getLogger(__name__)

UNKNOWN_SHARE_TO_WARN = 0.05


def describe(run: Run) -> None:
    """What is about to be trained, on what."""
    train, valid, rows, settings = run.corpus.train, run.corpus.valid, run.train_rows, run.settings
    unknown = train.unknown / train.tokens
    logger.info(
        f"Training text: {len(train):,} documents, {train.tokens:,} tokens, {unknown:.2%} unknown; "
        f"{len(rows):,} rows of {rows.length:,}, {rows.fill:.1%} full."
    )
    if unknown > UNKNOWN_SHARE_TO_WARN:
        logger.warning("Much of this text is outside the model's vocabulary. A model for its language would do better.")
    if valid is not None:
        logger.info(f"Held-out text: {len(valid):,} documents, {valid.tokens:,} tokens.")
    total = run.timeline.total_steps
    length = f"{settings.time} of steps" if total is None else f"{total:,} steps"
    machines = f" and {run.cluster.size - 1} more" if run.cluster.size > 1 else ""
    logger.info(
        f"{settings.origin}: {length} of {run.batch_size} rows, {run.plan.micro_batch_size} at a time, "
        f"{describe_masking(settings)}, in {settings.dtype} on {device.describe()}{machines}."
    )


class Console(Reporter):
    def __init__(self) -> None:
        self.bar: bars.Progress | None = None
        self.losses: deque[float] = deque(maxlen=10)
        self.marks: deque[tuple[int, float]] = deque(maxlen=20)  # tokens and seconds

    def start(self, run: Run) -> None:
        describe(run)
        if run.state.step:
            logger.info("Resuming from step %s.", f"{run.state.step:,}")
        self.marks.append((run.state.tokens, run.state.seconds))

    def report(self, run: Run, entry: Record) -> None:
        if "eval_loss" in entry:
            figures = (f"{name.removeprefix('eval_')} {value:.4f}" for name, value in entry.items() if name != "step")
            logger.info("Step %s, held out: %s", f"{entry['step']:,}", ", ".join(figures))
            return
        if entry.get("skipped"):
            return
        self.losses.append(entry["loss"])
        self.marks.append((entry["tokens"], entry["seconds"]))
        tokens, seconds = (now - then for now, then in zip(self.marks[-1], self.marks[0], strict=True))
        total = f"/{run.timeline.total_steps:,}" if run.timeline.total_steps else ""
        line = (
            f"Step {entry['step']:,}{total}  loss {sum(self.losses) / len(self.losses):.3f}  "
            f"{tokens / seconds:,.0f} tokens/s  {format_size(entry['peak_memory'])}  "
            f"{format_duration(run.timeline.seconds_left())} left"
        )
        if sys.stderr.isatty():
            self._draw(line, run.state.progress)
        elif entry["step"] % run.settings.log_every == 0 or len(self.marks) == 2 or run.state.progress >= 1:
            logger.info(line)

    def _draw(self, line: str, progress: float) -> None:
        if self.bar is None:
            columns = (bars.BarColumn(bar_width=None), bars.TextColumn("{task.description}", markup=False))
            self.bar = bars.Progress(*columns, console=RichConsole(stderr=True), redirect_stdout=False, expand=True)
            self.bar.add_task(line, total=1)
            self.bar.start()
        self.bar.update(self.bar.task_ids[0], completed=progress, description=line)

    def close(self) -> None:
        if self.bar:
            self.bar.stop()
