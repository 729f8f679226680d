"""A tokenizer with its special tokens, and T5's sentinel tokens. ``tokenizer_files`` reads and writes the files."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import json
import unicodedata
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, normalizers, processors

from mlx_mlm.common.errors import MlxMlmError

SENTINELS = 100  # in T5's own vocabulary
SENTINEL_PATTERN = r"<extra_id_\d+>"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Conventions:
    """The settings of tokenizer_config.json that tokenizer.json cannot hold."""

    max_length: int | None = None  # model_max_length
    truncation_side: str = "right"
    padding_side: str = "right"  # We never pad on a side, so this is only written back.
    token_types: bool = True  # whether the model is told which text of a pair a token belongs to
    split_special_tokens: bool = False  # whether a typed [SEP] is ordinary text


class Tokenizer:
    """A ``tokenizers`` pipeline, with the roles of its special tokens.

    ``special_tokens`` maps Hugging Face's role names (``mask_token``, ``pad_token``, ``unk_token``, ...) to tokens.
    """

    def __init__(
        self, backend: tokenizers.Tokenizer, special_tokens: Mapping[str, str], conventions: Conventions | None = None
    ) -> None:
        # Files often carry the padding and truncation of their last caller.
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = False
        self.backend = backend
        self.conventions = conventions or Conventions()
        self.special_tokens = dict(special_tokens)
        roles: dict[str, Any] = {role: backend.token_to_id(token) for role, token in special_tokens.items()}
        self.mask_id: int = roles["mask_token"]
        self.pad_id: int = roles["pad_token"]
        self.unk_id: int | None = roles.get("unk_token")
        self.size: int = backend.get_vocab_size()
        model = backend.model
        self.subword_prefix = model.continuing_subword_prefix if isinstance(model, models.WordPiece) else None
        # What the template puts before and after a single text, such as [CLS] and [SEP].
        wrapped = backend.encode(special_tokens["mask_token"])
        middle = wrapped.ids.index(self.mask_id)
        self.prefix: tuple[int, ...] = tuple(wrapped.ids[:middle])
        self.suffix: tuple[int, ...] = tuple(wrapped.ids[middle + 1 :])
        self.last_type: int = wrapped.type_ids[-1]
        # The template for a pair, with a mask for each text.
        pair = backend.encode(special_tokens["mask_token"], special_tokens["mask_token"])
        self.pair_ids: list[int] = pair.ids
        self.pair_types: list[int] = pair.type_ids
        added = [index for index, token in backend.get_added_tokens_decoder().items() if token.special]
        self.special_ids: frozenset[int] = frozenset([*roles.values(), *added, *wrapped.ids, *pair.ids])
        backend.encode_special_tokens = self.conventions.split_special_tokens
        # Copies are kept for the next call, since making one takes longer than running a model on a short text.
        self._truncating: dict[int, tokenizers.Tokenizer] = {}
        self._lower_casing: Tokenizer | None = None

    @property
    def cls_last(self) -> bool:
        """Whether [CLS] ends a text, as in XLNet."""
        return not self.prefix and self.suffix[-1:] == (
            self.backend.token_to_id(self.special_tokens.get("cls_token", "")),
        )

    def with_backend(self, backend: tokenizers.Tokenizer) -> "Tokenizer":
        return Tokenizer(backend, self.special_tokens, self.conventions)

    def with_max_length(self, length: int | None) -> "Tokenizer":
        changed = copy.copy(self)
        changed.conventions = dataclasses.replace(self.conventions, max_length=length)
        changed._lower_casing = None
        return changed

    def truncating(self, length: int) -> tokenizers.Tokenizer:
        """A copy of the backend that cuts texts to ``length`` tokens. It is shared, so it must not be changed."""
        backend = self._truncating.get(length)
        if backend is None:
            backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
            backend.enable_truncation(length, direction=self.conventions.truncation_side)
            backend.encode_special_tokens = self.conventions.split_special_tokens
            self._truncating = {length: backend}
        return backend

    def lower_casing(self) -> "Tokenizer":
        """A copy that lower-cases text first."""
        if self._lower_casing is None:
            backend = tokenizers.Tokenizer.from_str(self.backend.to_str())
            own = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
            self._lower_casing = self.with_backend(backend)
        return self._lower_casing

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for two tokenizers that give every text the same ids."""
        return hashlib.sha256(self.backend.to_str().encode()).hexdigest()


