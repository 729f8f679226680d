"""What one kind of run decides: its model, its data, its objective, and how it is spoken of."""

import abc
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from mlx_mlm.data.rows import RowSource
from mlx_mlm.objectives.base import Objective
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training.settings.run import RunSettings

S = TypeVar("S", bound=RunSettings)


class Texts(Protocol):
    """Tokenized documents or examples."""

    def __len__(self) -> int: ...

    @property
    def tokens(self) -> int: ...

    @property
    def unknown(self) -> int:
        """How many of the tokens are the unknown token."""
        ...


class Data(Protocol):
    @property
    def train(self) -> Texts: ...

    @property
    def valid(self) -> Texts | None: ...

    @property
    def fingerprint(self) -> str:
        """Changes with anything in the data that changes what is learned, but not with paths or times."""
        ...


class Wording(NamedTuple):
    """For the console, the model card and the report."""

    name: str  # follows "trained by"
    pipeline_tag: str  # of the Hub
    python: tuple[str, ...]  # lines that use the result, which lies in "path/to/this/folder"
    command: str  # a command to try the result with, where {} is its folder
    library: str = "transformers"
    text: str = "document"  # what the data is a list of
    row: str = "row"  # what --batch-size counts
    held_out: str = ""  # ends the sentence that says what was evaluated
    best: str = "the lowest held-out loss"


class Method(abc.ABC, Generic[S]):
    """A run calls these in the order that they stand in, on every machine, and again when it resumes.

    ``settings`` is replaced by what :meth:`resolved` returns. ``memo`` is kept in run.json, and is back before
    :meth:`read` when a run resumes.
    """

    wording: Wording
    fills_masks = False  # The result has a masked-LM head that the report can try on held-out sentences.

    def __init__(self, settings: S, masker: object = None) -> None:
        self.settings, self.masker = settings, masker
        self.memo: dict[str, Any] = {}
        # Other models that `resolved` has read, by the name of their setting. They must not change during a run.
        self.companions: dict[str, Pretrained] = {}

    @abc.abstractmethod
    def starting_model(self) -> Pretrained:
        """In float32, with the heads that are to be trained. A resumed run has its checkpoint's model instead."""

    def resolved(self, pretrained: Pretrained) -> S:
        """The settings, with the defaults that depend on the model filled in."""
        return self.settings

    @abc.abstractmethod
    def read(self, pretrained: Pretrained) -> Data: ...

    @abc.abstractmethod
    def rows(self, pretrained: Pretrained, texts: Any, *, training: bool) -> RowSource:
        """From the ``train`` or the ``valid`` of what :meth:`read` gave."""

    @abc.abstractmethod
    def objective(self, pretrained: Pretrained, data: Any) -> Objective:
        """On resuming, its extras are then overwritten with those of the checkpoint."""

    @abc.abstractmethod
    def describe(self) -> str:
        """What the steps do, in a few words, such as "masking 15%"."""

    def save_beside(self, pretrained: Pretrained, objective: Any, folder: Path) -> None:
        """Write what belongs to the result beside the model: files of ``RESULT_FILES`` only."""


def name_of(masker: object) -> str | None:
    """All that a run can record of a user's own masker."""
    return None if masker is None else getattr(masker, "__qualname__", type(masker).__qualname__)
