"""``inspect``: what a run would see in its data. It calls a run's own readers, and imports no MLX."""

import dataclasses
import functools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.progress import progress
from mlx_mlm.common.settings import PathLike, declarations
from mlx_mlm.data.files import File, Notes, listing, printable
from mlx_mlm.data.labelled.checks import Finding, findings
from mlx_mlm.data.labelled.reading import Item, Reader, Reading, ReadResult, read_training
from mlx_mlm.data.observing import FileReport, Observer, Samples, TextCounts, shortened, spread
from mlx_mlm.data.passages import read_passages
from mlx_mlm.data.sources import Source, check_sources, held_out_files, open_source, training_files
from mlx_mlm.keywords import Unpack
from mlx_mlm.tasks import TASKS, InspectSettings, settings_of
from mlx_mlm.tasks.settings import FinetuneSettings, RunSettings
from mlx_mlm.tasks.train_settings import TrainSettings

TRAINING, HELD_OUT, UNREAD = "training", "held out", "unread"


@dataclass(kw_only=True)
class Inspection:
    """``examples`` counts what would be trained on before any is held out. The other figures describe those examples.

    If a run would refuse the data, ``error`` is its message, and the rest is what was read before that.
    """

    task: str | None
    examples: int = 0
    held_out: int | None = None  # None for plain text that is split by its tokens
    labels: dict[str, int] = field(default_factory=dict)  # how often each class or entity type occurs
    amounts: dict[str, float] = field(default_factory=dict)  # the spread of labels that are numbers
    files: list[FileReport] = field(default_factory=list)
    skipped: dict[str, int] = field(default_factory=dict)  # a count for each reason
    lengths: dict[str, dict[str, float]] = field(default_factory=dict)  # their spread in characters and in words
    duplicates: int = 0
    duplicates_estimated: bool = False
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    samples: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None

    def as_dict(self) -> dict[str, Any]:
        """What ``--json`` prints."""
        return dataclasses.asdict(self) | {"findings": [finding._asdict() for finding in self.findings]}


def inspect(data: PathLike | Sequence[PathLike], **options: Unpack[keywords.Inspect]) -> Inspection:
    """Read ``data`` as ``train`` would, or with ``task`` as ``finetune`` would, and describe it. It needs no model.

    The options are the flags of ``mlx-mlm inspect``, with underscores. Data that a run would refuse raises nothing:
    the result has an ``error``.
    """
    given = dataclasses.asdict(InspectSettings.build({"data": data, **options}))
    task, samples = given.pop("task"), given.pop("samples")
    settings = _run_settings(task, given)
    check_sources([*settings.data, *settings.valid_data])
    inspector = _Inspector(Inspection(task=task), settings, samples)
    with _warnings_in(inspector.result.warnings):
        try:
            if isinstance(settings, FinetuneSettings):
                inspector.read_examples(settings)
            else:
                inspector.read_text()
        except MlxMlmError as error:
            inspector.result.error = str(error)
    return inspector.finished()


def _run_settings(task: str | None, given: dict[str, Any]) -> RunSettings:
    kind = settings_of(task) if task else TrainSettings
    chosen = {name: value for name, value in given.items() if value not in (None, ())}
    if unknown := sorted(chosen.keys() - declarations(kind).keys()):
        problem = f"means nothing to the task {task}. Leave it out" if task else "is for labelled data. Add --task"
        raise MlxMlmError(f"--{unknown[0].replace('_', '-')} {problem}.")
    return kind.build(chosen)


