"""Loads a tokenizer without its model, and turns texts into token ids on every core and in bounded memory."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np
import tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.config_files import CONFIG
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.text_files import read_object
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.pretrained.tokenizer_files import read_tokenizer


class _TransformersTokenizer(Protocol):
    backend_tokenizer: Any
    special_tokens_map: Any


TokenizerLike = Tokenizer | str | os.PathLike[str] | _TransformersTokenizer


def as_tokenizer(source: TokenizerLike) -> Tokenizer:
    if isinstance(source, Tokenizer):
        return source
    if isinstance(source, str | os.PathLike):
        return load_tokenizer(os.fspath(source))[0]
    if not hasattr(source, "backend_tokenizer"):
        raise MlxMlmError(
            f"A {type(source).__name__} cannot be used as the tokenizer. "
            "Give a model's folder or Hub id, or a fast tokenizer of transformers."
        )
    roles = {role: token for role, token in source.special_tokens_map.items() if isinstance(token, str)}
    if not {"mask_token", "pad_token"} <= roles.keys():
        raise MlxMlmError("The tokenizer needs a mask_token and a pad_token. Set both.")
    # Make a copy, so that the caller's tokenizer keeps its padding and truncation.
    return Tokenizer(tokenizers.Tokenizer.from_str(source.backend_tokenizer.to_str()), roles)


def load_tokenizer(name: str) -> tuple[Tokenizer, str]:
    """The tokenizer of a folder or a Hub id, and the model's type."""
    folder = find_model(name, weights=False)
    model_type = str(read_object(folder / CONFIG).get("model_type")) if (folder / CONFIG).is_file() else "bert"
    return read_tokenizer(folder, model_type if model_type in FAMILIES else "bert")[0], model_type


# The tokenizers library needs about 100 bytes of memory for each character, and uses one core for each text.
PART_CHARACTERS = 16_384
# It is fastest on short texts, so a long text is cut into parts of this size if it has spaces.
SHORT_PART_CHARACTERS = 2048
BATCH_CHARACTERS = 1_000_000
BATCH_TEXTS = 16_384

# Where to cut a long text, best first. Tokenizers of every family end a token before a single space between words.
_CUTS = (re.compile(r"(?s).*\w(?= \w)"), re.compile(r"(?s).*\S(?=\s)"), re.compile(r"(?s).*\w(?=\W)"))


def tokenize(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield batches of ``ids`` (tokens,), and the offsets in them at which a text ends (texts,).

    A long text can continue over several batches. The ids hold no special token except the unknown token.
    """
    backend, spellings = plain_text_tokenizer(tokenizer)
    special = np.array(list(spellings))

    def collect(encoding: Future, is_last: list[bool]) -> tuple[np.ndarray, np.ndarray]:
        parts = [part.ids for part in encoding.result()]
        ends = np.cumsum([len(part) for part in parts])
        ids = np.fromiter(itertools.chain.from_iterable(parts), np.int32, ends[-1])
        if np.isin(ids, special).any():
            parts = [[new for old in part for new in spellings.get(old, (old,))] for part in parts]
            ends = np.cumsum([len(part) for part in parts])
            ids = np.fromiter(itertools.chain.from_iterable(parts), np.int32, ends[-1])
        return ids, ends[is_last]

    # The library releases the GIL, so reading and writing overlap with its work.
    with ThreadPoolExecutor(1) as pool:
        previous = None
        for parts, is_last in _batches(texts):
            started = pool.submit(backend.encode_batch_fast, parts, add_special_tokens=False), is_last
            if previous:
                yield collect(*previous)
            previous = started
        if previous:
            yield collect(*previous)


def plain_text_tokenizer(tokenizer: Tokenizer) -> tuple[tokenizers.Tokenizer, dict[int, list[int]]]:
    """A tokenizer that treats special tokens in text as plain text, and replacement ids for any that it still gives."""
    # A copy, because other users of the tokenizer need a mask token in text to stay a mask token.
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    backend.encode_special_tokens = True
    return backend, _spellings(tokenizer)


def _spellings(tokenizer: Tokenizer) -> dict[int, list[int]]:
    """The ids of each control token's letters. A Unigram model finds ``<mask>`` in text even when told not to."""
    backend = tokenizer.backend
    control = tokenizer.special_ids - {tokenizer.unk_id}
    spellings = {}
    for token in control:
        letters = [backend.token_to_id(letter) for letter in backend.id_to_token(token) or ""]
        known = [tokenizer.unk_id if letter is None or letter in control else letter for letter in letters]
        spellings[token] = [letter for letter in known if letter is not None]
    return spellings


def _batches(texts: Iterable[str]) -> Iterator[tuple[list[str], list[bool]]]:
    """Batches of parts of texts, with a flag for each part that says whether it ends its text."""
    parts: list[str] = []
    is_last: list[bool] = []
    size = 0
    for text in texts:
        start = 0
        while start < len(text):
            end = len(text) if len(text) - start <= PART_CHARACTERS else _cut(text, start)
            parts.append(text[start:end])
            is_last.append(end == len(text))
            size += end - start
            start = end
            if size >= BATCH_CHARACTERS or len(parts) >= BATCH_TEXTS:
                yield parts, is_last
                parts, is_last, size = [], [], 0
    if parts:
        yield parts, is_last


def _cut(text: str, start: int) -> int:
    if found := _CUTS[0].match(text, start, start + min(SHORT_PART_CHARACTERS, PART_CHARACTERS)):
        return found.end()
    for pattern in _CUTS:
        if found := pattern.match(text, start, start + PART_CHARACTERS):
            return found.end()
    return start + PART_CHARACTERS
