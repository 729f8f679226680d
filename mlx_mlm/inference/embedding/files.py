"""Vectors written as they come, to a file that appears only when it is whole."""

import glob
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import replacing

Write = Callable[[Sequence[str], np.ndarray], None]


def json_lines(texts: Sequence[str], vectors: np.ndarray) -> Iterator[str]:
    """Nine digits give back every float32."""
    numbers = ", ".join(["%.9g"] * vectors.shape[1])
    for text, vector in zip(texts, vectors, strict=True):
        yield f'{{"text": {json.dumps(text)}, "embedding": [{numbers % tuple(vector.tolist())}]}}'


def output_path(name: str, sources: Sequence[str]) -> Path:
    """Refuses a file that cannot be written, or that is among the ``sources`` of the texts."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.is_dir():
        raise MlxMlmError(f"{name} is a folder. --output names a file.")
    for source in map(os.path.expanduser, sources if path.exists() else ()):
        for place in map(Path, [source, *glob.iglob(source, recursive=True)]):  # noqa: PTH207
            inside = path.suffix.lower() != ".npy" and path.resolve().is_relative_to(place.resolve())
            if inside or (os.path.exists(place) and path.samefile(place)):  # noqa: PTH110 (for a name too long)
                raise MlxMlmError(f"{name} is part of the data in {source}. Choose another --output.")
    return path.resolve()


@contextmanager
def vector_file(path: Path, width: int, *, as_npy: bool) -> Iterator[Write]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary, temporary.open("wb") as file:
        if not as_npy:
            yield lambda texts, vectors: file.writelines(f"{line}\n".encode() for line in json_lines(texts, vectors))
            return
        start = _write_header(file, 0, width)
        yield lambda _, vectors: file.writelines([vectors.astype("<f4").tobytes()])
        _write_header(file, (file.tell() - start) // (4 * width), width)


def _write_header(file: BinaryIO, rows: int, width: int) -> int:
    """Its length, which NumPy pads so that the number of rows can grow."""
    file.seek(0)
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
    return file.tell()
