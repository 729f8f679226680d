"""Finds the local folder of a model from its name, and downloads it if needed.

A cached model needs no network. It is looked up here, and not with ``huggingface_hub.try_to_load_from_cache``,
because importing that function would add about 0.3 s to every command. ``huggingface_hub.constants`` takes 0.01 s.
"""

import contextlib
import logging
import os
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.config_files import CONFIG, GENERATION_CONFIG, read_config
from mlx_mlm.pretrained.generation_kind import writes_text
from mlx_mlm.pretrained.hub_retries import HubBusy, with_retries
from mlx_mlm.pretrained.model_names import HubName
from mlx_mlm.pretrained.tokenizer_files import MODULES, SIDE_FILES, vocabulary_files, vocabulary_groups
from mlx_mlm.pretrained.weight_files import PEFT_CONFIG, PEFT_WEIGHT_FILES, WEIGHT_FILES, first_weight_file, shards

log = logging.getLogger(__name__)


class HubUnavailable(MlxMlmError):
    """The Hub failed, or cannot be reached, or offline mode is on. ``answered`` is true in the first case."""

    def __init__(self, message: str, *, answered: bool = False) -> None:
        super().__init__(message)
        self.answered = answered


def _repository_folder(model: HubName) -> Path:
    """Where huggingface_hub caches the repository of ``model``."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / constants.REPO_ID_SEPARATOR.join(["models", *model.repository.split("/")])


def find_model(name: str, *, weights: bool = True) -> Path:
    """The folder ``name`` if there is one, else the Hub's model of that name, downloaded if need be.

    Without ``weights``, the tokenizer's files are enough.
    """
    if not name.strip():
        raise MlxMlmError("The model's name is empty. Give a folder or a Hub id.")
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if path.is_dir():
        if weights and not any((path / file).is_file() for file in (CONFIG, PEFT_CONFIG)):
            raise MlxMlmError(f"The folder {name} has no {CONFIG}, so it holds no model. Give the folder that has one.")
        return path
    if path.exists():
        raise MlxMlmError(f"{name} is a file. Give the model's folder, {path.parent}.")
    model = HubName.parse(name)
    if model is None:
        raise MlxMlmError(f"There is no folder {name!r}, and that is not a Hub id, which has the form owner/name.")
    return _cached(model, weights) or _download(model, weights)


def side_file(name: str, folder: Path, file: str) -> Path | None:
    """One more file of the model ``name``, which was found in ``folder``; None if it has no such file.

    The Hub is asked only once for each file.
    """
    if (folder / file).is_file():
        return folder / file
    model = HubName.parse(name)
    if model is None or not folder.is_relative_to(_repository_folder(model) / "snapshots"):
        return None
    model = _at_commit(model, folder)
    if _absence_record(model, file).exists():
        return None
    try:
        _check_reachable(model)
        return _fetch_optional(model, file)
    except Exception as error:  # as in _download
        raise _unavailable(f"The cache has no {file} of {name}", error) from None


def _at_commit(model: HubName, folder: Path) -> HubName:
    """``model`` at the commit of its cached ``folder``, so that all its files belong together."""
    return model._replace(revision=folder.relative_to(_repository_folder(model) / "snapshots").parts[0])


def _absence_record(model: HubName, file: str) -> Path:
    """The empty file by which huggingface_hub remembers that a commit lacks ``file``."""
    return _repository_folder(model) / ".no_exist" / str(model.revision) / model.file(file)


def _cached(model: HubName, weights: bool) -> Path | None:
    repository, commit = _repository_folder(model), model.revision or "main"
    with contextlib.suppress(OSError):  # A commit has no such file.
        commit = (repository / "refs" / commit).read_text().strip()
    folder = repository / "snapshots" / commit / (model.subfolder or "")
    if (folder / PEFT_CONFIG).is_file():
        return folder if any((folder / file).is_file() for file in PEFT_WEIGHT_FILES) else None
    if not ((folder / CONFIG).is_file() and vocabulary_files(folder)):
        return None
    first = first_weight_file(folder)
    return folder if not weights or (first and all(shard.is_file() for shard in shards(first))) else None


def _download(model: HubName, weights: bool) -> Path:
    from huggingface_hub import errors

    name = model.repository
    try:
        return _fetch_model(model, weights)
    except MlxMlmError:
        raise
    except errors.GatedRepoError:
        raise MlxMlmError(
            f"{name} is a gated model. Ask for access on its page on the Hub, then sign in with `hf auth login`."
        ) from None
    except errors.RevisionNotFoundError:
        raise MlxMlmError(
            f"{name} on the Hub has no revision {model.revision or 'main'}. "
            "Give one of its branches, tags or commits with --revision."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise MlxMlmError(
            f"There is no folder {name}, and the Hub has no model of that name. Check the spelling; "
            "if the model is private, sign in with `hf auth login`."
        ) from None
    except Exception as error:  # which errors a connection raises depends on the client's HTTP library
        if isinstance(error, OSError) and error.errno and error.filename:
            raise
        raise _unavailable(f"{model} is not a folder and is not in the cache", error) from None


def _status(error: Exception) -> int | None:
    response = getattr(error, "response", None)
    return getattr(getattr(error.__cause__, "response", None) if response is None else response, "status_code", None)


def _unavailable(start: str, error: Exception) -> HubUnavailable:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        return HubUnavailable(f"{start}, and HF_HUB_OFFLINE forbids downloading it. Unset that, or give a folder.")
    if isinstance(error, HubBusy):
        return HubUnavailable(f"{start}, and {error}, or give a folder.", answered=True)
    if status := _status(error):
        advice = "Check the name and your access" if status in (401, 403, 404) else "Try again later"
        message = f"{start}, and the Hub answered with HTTP {status}. {advice}, or give a folder."
        return HubUnavailable(message, answered=True)
    cause = error.__cause__ or error
    reason = str(cause).strip().partition("\n")[0][:200] or type(cause).__name__
    return HubUnavailable(f"{start}, and the Hub cannot be reached ({reason}). Check the network, or give a folder.")


def _fetch(model: HubName, file: str) -> Path | None:
    """None only if the Hub answers 404."""
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(with_retries(lambda: hf_hub_download(model.repository, model.file(file), revision=model.revision)))
    except errors.EntryNotFoundError as error:
        # The client also raises this when the Hub did not answer, and then the file may still exist.
        if _status(error) == 404:
            return None
        raise


def _fetch_optional(model: HubName, file: str) -> Path | None:
    """Record a missing file. The client does that only on a header that mirrors omit."""
    found = _fetch(model, file)
    if found is None:
        record = _absence_record(model, file)
        with contextlib.suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    return found


def _check_reachable(model: HubName) -> None:
    """Send one request. With no network, a download would retry for half a minute before it failed."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(model.repository, model.file(CONFIG), revision=model.revision)
    with contextlib.suppress(errors.EntryNotFoundError):
        with_retries(lambda: get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT))


