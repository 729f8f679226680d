"""A tokenizer as the rest of the project sees it. Reading and writing its files is in ``tokenizer_files``."""

import functools
import hashlib
from collections.abc import Mapping
from typing import Any

import tokenizers


class Tokenizer:
    """A ``tokenizers`` pipeline, with the roles of its special tokens.

    ``special_tokens`` maps Hugging Face's role names (``mask_token``, ``pad_token``, ``unk_token``, ...) to tokens.
    """

    def __init__(self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str]) -> None:
        # Files often carry the padding and truncation of their last caller.
        backend.no_padding()
        backend.no_truncation()
        self.backend = backend
        self.special_tokens = dict(special_tokens)
        roles: dict[str, Any] = {role: backend.token_to_id(token) for role, token in special_tokens.items()}
        self.mask_id: int = roles["mask_token"]
        self.pad_id: int = roles["pad_token"]
        self.unk_id: int | None = roles.get("unk_token")
        added = backend.get_added_tokens_decoder()
        self.special_ids: frozenset[int] = frozenset(roles.values()) | {i for i in added if added[i].special}
        self.size: int = backend.get_vocab_size()
        # What the template puts before and after a single text, such as [CLS] and [SEP].
        wrapped = backend.encode(special_tokens["mask_token"])
        middle = wrapped.ids.index(self.mask_id)
        self.prefix: tuple[int, ...] = tuple(wrapped.ids[:middle])
        self.suffix: tuple[int, ...] = tuple(wrapped.ids[middle + 1 :])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give every text the same ids."""
        return hashlib.sha256(self.backend.to_str().encode()).hexdigest()
