"""What a format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlx_mlm.exporting import ExportSettings
from mlx_mlm.exporting.source import Source
from mlx_mlm.models.config import EncoderConfig

# One sample's outputs, without padding or a batch axis, under the names that ``graph.describe`` gives them.
Outputs = Mapping[str, np.ndarray]


class Sample(NamedTuple):
    """An input of the check. ``ids`` are those of ``texts``, but for the tokens that are ``masked``."""

    texts: tuple[str, ...]  # one, or a pair; with any prompt, and short enough
    ids: np.ndarray
    types: np.ndarray
    masked: np.ndarray  # positions; only a masked LM has any


class Written(NamedTuple):
    """A file or a package that holds the whole model, and how far its outputs may be from ours.

    ``tolerance`` bounds each text's error, relative to the outputs' size. For vectors, 0.014 is a cosine of 0.9999.
    """

    path: Path
    tolerance: float


class NotChecked(Exception):
    """The export cannot be run here. The message is a sentence that says why, and what would let it run."""


class Format(ABC):
    is_file = False  # DEST is one file, and not a folder.
    max_texts = 32  # for the check
    max_length = 256  # of each of those texts, in tokens

    def __init__(self, source: Source, settings: ExportSettings) -> None:
        """A subclass raises MlxMlmError here for what it cannot express. It may replace ``source``."""
        self.source, self.settings = source, settings

    @staticmethod
    @abstractmethod
    def require_family(config: EncoderConfig, name: str) -> None:
        """Raise MlxMlmError unless the format has this architecture. The weights have not been downloaded yet."""

    @staticmethod
    def is_ours(path: Path) -> bool:
        """Where DEST is a file: whether this existing one is an earlier export, which may be replaced."""
        return False

    @abstractmethod
    def write(self, place: Path) -> Sequence[Written]:
        """Fill ``place``, an empty folder or file. It becomes DEST if the check does not fail."""

    @abstractmethod
    def run(self, path: Path, samples: Sequence[Sample]) -> Iterable[Outputs]:
        """The outputs of a written model in the format's own runtime, for each sample in turn; or NotChecked."""

    @abstractmethod
    def usage(self, dest: Path) -> str:
        """A few lines of code that call the export. They are printed, and not written into it."""
