"""The documents of files, each with where it came from."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mlx_mlm.data.files import File, Notes
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.data.records import read_texts


class SourcedText(NamedTuple):
    """``number`` counts the texts of ``file`` from 1. ``place`` is such as "page 3", or empty if there is none."""

    text: str
    file: File
    number: int
    place: str

    @property
    def source(self) -> str:
        """The file and the place, as a person would cite them."""
        return f"{self.file.name}, {self.place}" if self.place else self.file.name


def read_passages(
    files: Sequence[File], options: ReadOptions, notes: Notes, advance: Callable[[float], None] = lambda _: None
) -> Iterator[SourcedText]:
    """The texts that ``read_texts`` gives, from files of any format."""
    current = number = 0
    for text in read_texts(files, options, notes, advance):
        number = number + 1 if notes.file == current else 1
        current = notes.file
        yield SourcedText(text, files[current], number, notes.place)
