"""A tokenizer from what a user has at hand, without a model's weights."""

import os
from typing import Any, Protocol

import tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.text_files import read_object
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer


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
    folder = find_model(name, weights=False)
    model_type = str(read_object(folder / CONFIG).get("model_type")) if (folder / CONFIG).is_file() else "bert"
    return read_tokenizer(folder, model_type if model_type in FAMILIES else "bert")[0], model_type
