"""Settings from a file."""

import os
import sys
from pathlib import Path
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.training.settings import TrainSettings

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_config_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Settings from a TOML file, whose keys are the flags' names."""
    try:
        raw = Path(path).read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        return TrainSettings.canonical(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
    except OSError as error:
        raise MlxMlmError(f"The config file {path} cannot be read: {error.strerror}.") from None
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise MlxMlmError(f"{path} is not TOML in UTF-8: {error}. Write lines such as `batch-size = 16`.") from None
    except MlxMlmError as error:
        raise MlxMlmError(f"{path}: {error}") from None
