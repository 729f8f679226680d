"""Hugging Face data sets, as the Arrow files that hold them."""

import json
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.readers.files import File, printable, require

PREFIX = "hf:"


def check(name: str) -> None:
    if not name.removeprefix(PREFIX).partition(":")[0]:
        raise MlxMlmError(f"{name} names no data set. Write {PREFIX}OWNER/NAME or {PREFIX}OWNER/NAME:CONFIG.")
    require("datasets", name)


def download(name: str) -> dict[str, list[File]]:
    """The files of each split of ``hf:NAME`` or ``hf:NAME:CONFIG``."""
    import datasets

    repository, _, config = name.removeprefix(PREFIX).partition(":")
    # Releases before 4 would offer to run a data set's own script.
    no_scripts = {"trust_remote_code": False} if int(datasets.__version__.partition(".")[0]) < 4 else {}
    try:
        splits = datasets.load_dataset(repository, config or None, **no_scripts)
    except Exception as error:  # The library's failures share no narrower class.
        raise MlxMlmError(
            f"Cannot load the data set {name}: {printable(' '.join(str(error).split()), 600)} "
            f"Check the name and the network; a configuration is chosen with {PREFIX}{repository}:CONFIG."
        ) from error
    return {
        str(split): [File(Path(entry["filename"]), f"{name} ({split})") for entry in part.cache_files]
        for split, part in splits.items()
    }


def saved_files(folder: Path) -> list[Path]:
    """What holds the data in a folder that ``save_to_disk`` wrote; nothing for any other folder."""
    try:
        if (folder / "dataset_dict.json").is_file():
            return [folder / split for split in json.loads((folder / "dataset_dict.json").read_bytes())["splits"]]
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            state = json.loads((folder / "state.json").read_bytes())
            return [folder / entry["filename"] for entry in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        raise MlxMlmError(f"The saved data set in {folder} has a damaged list of files. Save it again.") from None
    return []
