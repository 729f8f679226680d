"""``predict --output``: pairs each row of the input with its result."""

import dataclasses
import logging
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import checked_file, writing_file
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import File, Notes, printable
from mlx_mlm.data.writing import PredictionTable
from mlx_mlm.inference.inputs import Texts, file_inputs
from mlx_mlm.inference.settings import TableOutputSettings
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.tasks.base import Finetuning, Result

log = logging.getLogger(__name__)


class _Row(NamedTuple):
    place: str  # for messages
    record: dict[str, Any]
    texts: Any
    source: dict[str, str]  # the added column that names the row's file, if there can be several files


def checked_output(settings: TableOutputSettings) -> Path | None:
    """The file to write, if there is one. Call this before the model is loaded."""
    if not settings.output:
        if settings.overwrite:
            raise MlxMlmError("--overwrite is for the file in --output. Name one, or leave it out.")
        return None
    # A table of predictions has the user's own columns, so only --overwrite can say that it may be replaced.
    path = checked_file(settings.output, reads=settings.data, is_ours=lambda _: True)
    if path.exists() and not settings.overwrite:
        raise MlxMlmError(f"{printable(settings.output)} exists. Give --overwrite to replace it, or another --output.")
    return path


def predict_to_file(
    task: type[Finetuning[Any]],
    pretrained: Pretrained,
    given: list[Texts] | None,
    settings: TableOutputSettings,
    path: Path,
) -> Iterator[Result]:
    """Yield the results in the order of the rows. The file appears only when it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    waiting: deque[_Row] = deque()  # rows that the task has taken, and has no result for yet
    without_text = 0
    with tempfile.TemporaryFile(dir=path.parent) as spool:
        table = PredictionTable(Path(str(settings.output)).suffix, spool)

        def inputs() -> Iterator[Any]:
            for row in _file_rows(task, settings) if given is None else _given_rows(given):
                waiting.append(row._replace(record=table.prepared(row.record, row.place)))
                yield row.texts

        for result in task.predict_in_order(pretrained, inputs(), settings):
            row = waiting.popleft()
            columns = result.columns()
            if not task.has_text(row.texts):
                columns = dict.fromkeys(columns)
                without_text += 1
            table.add(row.record, columns | row.source, row.place)
            yield result
        with writing_file(path) as file:
            added = table.write(file)
    if without_text:
        log.warning("Rows with no text, whose predictions are left empty: %s.", f"{without_text:,}")
    name = printable(str(settings.output))
    log.info("Wrote %s to %s. The new columns are: %s.", counted(table.rows, "row"), name, ", ".join(added) or "none")


def _given_rows(given: list[Texts]) -> Iterator[_Row]:
    for number, texts in enumerate(given, 1):
        yield _Row(f"Text {number}", dict(zip(("text", "text_pair"), texts, strict=False)), texts, {})


def _file_rows(task: type[Finetuning[Any]], settings: TableOutputSettings) -> Iterator[_Row]:
    def read(file: File, notes: Notes) -> Iterator[_Row]:
        source = {"_source": file.name} if file.optional or len(settings.data) > 1 else {}
        for line, record, texts in task.read_inputs(dataclasses.replace(file, every_row=True), notes, settings):
            yield _Row(f"{file.name}, line {line}", record, texts, source)

    return file_inputs(settings, read)
