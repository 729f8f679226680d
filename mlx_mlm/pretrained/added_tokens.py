"""The added and special tokens that a tokenizer's config files list, applied in the order that transformers uses."""

import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, models

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.text_files import GET_AGAIN

log = logging.getLogger(__name__)

ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
DECODER = "added_tokens_decoder"  # a key of tokenizer_config.json: id -> token
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def content(token: Any, folder: Path) -> str:
    """The text of a token, which the files give as a string or as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str) or any("\ud800" <= character <= "\udfff" for character in text):
        raise MlxMlmError(f"The tokenizer in {folder} has {token!r} where a token's text should be. {GET_AGAIN}")
    return text


def _flags(token: Any) -> dict[str, bool]:
    if isinstance(token, AddedToken):
        return {flag: getattr(token, flag) for flag in _FLAGS}
    return {flag: bool(token[flag]) for flag in _FLAGS if isinstance(token, dict) and flag in token}


def named_specials(options: Mapping[str, Any]) -> Iterator[Any]:
    """The tokens of the roles, then those of other keys such as ``entity_token``, then those of the lists."""
    yield from (options[role] for role in ROLES if options.get(role))
    for key, token in options.items():
        if key.endswith("_token") and key not in ROLES and token and isinstance(token, str | dict):
            yield token
    for key in ("extra_special_tokens", "additional_special_tokens"):
        listed = options.get(key)
        if isinstance(listed, list | dict):
            yield from listed.values() if isinstance(listed, dict) else listed


def listed_tokens(options: Mapping[str, Any], old_list: Mapping[str, Any], folder: Path) -> dict[int, AddedToken]:
    """By id: those of added_tokens_decoder; or, if there is no such key, those of added_tokens.json."""
    special = {content(token, folder) for token in named_specials(options)}
    try:
        if DECODER in options:
            entries = {int(index): dict(entry) for index, entry in options[DECODER].items()}
        else:
            entries = {int(index): {"content": text, "special": text in special} for text, index in old_list.items()}
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise MlxMlmError(f"The list of added tokens in {folder} cannot be read. {GET_AGAIN}") from None
    return {index: AddedToken(content(entry, folder), **_flags(entry)) for index, entry in sorted(entries.items())}


def without_unlisted(backend: tokenizers.Tokenizer, keep: set[str], folder: Path) -> tokenizers.Tokenizer:
    """A named class that finds added_tokens_decoder takes no added token from tokenizer.json."""
    added = backend.get_added_tokens_decoder().values()
    dropped = {token.content for token in added if token.content not in keep and not token.special}
    if not dropped:
        return backend
    log.warning(
        "The tokenizer.json in %s adds tokens that %s lacks, such as %r. As in transformers 5, they are not used.",
        *(folder, DECODER, min(dropped)),
    )
    described = json.loads(backend.to_str())
    described["added_tokens"] = [each for each in described["added_tokens"] if each["content"] not in dropped]
    return tokenizers.Tokenizer.from_str(json.dumps(described))


def add_to_vocabulary(backend: tokenizers.Tokenizer, listed: Mapping[int, AddedToken], folder: Path) -> None:
    """For a tokenizer with no tokenizer.json. Each token must get its listed id."""
    backend.add_tokens(list(listed.values()))
    for index, token in listed.items():
        if backend.token_to_id(token.content) != index:
            raise MlxMlmError(
                f"The tokenizer in {folder} adds {token.content!r} as id {index}, but its vocabulary makes it "
                f"{backend.token_to_id(token.content)}. Check that its files come from the same model."
            )


def add_to_json(backend: tokenizers.Tokenizer, listed: Mapping[int, AddedToken], folder: Path, *, wins: bool) -> None:
    """Add what tokenizer.json lacks, at the next ids. If the list ``wins``, its flags replace the file's."""
    own = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    changed = []
    for index, token in listed.items():
        if token.content in own:
            if wins and _flags(token) != _flags(own[token.content]):
                changed.append(token)
        elif backend.token_to_id(token.content) is None and (other := backend.id_to_token(index)) is not None:
            log.warning(
                "The tokenizer in %s lists %r as id %d, which is %r in tokenizer.json. That entry is not used.",
                *(folder, token.content, index, other),
            )
        else:
            changed.append(token)
    backend.add_tokens(changed)


def add_specials(backend: tokenizers.Tokenizer, tokens: list[Any], folder: Path, *, rows: int | None) -> None:
    """Give the next ids to the ``tokens`` that the vocabulary lacks, while the model's ``rows`` have room."""
    size, skipped = backend.get_vocab_size(), []
    new = {content(token, folder): token for token in tokens}
    fitting: list[AddedToken] = []
    for text, token in new.items():
        if not text or backend.token_to_id(text) is not None:
            continue
        if rows is None or size + len(fitting) < rows:
            fitting.append(AddedToken(text, **{"normalized": False} | _flags(token) | {"special": True}))
        else:
            skipped.append(text)
    backend.add_special_tokens(fitting)
    if skipped:
        log.warning(
            "The tokenizer in %s names special tokens for which the model has no embeddings, such as %r. "
            "They are read as ordinary text.",
            *(folder, skipped[0]),
        )


def mark_special(backend: tokenizers.Tokenizer, tokens: list[Any], folder: Path, *, mask: str) -> None:
    """Make special those of ``tokens`` that are in the vocabulary. The first mention of a token gives its flags."""
    added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    marked: dict[str, AddedToken] = {}
    for token in tokens:
        text = content(token, folder)
        if text in marked or backend.token_to_id(text) is None or (text in added and added[text].special):
            continue
        # Where a space is part of the next token, the mask stands for that space too.
        usual = {"normalized": False, "lstrip": text == mask and not isinstance(backend.model, models.WordPiece)}
        marked[text] = AddedToken(text, **usual | _flags(added.get(text, token)) | {"special": True})
    backend.add_special_tokens(list(marked.values()))