def _fetch_model(model: HubName, weights: bool) -> Path:
    """Fetch only what :func:`load` reads. The weights come last, so that a cache that has them has the rest."""
    _check_reachable(model)
    config = _fetch(model, CONFIG) or _fetch(model, PEFT_CONFIG)
    if config is None:
        raise MlxMlmError(
            f"{model} on the Hub has no {CONFIG}. Choose a model in the format of transformers, "
            "or name the folder that holds it with --subfolder."
        )
    # Reading the config refuses an unsupported model before its weights are fetched.
    writes = weights and config.name == CONFIG and writes_text(*read_config(config))
    log.info("Downloading %s.", model)
    folder = config.parent
    model = _at_commit(model, folder)
    for file in (*SIDE_FILES, MODULES, *([GENERATION_CONFIG] if writes else [])):
        _fetch_optional(model, file)
    is_adapter = _fetch_optional(model, PEFT_CONFIG) is not None
    has_vocabulary = any(all(_fetch(model, file) for file in group) for group in vocabulary_groups(folder))
    if is_adapter:  # Its base is another model, which is found when the adapter is read.
        any(_fetch(model, file) for file in PEFT_WEIGHT_FILES)
        return folder
    if not has_vocabulary:
        return folder  # The tokenizer's reader will name the missing files.
    first = next((path for file in WEIGHT_FILES if (path := _fetch(model, file))), None) if weights else None
    for shard in shards(first) if first else []:
        _fetch(model, shard.name)
    return folder
