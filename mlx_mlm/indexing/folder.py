"""The folder of an index.

``index.json`` describes the index, and names the subfolder that holds its data. An update writes a new subfolder and
then replaces ``index.json``, so a kill or a search at any moment finds a whole index.
"""

import dataclasses
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import (
    check_version,
    checksum,
    is_finder_file,
    is_temporary_name,
    remove_folder,
    sync,
    write_text,
)
from mlx_mlm.common.ownership import INDEX, INDEX_RECORD
from mlx_mlm.retrieval.settings import RetrievalOptions

FORMAT_VERSION = 1
PASSAGES, OFFSETS = "passages.jsonl", "offsets.bin"
VECTORS, KEYS, CODES = "vectors.bin", "keys.bin", "codes.faiss"
LEXICAL = "lexical"
_CHECKED_BYTES = 128_000_000  # Every search reads a file up to this size, to check it.
_DATA_NAME = re.compile(r"data-[0-9a-f]{12}")


@dataclass(frozen=True, kw_only=True)
class Record:
    """What ``index.json`` holds. ``data`` is empty until the first indexing has finished."""

    model: str  # a Hub id, or an absolute path
    relative_model: str  # a folder's path from the index, in case the two move together; otherwise empty
    fingerprint: str
    options: dict[str, Any]  # the RetrievalOptions that were given
    query_prompt: str
    width: int
    language: str = "none"
    data: str = ""
    documents: int = 0
    passages: int = 0
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)  # of the files of the data
    checksums: dict[str, int] = dataclasses.field(default_factory=dict)  # CRC-32, of those that are quick to read

    @classmethod
    def read(cls, folder: Path) -> "Record":
        path = folder / INDEX_RECORD
        try:
            keys = json.loads(path.read_bytes())
            check_version(path, keys, FORMAT_VERSION)
            record = cls(**{field.name: keys[field.name] for field in dataclasses.fields(cls) if field.name in keys})
            texts = (record.model, record.relative_model, record.fingerprint, record.query_prompt, record.data)
            numbers = (record.width, record.passages, *record.sizes.values(), *record.checksums.values())
            if not (all(isinstance(each, str) for each in texts) and all(isinstance(each, int) for each in numbers)):
                raise TypeError
            if record.data and not _DATA_NAME.fullmatch(record.data):
                raise ValueError
            RetrievalOptions.build(record.options | {"language": record.language})
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise MlxMlmError(
                f"{path} is damaged, or is not that of an index. Index the documents into a new folder."
            ) from None
        return record

    def write(self, folder: Path) -> None:
        keys = {"kind": INDEX, "format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_text(folder / INDEX_RECORD, json.dumps(keys, indent=2) + "\n")


def damaged(folder: Path, cause: object) -> MlxMlmError:
    return MlxMlmError(f"The index in {folder} is damaged: {cause}. Run `mlx-mlm index` again, with the same --output.")


def new_data_folder(folder: Path) -> Path:
    data = folder / f"data-{os.urandom(6).hex()}"
    (data / LEXICAL).mkdir(parents=True)
    return data


def data_folders(folder: Path) -> list[Path]:
    """That of the index, and any that an interrupted indexing left."""
    return sorted(path for path in folder.iterdir() if _DATA_NAME.fullmatch(path.name) and not path.is_symlink())


def with_data(record: Record, data: Path) -> Record:
    """Flush the finished ``data`` to the disk, and record its files, other than Tantivy's locks."""
    files = [path for path in sorted(data.rglob("*")) if path.is_file() and not is_finder_file(path.name)]
    for path in (*files, data / LEXICAL, data, data.parent):
        sync(path)
    sizes = {str(path.relative_to(data)): path.stat().st_size for path in files if not path.name.startswith(".")}
    checksums = {name: checksum(data / name) for name, size in sizes.items() if size <= _CHECKED_BYTES}
    return dataclasses.replace(record, data=data.name, sizes=sizes, checksums=checksums)


def check_data(record: Record, data: Path) -> None:
    """Raise ValueError or OSError if a file is not as it was written."""
    for name, size in record.sizes.items():
        path = data / name
        if path.stat().st_size != size or (name in record.checksums and checksum(path) != record.checksums[name]):
            raise ValueError(f"{name} has changed")


def remove_data(data: Path, *, keep_vectors: bool = False) -> None:
    """Remove our files, and the folder unless the user has put others there."""
    remove_folder(data / LEXICAL)
    for name in (PASSAGES, OFFSETS, CODES, *(() if keep_vectors else (KEYS, VECTORS)), ".DS_Store"):
        (data / name).unlink(missing_ok=True)
    with suppress(OSError):
        data.rmdir()


def remove_unused(folder: Path, record: Record) -> None:
    for data in data_folders(folder):
        if data.name != record.data:
            remove_data(data)
    for path in folder.glob(".index.*"):
        if is_temporary_name(path.name):
            path.unlink()
