"""Readers of JSON, JSON Lines, Parquet and Arrow files."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import (
    NESTING,
    RECORD_CHARACTERS,
    File,
    Notes,
    Record,
    check_expansion,
    printable,
    require,
    too_long,
)
from mlx_mlm.data.headers import Column, has_column
from mlx_mlm.data.json_layouts import array_records, object_records
from mlx_mlm.data.options import ReadOptions

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_BATCH_ROWS = 256
_PARQUET, _ARROW_FILE, _ARROW_STREAM = b"PAR1\x15", b"ARROW1\0\0", b"\xff\xff\xff\xff"

_OPENS_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_OPENS_STRINGS = re.compile(r'\s*\[\s*"([^"\\\n]|\\.){0,10000}"\s*(,\s*"|\]\s*\Z)')
_BETWEEN = re.compile(r"[\s,]*")
_COMMENT = re.compile(r"(//|#|```).*")
# Not strict: allow control characters, such as a tab, inside strings.
_DECODER = json.JSONDecoder(strict=False)


def looks_like_json(head: str) -> bool:
    """Recognise JSON with another suffix, such as JSON Lines called ``train.txt``."""
    sample = [line for line in head.split("\n", 20)[:20] if line.strip()]
    mostly = sum(bool(_OPENS_OBJECT.match(line)) for line in sample) > len(sample) / 2
    return mostly or bool(_OPENS_OBJECT.match(head) or _OPENS_STRINGS.match(head))


def read_json(
    file: File, blocks: Iterable[str], options: ReadOptions, notes: Notes, column: Column, *, rows: bool
) -> Iterator[Record]:
    """The records of a file that may be one object or array. With ``rows``, an array of rows is a table."""
    values = read_json_lines(file, blocks, notes)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and isinstance(first[0][1], dict):
        line, only = first[0]
        return ((line, record) for record in object_records(file, only, options, notes, column))
    values = itertools.chain(first, values)
    return array_records(file, values, column) if rows else values


def read_json_lines(file: File, blocks: Iterable[str], notes: Notes) -> Iterator[Record]:
    """Top-level values with their lines. An array gives its items, so it need not fit in memory."""
    blocks = iter(blocks)
    buffer = ""
    position = 0
    line = 1
    array_line = 0  # the line on which the current array starts, or 0

    def refill() -> bool:
        """Read until the unparsed text has doubled, so that a long record is parsed only a few times."""
        nonlocal buffer, position
        parts = [buffer[position:]]
        size = len(parts[0])
        if size > RECORD_CHARACTERS:
            raise too_long(file, line)
        for block in blocks:
            parts.append(block)
            size += len(block)
            if size > min(2 * len(parts[0]), RECORD_CHARACTERS):
                break
        buffer = "".join(parts)
        position = 0
        return len(parts) > 1

    while position < len(buffer) or refill():
        if (gap := _BETWEEN.match(buffer, position)) and gap.end() > position:
            line += gap.group().count("\n")
            position = gap.end()
        elif comment := _COMMENT.match(buffer, position):
            if comment.end() < len(buffer) or not refill():
                notes.add("skipped comment lines", line=line)
                position += len(comment.group())
        elif buffer[position] == ("]" if array_line else "["):
            array_line = 0 if array_line else line
            position += 1
        else:
            try:
                value, end = _DECODER.raw_decode(buffer, position)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                if cut_short and refill():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting").lower()
                if later := buffer.count("\n", position, error.pos):
                    cause += f", on line {line + later}"
                raise file.error(line, f"this record is not valid JSON ({cause}). Correct or remove it.") from None
            except ValueError:
                raise file.error(line, "this record holds a number too long to read. Correct or remove it.") from None
            except RecursionError:
                raise _too_deep(file, line) from None
            brackets = buffer.count("{", position, end) + buffer.count("[", position, end)
            if brackets > NESTING and _depth(value) > NESTING:
                raise _too_deep(file, line)
            yield line, value
            line += buffer.count("\n", position, end)
            position = end
    if array_line:
        raise file.error(
            array_line, "the array that opens here never closes, so the file is cut short. Get a complete copy."
        )


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth


def _too_deep(file: File, line: int) -> Exception:
    return file.error(line, f"this record is nested deeper than the limit of {NESTING} levels. Flatten it.")


def is_columnar(file: File) -> bool:
    return file.suffix in (".parquet", ".arrow") or _magic(file).startswith((_PARQUET, _ARROW_FILE))


def read_columnar(file: File, advance: Callable[[float], None], only: str | None = None) -> Iterator[Record]:
    """Rows as dicts, numbered from 1. If the file has a column called ``only``, no other is read."""
    require("pyarrow", file.name)
    import pyarrow

    stored = file.stat().st_size
    expanded = 0
    number = 1
    try:
        for batch, share in _batches(file, only):
            expanded += batch.nbytes
            check_expansion(file, stored, expanded)
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from enumerate(_rows(batch.slice(start, _BATCH_ROWS)), number + start)
            number += len(batch)
            advance(share * stored)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise MlxMlmError(
            f"{file.name} is damaged, or is not Parquet or Arrow ({printable(str(error))}). Get a complete copy."
        ) from None


def _rows(batch: Any) -> Iterator[dict[str, Any]]:
    names = batch.schema.names
    return (dict(zip(names, row, strict=True)) for row in zip(*map(_cells, batch.columns), strict=True))


def _cells(column: Any) -> list[Any]:
    """A value that Python cannot hold, such as a date after the year 9999, must not stop the other columns."""
    import pyarrow

    with suppress(pyarrow.ArrowException, OverflowError, ValueError):
        return column.to_pylist()
    if len(column) > 1:
        return [_cells(column.slice(index, 1))[0] for index in range(len(column))]
    with suppress(pyarrow.ArrowException, ValueError):
        return column.cast(pyarrow.string()).to_pylist()
    return [b""]  # It is refused as binary data if it is used.


def class_names(file: File, column: tuple[str, ...]) -> list[str]:
    """The class names of a numeric column, if the ``datasets`` library stored them in the file."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, StopIteration):
        if is_columnar(file):
            feature = json.loads(next(_batches(file))[0].schema.metadata[b"huggingface"])["info"]["features"]
            for name in column:
                feature = feature[name]
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            return list(map(str, feature["names"]))
    return []