def without_mask_token(tokenizer: Tokenizer) -> Tokenizer:
    """A byte-level tokenizer that lacks its mask token. The unknown token, which no text needs, takes that role."""
    if tokenizer.unk_id is None or not isinstance(tokenizer.backend.model, models.BPE):
        return tokenizer
    described, roles = json.loads(tokenizer.backend.to_str()), tokenizer.special_tokens
    described["added_tokens"] = [each for each in described["added_tokens"] if each["id"] != tokenizer.mask_id]
    described["model"]["vocab"].pop(roles["mask_token"], None)
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    return Tokenizer(backend, roles | {"mask_token": roles["unk_token"]}, tokenizer.conventions)


def is_word_character(character: str) -> bool:
    """Whether it is a letter, a combining mark or a digit."""
    return unicodedata.category(character)[0] in "LMN"


def sentinel(number: int) -> str:
    return f"<extra_id_{number}>"


def sentinel_ids(tokenizer: Tokenizer) -> list[int]:
    """The sentinels' ids in order of use. They are found by name, because they need not be the last ids."""
    found = (tokenizer.backend.token_to_id(sentinel(number)) for number in itertools.count())
    return list(iter(found.__next__, None))


def check_sentinels(tokenizer: Tokenizer, name: str) -> None:
    if not sentinel_ids(tokenizer) or tokenizer.prefix or len(tokenizer.suffix) != 1:
        raise MlxMlmError(
            f"The tokenizer of {name} cannot fill spans. That needs sentinels, starting with {sentinel(0)}, and "
            "one special token at the end of a text, with none before it. Choose a T5 that has its own tokenizer."
        )


def set_end_token(backend: tokenizers.Tokenizer, end: str) -> None:
    backend.post_processor = processors.TemplateProcessing(
        single=["$A", end], pair=["$A", end, "$B", end], special_tokens=[(end, backend.token_to_id(end))]
    )


def set_cls_last(backend: tokenizers.Tokenizer, sep: str, cls: str) -> None:
    """XLNet's template. The last token has a type of its own."""
    backend.post_processor = processors.TemplateProcessing(
        single=["$A:0", f"{sep}:0", f"{cls}:2"],
        pair=["$A:0", f"{sep}:0", "$B:1", f"{sep}:1", f"{cls}:2"],
        special_tokens=[(token, backend.token_to_id(token)) for token in (sep, cls)],
    )


def with_cls_last(tokenizer: Tokenizer) -> Tokenizer:
    """Adapt any tokenizer for XLNet. transformers' classifier reads a row's last token, so padding goes on the left."""
    roles = tokenizer.special_tokens
    if not {"sep_token", "cls_token"} <= roles.keys():
        raise MlxMlmError("XLNet ends a text with two tokens. Give a --tokenizer with a sep_token and a cls_token.")
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    set_cls_last(backend, roles["sep_token"], roles["cls_token"])
    return Tokenizer(backend, roles, Conventions(padding_side="left"))


def with_sentinels(original: tokenizers.Tokenizer, roles: Mapping[str, str]) -> Tokenizer:
    """Adapt any tokenizer for T5. New sentinels take the last ids, in descending order."""
    backend = tokenizers.Tokenizer.from_str(original.to_str())
    end = roles.get("eos_token") or roles.get("sep_token")
    if end is None:
        raise MlxMlmError("T5 needs a token to end a text with. Give a --tokenizer with an eos_token or a sep_token.")
    if backend.token_to_id(sentinel(0)) is None:
        numbers = reversed(range(SENTINELS))
        backend.add_special_tokens([AddedToken(sentinel(n), normalized=False, lstrip=True) for n in numbers])
    set_end_token(backend, end)
    kept = {role: roles[role] for role in ("pad_token", "unk_token") if role in roles}
    return Tokenizer(backend, kept | {"eos_token": end, "mask_token": sentinel(0)})
