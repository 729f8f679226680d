"""Parquet and Arrow files, through pyarrow."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.readers import limits
from mlx_mlm.data.readers.files import File, Record, printable, require

_BATCH_ROWS = 256
_PARQUET, _ARROW_FILE = b"PAR1\x15", b"ARROW1\0\0"


def is_columnar(file: File) -> bool:
    return file.suffix in (".parquet", ".arrow") or _magic(file).startswith((_PARQUET, _ARROW_FILE))


def read_columnar(file: File, advance: Callable[[float], None]) -> Iterator[Record]:
    """Rows as dicts, numbered from 1."""
    require("pyarrow", file.name)
    import pyarrow

    stored, expanded, number = file.stat().st_size, 0, 1
    try:
        for batch, share in _batches(file):
            expanded += batch.nbytes
            limits.check_expansion(file, stored, expanded)
            for start in range(0, len(batch), _BATCH_ROWS):
                yield from enumerate(batch.slice(start, _BATCH_ROWS).to_pylist(), number + start)
            number += len(batch)
            advance(share * stored)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise MlxMlmError(
            f"{file.name} is damaged, or is not Parquet or Arrow ({printable(str(error))}). Get a whole copy."
        ) from None


def class_names(file: File, column: tuple[str, ...]) -> list[str]:
    """What the numbers of a column mean, if the ``datasets`` library wrote that into a file that has been read."""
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


def _batches(file: File) -> Iterator[tuple[Any, float]]:
    """Record batches, each with its share of the file."""
    import pyarrow
    import pyarrow.parquet

    magic, stored = _magic(file), file.stat().st_size
    with pyarrow.memory_map(str(file.path)) as source:
        if magic == _ARROW_FILE:
            reader = pyarrow.ipc.open_file(source)
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index), 1 / reader.num_record_batches
        elif file.suffix == ".arrow":
            for batch in pyarrow.ipc.open_stream(source):
                yield batch, batch.nbytes / stored
        else:
            table = pyarrow.parquet.ParquetFile(source)
            groups = map(table.metadata.row_group, range(table.num_row_groups))
            limits.check_expansion(file, stored, sum(group.total_byte_size for group in groups))
            for batch in table.iter_batches(_BATCH_ROWS):
                yield batch, len(batch) / table.metadata.num_rows
