"""The vectors of an index: a file of float16 rows, and for a large index, short codes that find candidates quickly.

The codes are Faiss's: a random rotation, then four bits for every two numbers (product quantisation). Every code is
scanned, so recall does not depend on the vectors forming clusters. The candidates are then scored from the file.
"""

import hashlib
import os
import weakref
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlx_mlm.common.progress import progress
from mlx_mlm.indexing.folder import CODES, KEYS, VECTORS
from mlx_mlm.retrieval.libraries import require
from mlx_mlm.retrieval.ranking import Ranking, dense_rankings

EXACT_VECTORS = 50_000  # Up to this many are searched exactly, and have no codes.
STORED = np.dtype("<f2")
# For each vector: a hash of its model and text, and a checksum, since an interrupted run's vectors are used again too.
_KEY = np.dtype([("text", "V16"), ("checksum", "<u4")])
_TRAINING_VECTORS = 4096  # Faiss uses up to 256 for each of 16 centroids.
_BLOCK = 16_384


class VectorFile:
    """Rows are read, and not mapped, so that the process does not grow with the rows that it has seen."""

    def __init__(self, path: Path, width: int) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.width, self._row_bytes = width, width * STORED.itemsize
        self.count = os.fstat(self._descriptor).st_size // self._row_bytes

    def read(self, first: int, count: int = 1) -> bytes:
        return os.pread(self._descriptor, count * self._row_bytes, first * self._row_bytes)

    def take(self, numbers: np.ndarray) -> np.ndarray:
        return self._array(b"".join(map(self.read, numbers.tolist())))

    def blocks(self) -> Iterator[np.ndarray]:
        return (self._array(self.read(first, _BLOCK)) for first in range(0, self.count, _BLOCK))

    def _array(self, rows: bytes) -> np.ndarray:
        return np.frombuffer(rows, STORED).reshape(-1, self.width).astype(np.float32)


def key_of(text: str, salt: bytes) -> bytes:
    """``salt`` identifies the model and everything else that a vector depends on."""
    return hashlib.sha256(salt + text.encode()).digest()[:16]


def append_vectors(data: Path, keys: Sequence[bytes], rows: Sequence[bytes]) -> None:
    with (data / VECTORS).open("ab") as file:
        file.writelines(rows)
    with (data / KEYS).open("ab") as file:
        file.write(np.array([(key, zlib.crc32(row)) for key, row in zip(keys, rows, strict=True)], _KEY).tobytes())


class KnownVectors:
    """The vectors that the ``folders`` of earlier runs hold, by key."""

    def __init__(self, folders: Sequence[Path], width: int) -> None:
        self._stores = []
        for data in folders:
            if (data / KEYS).is_file() and (data / VECTORS).is_file():
                content = (data / KEYS).read_bytes()
                keys = np.frombuffer(content, _KEY, len(content) // _KEY.itemsize)
                numbers = {key: number for number, key in enumerate(keys["text"].tolist())}
                self._stores.append((numbers, keys["checksum"], VectorFile(data / VECTORS, width)))

    def __contains__(self, key: bytes) -> bool:
        return any(key in numbers for numbers, _, _ in self._stores)

    def get(self, key: bytes) -> bytes | None:
        for numbers, checksums, file in self._stores:
            if (number := numbers.get(key)) is not None and zlib.crc32(row := file.read(number)) == checksums[number]:
                return row
        return None


def write_codes(data: Path, width: int) -> None:
    file = VectorFile(data / VECTORS, width)
    if file.count <= EXACT_VECTORS:
        return
    faiss = require("faiss")
    pairs = (width + 1) // 2
    codes = faiss.index_factory(width, f"RR{2 * pairs},PQ{pairs}x4fs", faiss.METRIC_INNER_PRODUCT)
    codes.train(file.take(np.linspace(0, file.count - 1, _TRAINING_VECTORS).astype(np.int64)))
    with progress("Indexing the vectors", file.count) as advance:
        for block in file.blocks():
            codes.add(block)
            advance(len(block))
    (data / CODES).write_bytes(faiss.serialize_index(codes).data)


class VectorIndex:
    def __init__(self, data: Path, width: int) -> None:
        self._file = VectorFile(data / VECTORS, width)
        # Both are opened now, since an update may remove them, and are read when a search first needs them.
        self._stored_codes = np.memmap(data / CODES, np.uint8, "r") if (data / CODES).exists() else None
        self._loaded: Any = None

    def search(self, query: np.ndarray, count: int) -> Ranking:
        """The ``count`` best rows for ``query`` (width,). With codes, the end of the ranking misses some."""
        if self._loaded is None:
            self._loaded = self._load()
        if isinstance(self._loaded, np.ndarray):
            return dense_rankings(query[None], self._loaded, count)[0]
        _, found = self._loaded.search(query[None], min(count, self._file.count))
        numbers = np.sort(found[found >= 0])
        return Ranking.of(numbers, self._file.take(numbers) @ query)

    def _load(self) -> Any:
        if self._stored_codes is None:
            return np.concatenate(list(self._file.blocks()))
        return require("faiss").deserialize_index(self._stored_codes)
