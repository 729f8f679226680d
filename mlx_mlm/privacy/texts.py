"""The run that a model came from, and the training and held-out texts that an audit reads."""

import dataclasses
import itertools
import logging
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import expanded
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import declarations
from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts
from mlx_mlm.data.sources import STDIN, check_sources, held_out_files, open_source, training_files
from mlx_mlm.data.store import text_hashes
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.privacy.settings import AuditSettings
from mlx_mlm.tasks import task_for
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.run_folder import Record, RunFolder

logger = logging.getLogger(__name__)

# These force a format on every file, so they would garble files of another kind.
_FORMAT_OPTIONS = ("format", "delimiter", "header", "sheet")


class RecordedRun(NamedTuple):
    settings: TrainSettings
    record: Record


def run_of(model: str) -> RecordedRun | None:
    """The ``train`` run whose result, or one of whose checkpoints, is in the folder ``model``."""
    folder = expanded(model)
    if not folder.is_dir():
        return None
    if folder.resolve().parent.name == "checkpoints" and folder.resolve().name.startswith("step-"):
        folder = folder.resolve().parent.parent
    try:
        record = RunFolder(folder).read_record()
        if record and record.get("command", "train") == "train":
            return RecordedRun(TrainSettings.build(record["settings"]), record)
    except MlxMlmError:
        logger.warning("The run.json in %s cannot be read, so the run's own settings are not used.", folder)
    return None


def with_run_defaults(settings: AuditSettings, run: RecordedRun) -> AuditSettings:
    """``settings``, with the run's data and each of its reading options where none is given."""
    if not settings.data and not _exist(run.settings.data):
        raise MlxMlmError(f"The run's text, {', '.join(run.settings.data)}, cannot be read again. Name it with --data.")
    settings = dataclasses.replace(settings, data=settings.data or run.settings.data)
    not_applied = []
    for name, declaration in declarations(ReadOptions).items():
        value = getattr(run.settings, name)
        if value == declaration.default:
            continue
        can_apply = name not in _FORMAT_OPTIONS or _are_alike(settings.data, run.settings.data)
        if can_apply and getattr(settings, name) == declaration.default:
            with suppress(MlxMlmError):  # It may contradict an option that was given.
                settings = dataclasses.replace(settings, **{name: value})
        if getattr(settings, name) != value:
            not_applied.append(_as_flag(name, value))
    if not_applied:
        logger.warning(
            "The run read its text with %s, and this audit does not. It may miss text that was trained on.",
            " ".join(not_applied),
        )
    return settings


def _as_flag(name: str, value: str | bool) -> str:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{flag}" if value else f"--no-{flag}"
    return f"--{flag} {shlex.quote(printable(value))}"


def _are_alike(sources: Sequence[str], run_sources: Sequence[str]) -> bool:
    """Whether ``sources`` have only the kinds of file that the run read."""
    known: set[str] = set()
    for source in run_sources:
        known |= _suffixes(source)
    return all(_suffixes(source) <= known for source in sources)


def _suffixes(source: str) -> set[str]:
    if not expanded(source).is_dir():
        return {File(Path(source), source).suffix}
    with suppress(MlxMlmError), open_source(source) as folder:
        return {file.suffix for file in folder.files}
    return set()


def _exist(sources: Sequence[str]) -> bool:
    if STDIN in sources:
        return False
    with suppress(MlxMlmError):
        check_sources(sources)
        return True
    return False


def _held_out_hashes(settings: AuditSettings, run: RecordedRun, model: Pretrained) -> np.ndarray | None:
    """Those of the documents that the run held out, if splitting ``--data`` again gives just what it trained on."""
    if not _exist([*settings.data, *run.settings.valid_data]):
        return None
    reading = {name: getattr(settings, name) for name in declarations(ReadOptions)}
    try:
        task = task_for(dataclasses.replace(run.settings, data=settings.data, **reading))
        task.resume_state |= run.record.get("method", {})
        corpus = task.read(model)
    except MlxMlmError:  # Any error that matters to the audit is met again when it reads the text.
        return None
    if not isinstance(corpus, Corpus) or corpus.fingerprint != run.record["fingerprints"].get("data"):
        if settings.data == run.settings.data:
            logger.info(
                "The run's text has changed or is read in another way, so the part that it held out is unknown."
            )
        else:
            logger.info("--data is not the very text that the run read, so the part that it held out is unknown.")
        return None
    return None if corpus.valid is None else corpus.valid.hashes


class _Part(NamedTuple):
    name: str
    files: list[File]
    held_out: bool | np.ndarray  # for all its documents, or for each


class Texts:
    """The documents of an audit, which can be read many times until ``stack`` is closed."""

    def __init__(self, settings: AuditSettings, run: RecordedRun | None, model: Pretrained, stack: ExitStack) -> None:
        self._settings = settings
        self._parts: list[_Part] = []
        self._has_shown_notes = False
        hashes = _held_out_hashes(settings, run, model) if run else None
        for name in settings.data:
            files, valid_files = training_files(stack.enter_context(open_source(name)), validate=True, notices=False)
            held_out: bool | np.ndarray = False
            if hashes is not None:
                found = text_hashes(read_texts(files, settings, Notes()), model.tokenizer)
                held_out = np.isin(np.fromiter(found, np.uint64), hashes)
            self._parts.append(_Part(name, files, held_out))
            if valid_files:
                self._parts.append(_Part(name, valid_files, held_out=True))
        valid_data = settings.valid_data
        if run and not valid_data and run.settings.valid_data and _exist(run.settings.valid_data):
            valid_data = run.settings.valid_data
        for name in valid_data:
            files, name = held_out_files(stack.enter_context(open_source(name)), ("valid", "test"))
            self._parts.append(_Part(name, files, held_out=True))

    def plain(self) -> Iterator[str]:
        for part in self._parts:
            yield from read_texts(part.files, self._settings, Notes())

    def read(self) -> Iterator[tuple[str, bool]]:
        """Each document, and whether it was held out."""
        for name, files, held_out in self._parts:
            notes, is_empty = Notes(), True
            flags = itertools.repeat(held_out) if isinstance(held_out, bool) else map(bool, held_out)
            with progress(f"Reading {name}", sum(file.stat().st_size for file in files)) as advance:
                for document in zip(read_texts(files, self._settings, notes, advance), flags, strict=False):
                    is_empty = False
                    yield document
            if not self._has_shown_notes and isinstance(held_out, bool):  # Splitting again showed the others.
                notes.show(files, name)
            if is_empty:
                raise MlxMlmError(f"There is no text in {name}. Name files that hold some.")
        self._has_shown_notes = True
