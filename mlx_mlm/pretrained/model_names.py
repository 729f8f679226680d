"""How a model is named: a folder, or ``OWNER/NAME[@REVISION][:SUBFOLDER]`` on the Hub. ``--help`` imports this."""

import os
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Settings, setting

M = TypeVar("M")

_REVISION = r"\w[\w.+-]{0,199}(?:/\w[\w.+-]{0,199}){0,9}"
_HUB_NAME = re.compile(rf"((?:\w[\w.-]{{0,95}}/)?\w[\w.-]{{0,95}})(?:@({_REVISION}))?(?::(.{{1,255}}))?", re.ASCII)


class HubName(NamedTuple):
    repository: str
    revision: str | None = None  # a branch, a tag or a commit
    subfolder: str | None = None

    @classmethod
    def parse(cls, name: str) -> "HubName | None":
        """None if ``name`` does not have the form of a Hub id."""
        match = _HUB_NAME.fullmatch(name)
        return match and cls(match[1], match[2], _checked_subfolder(match[3]))

    def file(self, name: str) -> str:
        """The path in the repository of one of the model's files."""
        return f"{self.subfolder}/{name}" if self.subfolder else name

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        subfolder = f":{self.subfolder}" if self.subfolder else ""
        return self.repository + revision + subfolder


def _checked_subfolder(subfolder: str | None) -> str | None:
    path = PurePosixPath(subfolder or "")
    if path.is_absolute() or ".." in path.parts or not str(path).isprintable() or len(str(path)) > 255:
        raise MlxMlmError(f"--subfolder cannot be {subfolder!r}. Give a folder inside the model's, such as best.")
    return str(path) if path.parts else None


def is_folder(name: str | os.PathLike[str]) -> bool:
    return os.path.isdir(os.path.expanduser(name))  # noqa: PTH111, PTH112 (Path raises for some names)


def local_name(name: str) -> str:
    """A name for the folder of a copy of the Hub's model ``name``."""
    model = HubName.parse(name) or HubName(name)
    parts = [PurePosixPath(model.repository).name, model.revision, model.subfolder]
    return "-".join(filter(None, parts)).replace("/", "-")


def located(model: M, revision: str | None, subfolder: str | None) -> M | str:
    """One name for ``model`` at this revision and in this subfolder. Without either, ``model`` is unchanged."""
    subfolder = _checked_subfolder(subfolder)
    if not (revision or subfolder):
        return model
    if not isinstance(model, str | os.PathLike):
        raise MlxMlmError("revision and subfolder find a model, and this one is loaded already. Give them to load.")
    name = os.fsdecode(model)
    on_hub = None if is_folder(name) else HubName.parse(name)
    if on_hub is None:
        if revision:
            raise MlxMlmError(f"--revision is for a model on the Hub, and {name} is a local path. Leave it out.")
        return os.path.join(name, subfolder or "")  # noqa: PTH118 (Path would drop a leading ./)
    if revision and not re.fullmatch(_REVISION, revision, re.ASCII):
        raise MlxMlmError(f"--revision cannot be {revision!r}. Give a branch, a tag or the hash of a commit.")
    if (revision and on_hub.revision) or (subfolder and on_hub.subfolder):
        flag = "--revision" if revision and on_hub.revision else "--subfolder"
        raise MlxMlmError(f"The name {name} already says what {flag} says. Keep one.")
    return str(HubName(on_hub.repository, revision or on_hub.revision, subfolder or on_hub.subfolder))


@dataclass(frozen=True, kw_only=True)
class LocationSettings(Settings):
    """The flags that complete the name of a model. Load ``locate(model)``, and never ``model`` itself."""

    group = "Model"

    revision: str | None = setting(
        None,
        "The branch, tag or commit of a model on the Hub. Default: main.",
        aliases=("model_revision",),
        metavar="REVISION",
    )
    subfolder: str | None = setting(None, "The model is in this folder of its repository or folder.", metavar="NAME")

    def locate(self, model: M) -> M | str:
        return located(model, self.revision, self.subfolder)

    def locate_each(self, *models: M) -> list[M | str]:
        """For a command that takes several models: the flags apply to those on the Hub, or to all if none is."""
        on_hub = [isinstance(model, str) and not is_folder(model) for model in models]
        chosen = on_hub if any(on_hub) else [True] * len(models)
        return [self.locate(model) if applies else model for model, applies in zip(models, chosen, strict=True)]
