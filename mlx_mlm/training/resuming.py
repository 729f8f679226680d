"""Whether a command continues the run that a folder holds."""

import logging
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import declarations
from mlx_mlm.common.units import parse_duration
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.training.run_folder import Record
from mlx_mlm.training.settings import LENGTHS, TrainSettings
from mlx_mlm.training.settings.memory import MemorySettings
from mlx_mlm.training.settings.reporting import ReportSettings
from mlx_mlm.training.starting_point import may_have_changed, starting_model
from mlx_mlm.training.state import State

logger = logging.getLogger(__name__)

# Settings that do not change what is learned.
FREE = {
    *("output", "resume", "overwrite", "eval_every", "save_every", "keep_checkpoints", "patience", "keep_best"),
    *declarations(MemorySettings),
    *declarations(ReportSettings),
}
# These are judged by the content that they lead to, so that files may move.
BY_CONTENT = {"model", "data", "valid_data", *declarations(ReadOptions)}
_WAY_OUT = "to start again, use --overwrite in place of --resume, or another --output."


def recorded_settings(settings: TrainSettings) -> dict[str, Any]:
    """The settings for run.json, with paths that mean the same from any working folder."""

    def anchored(source: str) -> str:
        path = Path(source).expanduser()
        return str(path.absolute()) if path.exists() or any(mark in source for mark in "*?[") else source

    values = {name: value for name, value in settings.as_dict().items() if name not in ("resume", "overwrite")}
    paths = {name: [anchored(source) for source in values[name]] for name in ("data", "valid_data")}
    return values | paths | {"model": anchored(settings.model), "output": anchored(settings.output)}


def check_settings(record: Record, settings: TrainSettings) -> None:
    """Refuse settings that would make this another run."""
    old, new = TrainSettings.build(record["settings"]).as_dict(), settings.as_dict()
    changes = [
        f"{item.flag} was {'not set' if old[name] in (None, ()) else old[name]} and is now {new[name]}"
        for name, item in declarations(TrainSettings).items()
        if old[name] != new[name] and name not in {*FREE, *BY_CONTENT, *LENGTHS}
    ]
    if changes:
        raise MlxMlmError(
            f"The run in {settings.output} had other settings: {'; '.join(changes)}. Go back to those, or {_WAY_OUT}"
        )


def check_model(record: Record, settings: TrainSettings) -> None:
    """A checkpoint has all the weights, so the base model may be gone; but it may not have become another."""
    was, now = record["settings"]["model"], recorded_settings(settings)["model"]
    if (was != now or may_have_changed(settings)) and starting_model(settings).fingerprint != record["fingerprints"][
        "model"
    ]:
        change = f"--model was {was} and is now {now}" if was != now else f"the model in {now} has changed"
        raise MlxMlmError(f"The run in {settings.output} began from other weights: {change}. Go back, or {_WAY_OUT}")


def check_data(record: Record, settings: TrainSettings, fingerprint: str) -> None:
    if fingerprint != record["fingerprints"]["data"]:
        sources = ", ".join([*settings.data, *settings.valid_data])
        raise MlxMlmError(
            f"The data has changed since the run in {settings.output} began: {sources} no longer gives the same "
            f"documents. Restore the files and the options that read them, or {_WAY_OUT}"
        )


def change_length(record: Record, settings: TrainSettings, state: State) -> None:
    """Let a run be extended or cut short, and say so."""
    if all(record["settings"][name] == getattr(settings, name) for name in LENGTHS):
        return
    now = next((f"--{name} {value}" for name in LENGTHS if (value := getattr(settings, name))), "the default")
    logger.info("The run's length is now %s. The learning rate follows the schedule of that length from here on.", now)
    state.stale, state.latest_progress = 0, 0.0
    if settings.time:
        state.progress = min(1.0, state.elapsed / parse_duration(settings.time))