@contextmanager
def _warnings_in(messages: list[str]) -> Iterator[None]:
    class Collector(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            messages.append(record.getMessage())

    logger, handler = logging.getLogger("mlx_mlm"), Collector(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class _Inspector:
    """Fills in ``result`` as the reading goes, so that it is of use after an error too."""

    def __init__(self, result: Inspection, settings: RunSettings, samples: int) -> None:
        self.result, self.settings = result, settings
        self.samples = Samples[dict[str, Any]](samples)
        self.counts = TextCounts()
        self.reports: dict[File, FileReport] = {}  # of the source that is being read
        self.observer: Observer | None = None  # of the files that are being read

    def finished(self) -> Inspection:
        result, counts = self.result, self.counts
        for report in result.files:
            for what, count in report.notes.items():
                if what.startswith("skipped"):
                    result.skipped[what] = result.skipped.get(what, 0) + count
        result.samples = self.samples.chosen()
        result.examples = counts.characters.total()
        result.lengths = {"characters": spread(counts.characters), "words": spread(counts.words)}
        result.duplicates = counts.duplicates
        result.duplicates_estimated = counts.stride > 1
        if result.error and self.observer:
            self.observer.report_first_rows(self.settings.encoding)
        return result

    def _list_files(self, source: Source) -> Source:
        splits = {file: split for split, files in source.splits.items() for file in files}
        self.reports = {file: FileReport(file.name, UNREAD, splits.get(file)) for file in (*source.files, *splits)}
        self.result.files += self.reports.values()
        for kind, paths in source.skipped.items():
            self.result.files += [
                FileReport(printable(str(path)), UNREAD, notes={f"skipped {kind}": 1}) for path in paths
            ]
        return source

    def _observe(self, files: Sequence[File], use: str) -> Observer:
        reports = [self.reports[file] for file in files]
        for report in reports:
            report.use = use
        self.observer = Observer(files, reports)
        return self.observer

    def read_text(self) -> None:
        settings = self.settings
        validate = settings.valid_fraction is None and not settings.valid_data
        for name in settings.data:
            with open_source(name) as source:
                train_files, valid_files = training_files(self._list_files(source), validate=validate)
                self._read_documents(train_files, name, TRAINING)
                if valid_files:
                    self._read_documents(valid_files, f"the validation split of {name}", HELD_OUT)
        for name in settings.valid_data if settings.valid_fraction != 0 else ():
            with open_source(name) as source:
                self._read_documents(*held_out_files(self._list_files(source), ("valid", "test")), HELD_OUT)
        if held_out := [report.examples for report in self.result.files if report.use == HELD_OUT]:
            self.result.held_out = sum(held_out)

    def _read_documents(self, files: Sequence[File], name: str, use: str) -> None:
        observer = self._observe(files, use)
        with progress(f"Reading {printable(name)}", sum(file.stat().st_size for file in files)) as advance:
            for text, file, _, place in read_passages(files, self.settings, observer, advance):
                observer.report.examples += 1
                if use == TRAINING:
                    self.counts.add([text])
                    self.samples.add({"file": file.name, "place": place or None, "texts": [shortened(text)]})
        observer.show(files, name)
        if not any(report.examples for report in observer.reports):
            raise MlxMlmError(f"There is no text in {printable(name)}. Point --data at files that hold some.")

    def read_examples(self, settings: FinetuneSettings) -> None:
        result = self.result
        reading = TASKS[settings.task_name].reading(settings)
        given: list[Item] = []
        observed = dataclasses.replace(
            reading,
            arrange=lambda source: self._list_files(reading.arrange(source)),
            notes_for=self._observe,
            read=functools.partial(_counted_items, reading.read, given),
            read_held_out=functools.partial(_counted_items, reading.read_held_out or reading.read, given),
        )
        try:
            found = read_training(observed, settings.data, settings.valid_data, settings.valid_fraction)
        finally:
            for item in given:
                self.counts.add(item.texts)
                sample = {"file": item.file.name, "line": item.line, "texts": list(map(shortened, item.texts))}
                self.samples.add(sample | {"label": reading.shown(item)})
        result.held_out = len(found.items.valid)
        result.findings = findings(reading, found)
        if settings.data_checks and result.findings and result.findings[0].stops:
            with suppress(MlxMlmError):  # A run stops at the finding, before any fault of the labels.
                self._describe_labels(reading, found)
            raise result.findings[0].error()
        self._describe_labels(reading, found)
        reading.check(found.items)

    def _describe_labels(self, reading: Reading, found: ReadResult) -> None:
        result, given = self.result, found.items.given
        if (labels := reading.labels(given)) and isinstance(labels[0], float):
            result.amounts = spread(Counter(labels))
        result.labels = reading.classes(given)
        if held_out := [item for part in found.parts if part.use == HELD_OUT for item in part.items]:
            result.findings += _unseen_labels(result.labels, reading.classes(given + held_out))


def _unseen_labels(training: dict[str, int], everywhere: dict[str, int]) -> Iterator[Finding]:
    """This is no error here, because a run's starting model may have these labels already."""
    known = {name.casefold() for name in training}
    unseen = {name: count for name, count in everywhere.items() if name.casefold() not in known}
    if unseen:
        names = listing([printable(name, 40) for name in unseen], limit=10)
        message = f"The held-out data has labels that the training data lacks: {names}. Add training examples of them."
        yield Finding("held-out labels that are not trained on", sum(unseen.values()), message)


def _counted_items(read: Reader, given: list[Item], file: File, notes: Notes) -> Iterator[Item]:
    """What ``read`` yields. Each item is counted in its file's report. Those for training are added to ``given``."""
    assert isinstance(notes, Observer)
    for item in read(file, notes):
        notes.report.examples += 1
        if notes.report.use == TRAINING:
            given.append(item)
        yield item
