"""Everything that hears how a run goes."""

import logging
from collections.abc import Callable

from mlx_mlm.common.failures import is_gpu_failure
from mlx_mlm.tasks.settings import RunSettings
from mlx_mlm.training.reporters.console import Console
from mlx_mlm.training.reporters.report import Report
from mlx_mlm.training.reporters.trackers import TRACKERS
from mlx_mlm.training.run import Reporter, Run, TrainResult
from mlx_mlm.training.run_folder import REPORT, Record

logger = logging.getLogger(__name__)


class _Callback(Reporter):
    def __init__(self, function: Callable[[Record], object]) -> None:
        self.function = function

    def report(self, run: Run, entry: Record) -> None:
        self.function(dict(entry))


class _Dispensable(Reporter):
    """A reporter that is not worth a run: when it fails it is dropped, with one warning."""

    def __init__(self, name: str, reporter: Reporter) -> None:
        self.name, self.reporter, self.failed = name, reporter, False

    def _try(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except Exception as error:
            if is_gpu_failure(error):  # That is the run's failure, not the reporter's.
                raise
            if not self.failed:
                logger.warning("Reporting to %s failed and has stopped; the run is unharmed: %r", self.name, error)
            self.failed = True

    def start(self, run: Run) -> None:
        self._try(self.reporter.start, run)

    def report(self, run: Run, entry: Record) -> None:
        if not self.failed:
            self._try(self.reporter.report, run, entry)

    def finish(self, run: Run, result: TrainResult) -> None:
        if not self.failed:
            self._try(self.reporter.finish, run, result)

    def close(self) -> None:
        self._try(self.reporter.close)


def make_reporters(settings: RunSettings, callback: Callable[[Record], object] | None) -> list[Reporter]:
    """Made before any download, so that a reporter which cannot work says so at once."""
    # Trackers start first and close last, so that a login prompt or a summary never meets the bar.
    trackers = [_Dispensable(name, kind()) for name, kind in TRACKERS.items() if name in settings.report_to]
    return [*trackers, Console(), _Dispensable(REPORT, Report()), *([_Callback(callback)] if callback else [])]
