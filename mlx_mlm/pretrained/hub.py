"""Finds the local folder of a model from its name, and downloads it if needed.

A cached model needs no network. It is looked up here, and not with ``huggingface_hub.try_to_load_from_cache``,
because importing that function would add about 0.3 s to every command. ``huggingface_hub.constants`` takes 0.01 s.
"""

import contextlib
import functools
import logging
import os
import re
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.config_files import CONFIG, read_config
from mlx_mlm.pretrained.tokenizer_files import SIDE_FILES, VOCABULARY_FILES, vocabulary_files
from mlx_mlm.pretrained.weight_files import WEIGHT_FILES, first_weight_file, shards

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class HubUnavailable(MlxMlmError):
    """The Hub did not answer or failed, or offline mode is on."""


def _repository_folder(name: str) -> Path:
    """Where huggingface_hub caches the model ``name``."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / constants.REPO_ID_SEPARATOR.join(["models", *name.split("/")])


def find_model(name: str, *, weights: bool = True) -> Path:
    """The folder ``name`` if there is one, else the Hub's model of that id, downloaded if need be.

    Without ``weights``, the tokenizer's files are enough.
    """
    if not name.strip():
        raise MlxMlmError("The model's name is empty. Give a folder or a Hub id.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.is_dir():
        if weights and not (path / CONFIG).is_file():
            raise MlxMlmError(f"The folder {name} has no {CONFIG}, so it holds no model. Give the folder that has one.")
        return path
    if path.exists():
        raise MlxMlmError(f"{name} is a file. Give the model's folder, {path.parent}.")
    if not _HUB_ID.fullmatch(name):
        raise MlxMlmError(f"There is no folder {name!r}, and that is not a Hub id, which has the form owner/name.")
    return _cached(name, weights) or _download(name, weights)


def side_file(name: str, folder: Path, file: str) -> Path | None:
    """One more file of the model ``name``, which was found in ``folder``; None if it has no such file.

    The Hub is asked only once for each file: a missing one is recorded in the cache, as huggingface_hub records it.
    """
    if (folder / file).is_file():
        return folder / file
    repository = _repository_folder(name)
    absent = repository / ".no_exist" / folder.name / file
    if folder.parent != repository / "snapshots" or absent.exists():
        return None
    try:
        check_hub_reachable(name)
        found = _fetch(name, file, folder.name)
    except Exception as error:  # as in _download
        raise HubUnavailable(_failure_message(f"The cache has no {file} of {name}", error)) from None
    if found is None:
        with contextlib.suppress(OSError):
            absent.parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
    return found


def _cached(name: str, weights: bool) -> Path | None:
    repository = _repository_folder(name)
    try:
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None
    if not ((folder / CONFIG).is_file() and vocabulary_files(folder)):
        return None
    first = first_weight_file(folder)
    return folder if not weights or (first and all(shard.is_file() for shard in shards(first))) else None


def _download(name: str, weights: bool) -> Path:
    from huggingface_hub import errors

    try:
        return _fetch_model(name, weights)
    except MlxMlmError:
        raise
    except errors.GatedRepoError:
        raise MlxMlmError(
            f"{name} is a gated model. Ask for access on its page on the Hub, then sign in with `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise MlxMlmError(
            f"There is no folder {name}, and the Hub has no model of that name. Check the spelling; "
            "if the model is private, sign in with `hf auth login`."
        ) from None
    except Exception as error:  # which errors a connection raises depends on the client's HTTP library
        if isinstance(error, OSError) and error.errno and error.filename:
            raise
        raise HubUnavailable(_failure_message(f"{name} is not a folder and is not in the cache", error)) from None


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return getattr(getattr(error.__cause__, "response", None) if response is None else response, "status_code", None)


def _failure_message(start: str, error: Exception) -> str:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return f"{start}, and HF_HUB_OFFLINE forbids downloading it. Unset that, or give a folder."
    if status := _status(error):
        advice = "Check the name and your access" if status in (401, 403, 404) else "Try again later"
        return f"{start}, and the Hub answered with HTTP {status}. {advice}, or give a folder."
    cause = error.__cause__ or error
    reason = str(cause).strip().partition("\n")[0][:200] or type(cause).__name__
    return f"{start}, and the Hub cannot be reached ({reason}). Check the network, or give a folder."


def _fetch(name: str, file: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.LocalEntryNotFoundError as error:
        if _status(error) == 404:  # mirrors omit the header that tells the client that a file is absent
            return None
        raise  # the Hub did not answer, so the file may still exist
    except errors.EntryNotFoundError:
        return None


def check_hub_reachable(name: str) -> None:
    """Send one request. With no network, a download would retry for half a minute before it failed."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    with contextlib.suppress(errors.EntryNotFoundError):
        get_hf_file_metadata(hf_hub_url(name, CONFIG), timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _fetch_model(name: str, weights: bool) -> Path:
    """Fetch only what :func:`load` reads. The weights come last, so that a cache that has them has the rest."""
    check_hub_reachable(name)
    fetch = functools.partial(_fetch, name)
    config = fetch(CONFIG, None)
    if config is None:
        raise MlxMlmError(f"{name} on the Hub has no {CONFIG}. Choose a model in the format of transformers.")
    if weights:
        read_config(config)  # refuse an unsupported model before its weights are fetched
    log.info("Downloading %s.", name)
    commit = config.parent.name
    for file in SIDE_FILES:
        fetch(file, commit)
    if not any(all(fetch(file, commit) for file in group) for group in VOCABULARY_FILES):
        return config.parent  # The tokenizer's reader will name the missing files.
    first = next((path for file in WEIGHT_FILES if (path := fetch(file, commit))), None) if weights else None
    for shard in shards(first) if first else []:
        fetch(shard.name, commit)
    return config.parent
