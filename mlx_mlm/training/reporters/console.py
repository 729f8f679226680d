"""A run's progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import functools
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr

from rich import progress as bars
from rich.console import Console as RichConsole
from rich.file_proxy import FileProxy
from rich.table import Column

from mlx_mlm.common.terminal import escaped
from mlx_mlm.common.units import counted, format_duration, format_size
from mlx_mlm.data.unknown import UNKNOWN_SHARE_TO_WARN
from mlx_mlm.inference.evaluate import progress_display
from mlx_mlm.ops import device
from mlx_mlm.training.run import Reporter, Run
from mlx_mlm.training.run_folder import Record

logger = logging.getLogger(__name__)


def describe(run: Run) -> None:
    """Log the model, the data and the length of the run."""
    train, valid, rows, settings = run.corpus.train, run.corpus.valid, run.train_rows, run.settings
    unknown, wording = train.unknown / train.tokens, run.task.wording
    packed = f"; {len(rows):,} rows of {rows.length:,}, {rows.fill:.1%} full" if wording.row == "row" else ""
    logger.info(
        f"Training text: {len(train):,} {wording.text}s, {train.tokens:,} tokens, {unknown:.2%} unknown{packed}."
    )
    if unknown > UNKNOWN_SHARE_TO_WARN:
        logger.warning("Much of this text is outside the model's vocabulary. A model for its language would do better.")
    if valid is not None:
        logger.info(f"Held-out text: {len(valid):,} {wording.text}s, {valid.tokens:,} tokens.")
    total = run.timeline.total_steps
    length = f"{settings.time} of steps" if total is None else counted(total, "step")
    machines = f" and {run.cluster.size - 1} more" if run.cluster.size > 1 else ""
    logger.info(
        f"{settings.origin}: {length} of {counted(run.batch_size, wording.row)}, "
        f"{run.plan.micro_batch_size} at a time, {run.task.describe()}, "
        f"in {run.stepper.precision.dtype} on {device.describe()}{machines}."
    )


class _AboveTheBar(FileProxy):
    """Standard error while the bar is shown. Without an encoding, click would bypass it and write to the buffer."""

    encoding = "utf-8"


class Console(Reporter):
    def __init__(self) -> None:
        self.terminal = RichConsole(file=sys.stderr, markup=False, soft_wrap=True)
        self.bar: bars.Progress | None = None
        self.stack = ExitStack()
        self.losses: deque[float] = deque(maxlen=10)
        self.in_first_phase = False
        self.recent_totals: deque[tuple[int, float]] = deque(maxlen=20)  # tokens and seconds

    def start(self, run: Run) -> None:
        describe(run)
        if run.state.step:
            logger.info("Resuming from step %s.", f"{run.state.step:,}")
        self.recent_totals.append((run.state.tokens, run.state.seconds))
        self.in_first_phase = run.state.in_first_phase
        if sys.stderr.isatty() and self.terminal.is_interactive:
            # On a narrow screen the bar shrinks, and the numbers stay visible.
            bar = bars.BarColumn(bar_width=None, table_column=Column(ratio=1))
            text = bars.TextColumn("{task.description}", markup=False)
            self.bar = self.stack.enter_context(
                bars.Progress(
                    bar,
                    text,
                    console=self.terminal,
                    redirect_stdout=sys.stdout.isatty(),  # what a callback prints
                    expand=True,
                    refresh_per_second=4,
                )
            )
            self.stack.enter_context(redirect_stderr(_AboveTheBar(self.terminal, self.terminal.file)))
            self.bar.add_task(_step(run), total=1)
            self.bar.update(self.bar.task_ids[0], completed=run.state.progress)
            self.stack.callback(progress_display.reset, progress_display.set(self._second_bar))

    def report(self, run: Run, entry: Record) -> None:
        if "eval_loss" in entry:
            figures = (f"{name.removeprefix('eval_')} {value:.4f}" for name, value in entry.items() if name != "step")
            logger.info("Step %s, held out: %s", f"{entry['step']:,}", ", ".join(figures))
            return
        if entry.get("skipped"):
            return
        if self.in_first_phase and not run.state.in_first_phase:
            logger.info("The %s phase ended with step %s.", run.objective.first_phase, f"{run.state.step - 1:,}")
            self.losses.clear()
        self.in_first_phase = run.state.in_first_phase
        self.losses.append(entry["loss"])
        self.recent_totals.append((entry["tokens"], entry["seconds"]))
        tokens, seconds = (now - then for now, then in zip(self.recent_totals[-1], self.recent_totals[0], strict=True))
        line = (
            f"{_step(run)}  loss {sum(self.losses) / len(self.losses):.3f}  "
            f"{tokens / seconds:,.0f} tokens/s  {format_size(entry['peak_memory'])}"
        )
        if (left := run.timeline.seconds_left()) is not None:
            line += f"  {format_duration(left)} left"
        if self.bar:
            self.bar.update(self.bar.task_ids[0], completed=run.state.progress, description=line)
        elif entry["step"] % run.settings.log_every == 0 or len(self.recent_totals) == 2 or run.state.progress >= 1:
            logger.info(line)

    @contextmanager
    def _second_bar(self, description: str, total: float) -> Iterator[Callable[[float], None]]:
        assert self.bar
        task = self.bar.add_task(escaped(description), total=total)
        try:
            yield functools.partial(self.bar.advance, task)
        finally:
            self.bar.remove_task(task)

    def close(self) -> None:
        self.stack.close()


def _step(run: Run) -> str:
    total = f"/{run.timeline.total_steps:,}" if run.timeline.total_steps else ""
    return f"Step {run.state.step:,}{total}"
