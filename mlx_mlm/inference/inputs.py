"""The texts that a model is run over, given directly or streamed from files, and the rows that they are packed into."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import Key
from mlx_mlm.data.files import RECORD_CHARACTERS, File, Notes
from mlx_mlm.data.given import listed_texts
from mlx_mlm.data.labelled.columns import Table
from mlx_mlm.data.labelled.examples import Piece, Row
from mlx_mlm.data.labelled.reading import read_files
from mlx_mlm.data.sources import check_sources, held_out_files, open_source
from mlx_mlm.inference.forward import SHORTEST_ROW
from mlx_mlm.inference.masked_text import check_text
from mlx_mlm.inference.settings import InputSettings
from mlx_mlm.ops import device
from mlx_mlm.ops.compiling import compiles, rounded

T = TypeVar("T")
Texts = tuple[str, ...]  # one text, or a pair
CHUNK = 2048  # inputs that are held at once


class Input(NamedTuple):
    """A record of a file, and the part of it that the model reads: its :data:`Texts`, or a task's own form of them."""

    line: int
    record: dict[str, Any]
    texts: Any


def given_texts(texts: Any, settings: InputSettings, *, pairs: bool = True) -> list[Texts] | None:
    """The checked texts, or None if they are to be read from ``settings.data``. A table may give ``pairs``."""
    if (texts is None) == (not settings.data):
        raise MlxMlmError("Give either texts or --data PATH.")
    if texts is None:
        check_sources(settings.data)
        return None
    given = listed_texts(texts, settings.text_field, getattr(settings, "pair_field", None), pairs=pairs)
    found = [each if isinstance(each, tuple) else (each,) for each in given]
    for each in found:
        if len(each) not in (1, 2):
            raise MlxMlmError(f"An input is a text or a pair of texts, and one has {len(each)}.")
        for text in each:
            check_text(text, RECORD_CHARACTERS)
    return found


def file_texts(settings: InputSettings, columns: Callable[[Table], Sequence[Key]]) -> Iterator[Texts]:
    """A text or a pair for every record, even an empty one, so that results line up with the rows."""
    found = file_inputs(settings, lambda file, notes: table_inputs(file, notes, settings, columns))
    return (each.texts for each in found)


def table_inputs(
    file: File, notes: Notes, settings: InputSettings, columns: Callable[[Table], Sequence[Key]]
) -> Iterator[Input]:
    """Every record of a file, with the texts of the ``columns``."""
    if table := Table(file, settings, notes, settings.text_field or "text", plain=True):
        keys = columns(table)
        for line, record in table:
            yield Input(line, record, tuple(table.text(line, record, key) for key in keys))


def file_inputs(settings: InputSettings, read: Callable[[File, Notes], Iterable[T]]) -> Iterator[T]:
    """The results of ``read`` for each file of ``settings.data``. Of a folder with splits, the test split is read."""
    for name in settings.data:
        with open_source(name) as source:
            preferred = () if source.is_pattern else ("test", "valid")
            yield from read_files(*held_out_files(source, preferred), read, "is no text")


def chunks(items: Iterable[T], size: int = CHUNK) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(itertools.islice(remaining, size)), [])


def rows_of(pieces: Sequence[Piece], pad_id: int) -> Iterator[Row]:
    """Pack the pieces in order, into rows that are long enough to keep the device busy."""
    most, first, size = device.inference_tokens(), 0, 0
    for index, piece in enumerate(pieces):
        if size and size + len(piece.ids) > most:
            yield _row(pieces[first:index], pad_id, size)
            first, size = index, 0
        size += len(piece.ids)
    if size:
        yield _row(pieces[first:], pad_id, size)


def _row(pieces: Sequence[Piece], pad_id: int, size: int) -> Row:
    """If passes are compiled, the row length is rounded up. Long rows are most of the work, so they get finer steps."""
    if not compiles():
        return Row.of(pieces, pad_id)
    length = rounded(max(size, SHORTEST_ROW), 4 if 2 * size > device.inference_tokens() else 2)
    longest = rounded(max(2 * SHORTEST_ROW, *(len(piece.ids) for piece in pieces)), 1)
    return Row.of(pieces, pad_id, length, longest)
