"""Reporters receive training events. Each experiment tracker is an extra, and writes to a subfolder of the run."""

import importlib.util
import logging
import os
import secrets
import time
from collections.abc import Callable
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import is_gpu_failure
from mlx_mlm.tasks.settings import RunSettings
from mlx_mlm.training.card import shareable_settings
from mlx_mlm.training.reporters.console import Console
from mlx_mlm.training.reporters.report import Report
from mlx_mlm.training.run import Reporter, Run, TrainResult
from mlx_mlm.training.run_folder import REPORT, Record

logger = logging.getLogger(__name__)


class _Callback(Reporter):
    def __init__(self, function: Callable[[Record], object]) -> None:
        self.function = function

    def report(self, run: Run, entry: Record) -> None:
        self.function(dict(entry))


class _Optional(Reporter):
    """Wraps a reporter whose failure must not stop the run. If it fails, it is turned off with one warning."""

    def __init__(self, name: str, reporter: Reporter) -> None:
        self.name = name
        self.reporter = reporter
        self.failed = False

    def _try(self, method: Callable[..., None], *arguments: object) -> None:
        try:
            method(*arguments)
        except Exception as error:
            if is_gpu_failure(error):  # That is the run's failure, not the reporter's.
                raise
            if not self.failed:
                logger.warning("Reporting to %s failed and has stopped; training continues: %r", self.name, error)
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
    """Call this before any download, so that a missing package is reported at once."""
    # Trackers start first and close last, so that a login prompt or a summary is not mixed with the progress bar.
    trackers = [_Optional(name, kind()) for name, kind in TRACKERS.items() if name in settings.report_to]
    return [*trackers, Console(), _Optional(REPORT, Report()), *([_Callback(callback)] if callback else [])]


def _require(package: str) -> None:
    # A folder of logs called wandb in the working folder is found too, but has no origin.
    found = importlib.util.find_spec(package)
    if found is None or found.origin is None:
        raise MlxMlmError(f"--report-to {package} needs {package}. Install it with: pip install 'mlx-mlm[{package}]'")


def _scalars(entry: Record) -> dict[str, float]:
    """Names such as train/loss and eval/loss, which both trackers group by their first part."""
    group = "eval" if "eval_loss" in entry else "train"
    return {f"{group}/{name.removeprefix('eval_')}": float(value) for name, value in entry.items() if name != "step"}


class TensorBoard(Reporter):
    """Writes events itself: the library's writer has a thread, whose failures cannot all be caught."""

    def __init__(self) -> None:
        _require("tensorboard")
        self.writer: Any = None

    def start(self, run: Run) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run.folder.path / "tensorboard"
        folder.mkdir(exist_ok=True)
        if run.state.step == 0:
            for replaced in folder.glob("events.out.tfevents.*.mlx-mlm"):
                replaced.unlink()
        # TensorBoard reads a folder's files in order of name, as one run.
        self.writer = RecordWriter((folder / f"events.out.tfevents.{time.time():.6f}.mlx-mlm").open("wb"))
        self._write(file_version="brain.Event:2")
        # This makes it discard the steps after the checkpoint, which will be repeated.
        self._write(step=run.state.step + 1 if run.state.step else 0, session_log={"status": "START"})

    def report(self, run: Run, entry: Record) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(entry).items()]
        self._write(step=entry["step"], summary={"value": values})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self.writer.flush()

    def close(self) -> None:
        if self.writer:
            self.writer.close()


class WeightsAndBiases(Reporter):
    def __init__(self) -> None:
        _require("wandb")
        self.tracked: Any = None
        self.exit_code = 1

    def start(self, run: Run) -> None:
        import wandb

        if "wandb" not in run.record:
            run.record["wandb"] = {"id": secrets.token_hex(6), "project": os.environ.get("WANDB_PROJECT", "mlx-mlm")}
            run.folder.write_record(run.record)
        self.tracked = wandb.init(
            id=run.record["wandb"]["id"],
            project=run.record["wandb"]["project"],
            name=os.environ.get("WANDB_NAME") or run.folder.path.resolve().name,
            dir=run.folder.path,
            resume="allow",
            reinit="create_new",  # a run that the caller has open is left alone
            settings=wandb.Settings(console="off"),  # its capture of standard error would break the bar
        )
        self.tracked.config.update(shareable_settings(run), allow_val_change=True)
        # Its own step may only rise, but a resumed run repeats those after its checkpoint.
        self.tracked.define_metric("*", step_metric="step")

    def report(self, run: Run, entry: Record) -> None:
        self.tracked.log({"step": entry["step"], **_scalars(entry)})

    def finish(self, run: Run, result: TrainResult) -> None:
        self.exit_code = 0

    def close(self) -> None:
        if self.tracked:
            self.tracked.finish(exit_code=self.exit_code)


TRACKERS: dict[str, type[Reporter]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}
