"""Everything that hears how a run goes."""

from collections.abc import Callable

from mlx_mlm.training.reporters.console import Console
from mlx_mlm.training.run import Reporter, Run
from mlx_mlm.training.run_folder import Record
from mlx_mlm.training.settings import TrainSettings


class _Callback(Reporter):
    def __init__(self, function: Callable[[Record], object]) -> None:
        self.function = function

    def report(self, run: Run, entry: Record) -> None:
        self.function(dict(entry))


def make_reporters(settings: TrainSettings, callback: Callable[[Record], object] | None) -> list[Reporter]:
    """Made before any download, so that a reporter which cannot work says so at once."""
    return [Console(), *([_Callback(callback)] if callback else [])]
