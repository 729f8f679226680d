"""Keeps report.html up to date."""

import logging
import time

from mlx_mlm.common.files import write_text
from mlx_mlm.data.documents import Documents
from mlx_mlm.training.reporters.examples import choose_examples, fill_examples
from mlx_mlm.training.reporters.history import History
from mlx_mlm.training.reporters.page import View, page
from mlx_mlm.training.run import Reporter, Run, TrainResult
from mlx_mlm.training.run_folder import REPORT, Record

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_WRITES = 10.0
SHARE_OF_TIME = 0.01  # the most that is spent on the page, however slow the model or the disk


class Report(Reporter):
    def __init__(self) -> None:
        self.view: View | None = None
        self.due = 0.0

    def start(self, run: Run) -> None:
        self.view = view = View(run, History())
        for entry in run.folder.read_metrics():
            view.history.add(entry)
        self._take_examples(view)
        self._fill(view, run.state.step)
        self._write(view, time.monotonic())  # What is done only once must not put the next write off.

    def _take_examples(self, view: View) -> None:
        run, wanted = view.run, view.run.settings.report_examples
        # Only now is the starting model at hand, so its fills are kept for whoever resumes.
        if run.state.step == 0 and run.task.fills_masks and isinstance(run.corpus.valid, Documents) and wanted:
            examples = choose_examples(run.corpus.valid, run.pretrained.tokenizer, wanted, run.train_rows.length)
            run.record["examples"] = {"sentences": examples, "before": fill_examples(examples, run.pretrained)}
            run.folder.write_record(run.record)
        if kept := run.record.get("examples"):
            view.examples, view.before = kept["sentences"][:wanted], kept["before"][:wanted]

    def report(self, run: Run, entry: Record) -> None:
        assert self.view
        self.view.history.add(entry)
        if run.state.step == 0 and run.state.bfloat16_from is not None:  # The first fills overflowed too.
            self._take_examples(self.view)
        if (now := time.monotonic()) >= self.due and run.state.progress < 1:
            self._fill(self.view, run.state.step)
            self._write(self.view, now)

    def finish(self, run: Run, result: TrainResult) -> None:
        assert self.view
        self.view.result = result
        self._fill(self.view, result.result_step)

    def close(self) -> None:
        """After a failure the model may be half updated, so the last fills stand."""
        if self.view:
            self.view.running = False
            self._write(self.view, time.monotonic())

    def _fill(self, view: View, step: int) -> None:
        if step and view.examples:
            view.run.objective.write_back_weights()
            view.after, view.after_step = fill_examples(view.examples, view.run.pretrained), step

    def _write(self, view: View, began: float) -> None:
        try:
            write_text(view.run.folder.path / REPORT, page(view))
        except OSError as error:
            logger.warning("%s could not be brought up to date: %s.", REPORT, error.strerror or error)
        now = time.monotonic()
        self.due = now + max(SECONDS_BETWEEN_WRITES, (now - began) / SHARE_OF_TIME)