def _magic(file: File) -> bytes:
    with file.open() as handle:
        return handle.read(8)


def _batches(file: File, only: str | None = None) -> Iterator[tuple[Any, float]]:
    """Record batches, each with its share of the file."""
    import pyarrow
    import pyarrow.parquet

    def wanted(names: list[str]) -> list[str]:
        return [name for name in names if only and has_column([name], only)] or names

    magic, stored = _magic(file), file.stat().st_size
    with pyarrow.memory_map(str(file.path)) as source:
        if magic == _ARROW_FILE:
            reader = pyarrow.ipc.open_file(source)
            for index in range(reader.num_record_batches):
                yield _selected(reader.get_batch(index), wanted(reader.schema.names)), 1 / reader.num_record_batches
        elif file.suffix == ".arrow" or magic.startswith(_ARROW_STREAM):
            for batch in pyarrow.ipc.open_stream(source):
                yield _selected(batch, wanted(batch.schema.names)), batch.nbytes / stored
        else:
            table = pyarrow.parquet.ParquetFile(source)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            check_expansion(file, stored, sum(group.total_byte_size for group in groups))
            for batch in table.iter_batches(_BATCH_ROWS, columns=wanted(table.schema_arrow.names) if only else None):
                yield batch, len(batch) / table.metadata.num_rows


def _selected(batch: Any, names: list[str]) -> Any:
    return batch.select([index for index, name in enumerate(batch.schema.names) if name in names])
