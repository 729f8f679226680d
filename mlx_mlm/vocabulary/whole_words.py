"""Tokens that match only as whole words. Each kind of tokenizer needs its own way to get them.

An ordinary entry will not do: WordPiece and Unigram would also match it at the start of a longer word, and so would
the merges that lead to it in BPE. All three ways are plain tokenizer.json, so transformers gives the same ids.
"""

import itertools
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import AddedToken

from mlx_mlm.common.errors import MlxMlmError

LONGEST_WORD = 48
SPACE = "▁"
MARK = "\ufdd0"  # a noncharacter, which Unicode keeps for a program's own use


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _is_word(text: str) -> bool:
    return len(text) <= LONGEST_WORD and all(map(_in_word, text)) and any(map(str.isalpha, text))


class WholeWords(ABC):
    """How one tokenizer sees words, and takes new ones."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        self.file: dict[str, Any] = json.loads(backend.to_str())

    def words(self, chunk: str) -> list[str]:
        """The normalised words that could become tokens, in some text that follows a space."""
        return [word for unit in self._units(f" {chunk}") if _is_word(word := self._word(unit))]

    def _units(self, text: str) -> list[str]:
        """What the tokenizer's model is given, one at a time."""
        normalizer = self.backend.normalizer
        text = normalizer.normalize_str(text) if normalizer else text
        return [unit for unit, _ in self.backend.pre_tokenizer.pre_tokenize_str(text)]

    @abstractmethod
    def _word(self, unit: str) -> str:
        """The word that a unit holds, or nothing."""

    @abstractmethod
    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        """A new tokenizer, in which ``words`` have the ids after the last old one, in order. Call it once."""

    def _built(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(json.dumps(self.file))


class _WordPiece(WholeWords):
    """Spaces are no part of its tokens, so an added token that must stand alone does it."""

    def _word(self, unit: str) -> str:
        return unit

    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        backend = self._built()
        backend.add_tokens([AddedToken(word, single_word=True, normalized=True) for word in words])
        return backend


class _Bpe(WholeWords):
    """An entry that no merge leads to, with ``ignore_merges``, is used only for a unit that equals it."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        super().__init__(backend)
        self.byte_level = '"ByteLevel"' in json.dumps(self.file["pre_tokenizer"])

    def _text(self, unit: str) -> str:
        return tokenizers.decoders.ByteLevel().decode([unit]) if self.byte_level else unit.replace(SPACE, " ")

    def _word(self, unit: str) -> str:
        text = self._text(unit)
        return text[1:] if text.startswith(" ") else ""

    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        model, added = self.file["model"], {token["content"]: token["id"] for token in self.file["added_tokens"]}
        if not model.get("ignore_merges"):
            self._retire({token for token in model["vocab"].keys() - added.keys() if self._would_wake(token)})
        # An added token that is not in the model is numbered after the model's last, so it would move.
        model["vocab"] |= added
        first = max(model["vocab"].values()) + 1
        model["vocab"] |= {self._units(f" {word}")[-1]: index for index, word in enumerate(words, first)}
        model["ignore_merges"] = True
        return self._built()

    def _would_wake(self, token: str) -> bool:
        """Whether the merges never lead to an old entry that ``ignore_merges`` would begin to use."""
        return len(self.backend.model.tokenize(token)) > 1 and self._units(self._text(token)) == [token]

    def _retire(self, tokens: set[str]) -> None:
        """Keep their ids, under names that no text produces."""
        model = self.file["model"]
        for token in tokens:
            index = model["vocab"].pop(token)
            model["vocab"][f"[unreachable{index}]"] = index
        model["merges"] = [pair for pair in model["merges"] if tokens.isdisjoint((*pair, "".join(pair)))]


class _Unigram(WholeWords):
    """The normaliser puts a mark before each whole new word, and only the new pieces hold that mark."""

    def _word(self, unit: str) -> str:
        # A unit runs up to the next space, so punctuation may follow the word.
        if not unit.startswith(SPACE):
            return ""
        word = "".join(itertools.takewhile(_in_word, unit[1:]))
        return "" if unit.startswith("_", 1 + len(word)) else word

    def extended(self, words: Sequence[str]) -> tokenizers.Tokenizer:
        file, pieces = self.file, self.file["model"]["vocab"]
        lowest = min(score for _, score in pieces)
        # An added token that is not in the model is numbered after the model's last, so it would move.
        pieces += [[token["content"], lowest] for token in file["added_tokens"] if token["id"] >= len(pieces)]
        pieces += [[SPACE + MARK + word, 0.0] for word in words]
        # The first word of a text counts only if the tokenizer gives it a space.
        before = rf"(?<![^\s{SPACE}])" if '"always"' in json.dumps(file["pre_tokenizer"]) else rf"(?<=[\s{SPACE}])"
        pattern = rf"{before}(?={_any_of(sorted(words))}(?![\p{{L}}\p{{M}}\p{{N}}_]))"
        marking = {"type": "Replace", "pattern": {"Regex": pattern}, "content": MARK}
        unmarking = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        file["normalizer"] = {"type": "Sequence", "normalizers": [*filter(None, [file["normalizer"]]), marking]}
        file["decoder"] = {"type": "Sequence", "decoders": [unmarking, *filter(None, [file["decoder"]])]}
        return self._built()


def _any_of(words: Sequence[str]) -> str:
    """A pattern for sorted words that shares their beginnings, so that its cost does not grow with their number."""
    if len(words) == 1:
        return re.escape(words[0])
    groups = itertools.groupby(words, lambda word: word[:1])
    return f"(?:{'|'.join(re.escape(first) + _any_of([word[1:] for word in group]) for first, group in groups)})"


_KINDS: dict[str, type[WholeWords]] = {"WordPiece": _WordPiece, "BPE": _Bpe, "Unigram": _Unigram}


def whole_words(backend: tokenizers.Tokenizer, name: str) -> WholeWords:
    model = backend.model
    kind = _KINDS.get(type(model).__name__)
    affixed = kind is _Bpe and (model.continuing_subword_prefix or model.end_of_word_suffix)
    if kind is None or affixed or backend.pre_tokenizer is None:
        raise MlxMlmError(
            f"The tokenizer of {name} cannot be extended: it is not the WordPiece, byte-level BPE or Unigram that "
            "splits text into words first. Choose another --model."
        )
    return kind(backend)
