"""The passages of an index: a line of JSON for each, and a table of where each line starts."""

import json
import os
import weakref
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from mlx_mlm.indexing.folder import OFFSETS, PASSAGES
from mlx_mlm.retrieval.passages import Passage


def write_passages(data: Path, passages: Iterable[Passage]) -> tuple[int, int]:
    """Return the numbers of documents and of passages.

    The table also has each passage's group. A group gives one hit at most, and the passages of a row are one group.
    """
    table, documents, group = array("q"), 0, 0
    with (data / PASSAGES).open("wb") as file:
        for number, passage in enumerate(passages):
            if passage.document >= documents or not passage.is_row:
                group = number
            documents = passage.document + 1
            table.extend((file.tell(), group))
            file.write(json.dumps(passage._asdict(), ensure_ascii=False).encode() + b"\n")
    (data / OFFSETS).write_bytes(np.asarray(table, "<i8").tobytes())
    return documents, len(table) // 2


class StoredPassages:
    def __init__(self, data: Path) -> None:
        self._path = data / PASSAGES
        self._offsets, self.groups = np.memmap(data / OFFSETS, "<i8", "r").reshape(-1, 2).T
        self._descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._size = os.fstat(self._descriptor).st_size

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, number: int) -> Passage:
        start = int(self._offsets[number])
        end = int(self._offsets[number + 1]) if number + 1 < len(self) else self._size
        return Passage(**json.loads(os.pread(self._descriptor, end - start, start)))

    def texts(self) -> Iterator[str]:
        """Each passage with its title."""
        with self._path.open("rb") as file:
            for line in file:
                yield Passage(**json.loads(line)).titled
