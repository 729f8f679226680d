"""Whether a command continues the run that a folder holds."""

import glob
import logging
import os
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import declarations
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.training.methods.base import Method, name_of
from mlx_mlm.training.run_folder import Record
from mlx_mlm.training.settings.memory import MemorySettings
from mlx_mlm.training.settings.reporting import ReportSettings
from mlx_mlm.training.settings.run import LENGTHS, RunSettings
from mlx_mlm.training.state import State

logger = logging.getLogger(__name__)

UNRECORDED = ("resume", "overwrite", "dry_run")  # They are about one command, not about the run.
# Settings that do not change what is learned.
FREE = {
    *UNRECORDED,
    *("output", "eval_every", "save_every", "keep_checkpoints", "patience", "keep_best"),
    *declarations(MemorySettings),
    *declarations(ReportSettings),
}
# These are judged by the content that they lead to, so that files may move.
BY_CONTENT = {"model", "data", "valid_data", *declarations(ReadOptions)}
_PLACES = ("PATH", "FILE", "DIR", "MODEL")  # the metavars of settings that may name something on the disk
_WAY_OUT = "to start again, use --overwrite in place of --resume, or another --output."


def _anchored(source: str) -> str:
    path = os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if source != "-" and os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return str(Path(path).absolute())
    return str(Path(glob.escape(str(Path.cwd())), path)) if any(mark in source for mark in "*?[") else source


def recorded_settings(settings: RunSettings) -> dict[str, Any]:
    """The settings for run.json, with paths that mean the same from any working folder."""
    values = {name: value for name, value in settings.as_dict().items() if name not in UNRECORDED}
    for name, item in declarations(type(settings)).items():
        if item.kind is str and any(word in (item.metavar or "") for word in _PLACES) and values[name] is not None:
            values[name] = [*map(_anchored, values[name])] if item.repeated else _anchored(values[name])
    return values


def learning_settings(settings: RunSettings) -> dict[str, Any]:
    """Those that change what is learned from a given model and data."""
    return {name: value for name, value in settings.as_dict().items() if name not in {*FREE, *BY_CONTENT}}


def _changes(record: Record, settings: RunSettings, names: set[str]) -> list[str]:
    def shown(value: Any) -> str:
        return ", ".join(map(str, value)) if value and isinstance(value, list | tuple) else str(value)

    old, new = recorded_settings(type(settings).build(record["settings"])), recorded_settings(settings)
    return [
        f"{item.flag} was {'not set' if old[name] in (None, (), []) else shown(old[name])} "
        f"and is now {shown(new[name])}"
        for name, item in declarations(type(settings)).items()
        if name in names and old[name] != new[name]
    ]


def check_settings(record: Record, settings: RunSettings, masker: object = None) -> None:
    """Refuse settings that would make this another run."""
    changes = _changes(record, settings, learning_settings(settings).keys() - set(LENGTHS))
    if (was := record.get("masker")) != (now := name_of(masker)):
        changes.append(f"the masker given to train() was {was or 'none'} and is now {now or 'none'}")
    if changes:
        raise MlxMlmError(
            f"The run in {settings.output} had other settings: {'; '.join(changes)}. Go back to those, or {_WAY_OUT}"
        )


def check_model(record: Record, method: Method) -> None:
    """A checkpoint has all the weights, so the base model may be gone; but it may not have become another.

    A run from scratch goes on with the shape and the tokenizer in its checkpoint, and never makes them again.
    """
    settings = method.settings
    was, now = record["settings"]["model"], recorded_settings(settings)["model"]
    same_place = was == now or was == str(Path(now).absolute())
    if same_place and not (now and Path(now).is_dir()):
        return
    if method.starting_model().fingerprint != record["fingerprints"].get("model"):
        change = f"the model in {now} has changed" if same_place else f"--model was {was} and is now {now}"
        raise MlxMlmError(f"The run in {settings.output} began from other weights: {change}. Go back, or {_WAY_OUT}")


def check_companions(record: Record, settings: RunSettings, fingerprints: dict[str, str]) -> None:
    """A teacher, say, is in no checkpoint, and is read again."""
    for name, fingerprint in fingerprints.items():
        if fingerprint != record["fingerprints"].get(name):
            raise MlxMlmError(
                f"The {name}, {getattr(settings, name)}, has changed since the run in {settings.output} began. "
                f"Go back to the same one, or {_WAY_OUT}"
            )


def check_data(record: Record, settings: RunSettings, fingerprint: str) -> None:
    if fingerprint != record["fingerprints"].get("data"):
        sources = ", ".join(filter(None, [*settings.data, *settings.valid_data, getattr(settings, "terms", None)]))
        cause = "; ".join(_changes(record, settings, BY_CONTENT - {"model"}))
        raise MlxMlmError(
            f"The data has changed since the run in {settings.output} began: "
            f"{cause or f'{sources} no longer gives the same documents'}. Go back to the same text, or {_WAY_OUT}"
        )


def change_length(settings: RunSettings, state: State) -> None:
    """Note the run's length; and if it has been extended or cut short, say so."""
    if state.length not in (None, settings.length):
        logger.info(
            "The run's length was %s and is now %s. From here on, the learning rate follows the new schedule.",
            *(state.length, settings.length),
        )
        state.stale, state.latest_progress = 0, state.progress
    state.length = settings.length
