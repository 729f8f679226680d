"""A tokenizer from what a user has at hand, without a model's weights."""

import os
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.hub import find_model, hub_cache
from mlx_mlm.pretrained.text_files import read_object
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.pretrained.tokenizer_files import SIDE_FILES, VOCABULARY_FILES, read_tokenizer, vocabulary_files


class _OfTransformers(Protocol):
    backend_tokenizer: Any
    special_tokens_map: Any


TokenizerLike = Tokenizer | str | os.PathLike[str] | _OfTransformers


def as_tokenizer(source: TokenizerLike) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(os.fspath(source))[0]
    if not hasattr(source, "backend_tokenizer"):
        raise MlxMlmError(
            f"A {type(source).__name__} will not do as the tokenizer. "
            "Give a model's folder or Hub id, or a fast tokenizer of transformers."
        )
    roles = {role: token for role, token in source.special_tokens_map.items() if isinstance(token, str)}
    if not {"mask_token", "pad_token"} <= roles.keys():
        raise MlxMlmError("The tokenizer needs a mask_token and a pad_token. Set both.")
    # A copy, so that the caller's keeps its padding and truncation.
    return Tokenizer(tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str()), roles)


def load_tokenizer(name: str) -> tuple[Tokenizer, str]:
    """The tokenizer of a folder or a Hub id, and the model's type."""
    folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if not (name.strip() and os.path.isdir(folder)):  # noqa: PTH112
        folder = _from_hub(name)
    model_type = str(read_object(folder / CONFIG).get("model_type")) if (folder / CONFIG).is_file() else "bert"
    return read_tokenizer(folder, model_type if model_type in FAMILIES else "bert")[0], model_type


def _from_hub(name: str) -> Path:
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, utils

    def fetch(file: str) -> bool:
        try:
            return bool(hf_hub_download(name, file, revision=folder.name, cache_dir=hub_cache()))
        except errors.EntryNotFoundError as error:
            # Mirrors leave out the header by which the client tells an absent file from a Hub that did not answer.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            if isinstance(error, errors.LocalEntryNotFoundError) and status != 404:
                raise
            return False

    try:
        utils.validate_repo_id(name)
    except errors.HFValidationError:
        return find_model(name)  # which says what is wrong with the name
    reference = hub_cache() / f"models--{name.replace('/', '--')}" / "refs" / "main"
    if reference.is_file():
        folder = reference.parent.parent / "snapshots" / reference.read_text().strip()
        if (folder / CONFIG).is_file() and vocabulary_files(folder):
            return folder
    try:
        # Asked once and directly: with no network, a download would try again for half a minute before saying so.
        get_hf_file_metadata(hf_hub_url(name, CONFIG), timeout=constants.HF_HUB_ETAG_TIMEOUT)
        folder = Path(hf_hub_download(name, CONFIG, cache_dir=hub_cache())).parent
        for file in SIDE_FILES:
            fetch(file)
        any(all(map(fetch, group)) for group in VOCABULARY_FILES)
    except Exception as error:  # which errors a connection raises depends on the client's HTTP library
        reason = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise MlxMlmError(
            f"There is no folder {name}, and the Hub gave no tokenizer of that name ({reason}). "
            "Check the name and the network, or give a folder."
        ) from None
    return folder
