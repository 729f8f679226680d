"""Pipelines for checkpoints that ship a vocabulary but no tokenizer.json."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.pretrained.text_files import GET_AGAIN, read_object, read_text, split_lines

log = logging.getLogger(__name__)


def _lines(path: Path) -> list[str]:
    lines = [line.strip(" \t") for line in split_lines(read_text(path))]
    while lines and not lines[-1]:
        lines.pop()
    return lines


def wordpiece(path: Path, options: Mapping[str, Any], unknown: str) -> tokenizers.Tokenizer:
    """BERT's pipeline, from a vocab.txt whose line numbers are the ids."""
    tokens = _lines(path)
    vocabulary = {token: index for index, token in enumerate(tokens)}
    # Of a repeated token the last line counts, as in transformers. The others keep their ids under names that no
    # text produces, since a vocabulary with gaps gives new tokens ids that are taken.
    vocabulary |= {f"[repeated{index}]": index for index, token in enumerate(tokens) if vocabulary[token] != index}
    if unknown not in vocabulary:
        raise MlxMlmError(f"{path} has no line {unknown!r}. It must hold one token on each line, and nothing else.")
    lowercase = options.get("do_lower_case")
    if lowercase is None:
        capitals = sum(token != token.lower() for token in tokens if not token.startswith(("[", "<")))
        lowercase = capitals < 0.01 * len(tokens)
        log.info(
            "The tokenizer does not set do_lower_case. Its vocabulary is %s.",
            "in lower case, so text is lower-cased" if lowercase else "cased, so text keeps its case",
        )
    backend = tokenizers.Tokenizer(models.WordPiece(vocabulary, unk_token=unknown))
    backend.normalizer = normalizers.BertNormalizer(
        lowercase=lowercase,
        strip_accents=options.get("strip_accents"),
        handle_chinese_chars=options.get("tokenize_chinese_chars") is not False,
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def byte_level(vocabulary_path: Path, merges_path: Path, options: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """RoBERTa's pipeline, from vocab.json and merges.txt."""
    vocabulary, merges = read_object(vocabulary_path), []
    for number, line in enumerate(_lines(merges_path), 1):
        if not line or (number == 1 and line.startswith("#version")):
            continue
        left, _, right = line.partition(" ")
        if not (left in vocabulary and right in vocabulary and left + right in vocabulary):
            raise MlxMlmError(f"{merges_path}, line {number}, is no pair of tokens from vocab.json. {GET_AGAIN}")
        merges.append((left, right))
    if not all(type(index) is int and 0 <= index < 2**31 for index in vocabulary.values()):
        raise MlxMlmError(f"{vocabulary_path} must map each token to its id. {GET_AGAIN}")
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(options.get("add_prefix_space")))
    backend.decoder = decoders.ByteLevel()
    return backend
