"""The folder that a vocabulary command writes."""

import os
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import LOCK
from mlx_mlm.pretrained.tokenizer_files import OLD_SIDE_FILES


def output_folder(name: str, *, overwrite: bool) -> Path:
    """The folder, once it is known that writing there loses nothing unasked. It is not made yet."""
    if not name.strip():
        raise MlxMlmError("--output is empty. Name a folder.")
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if folder.exists() and not folder.is_dir():
        raise MlxMlmError(f"{folder} is a file. Give a folder to write to.")
    if (folder / LOCK).exists():
        raise MlxMlmError(f"{folder} holds a training run. Choose another --output.")
    if not overwrite and folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise MlxMlmError(f"The folder {folder} is not empty. Choose another --output, or pass --overwrite.")
    return folder


def remove_side_files(folder: Path) -> None:
    """transformers would apply those of a replaced tokenizer to the new one."""
    for name in OLD_SIDE_FILES:
        (folder / name).unlink(missing_ok=True)
