"""Settings from a file, or from one of the recipes that come with the package."""

import os
import sys
from importlib import resources
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import is_finder_file
from mlx_mlm.common.settings import Settings
from mlx_mlm.training.settings import TrainSettings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def recipes() -> dict[str, Any]:
    """The file of each recipe, by name."""
    files = resources.files("mlx_mlm.training").joinpath("recipes").iterdir()
    found = (file for file in files if file.name.endswith(".toml") and not is_finder_file(file.name))
    return dict(sorted((file.name.removesuffix(".toml"), file) for file in found))


def read_config_file(path: str | os.PathLike[str], kind: type[Settings] = TrainSettings) -> dict[str, Any]:
    """Settings from a TOML file, whose keys are the flags' names. Where there is no such file, a recipe's name."""
    try:
        file = Path(path).expanduser() if os.fspath(path).startswith("~/") else Path(path)
        raw = (file if file.is_file() else recipes().get(os.fspath(path), file)).read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return kind.canonical(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
    except OSError as error:
        raise MlxMlmError(
            f"The config file {path} cannot be read: {error.strerror}. "
            f"Give a TOML file, or a recipe: {', '.join(recipes())}."
        ) from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise MlxMlmError(f"{path} is not TOML in UTF-8: {error}. Write lines such as `batch-size = 16`.") from None
    except MlxMlmError as error:
        raise MlxMlmError(f"{path}: {error}") from None
