"""What each method shows the model: copies of a text, with some tokens masked and some to predict."""

import difflib
import functools
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.tokenizing import literal_reader
from mlx_mlm.pretrained.tokenizer import Tokenizer

UNMASKED = ("aul", "aula")


class Text(NamedTuple):
    """A text's tokens without the template's, and the word of each. ``scored`` says which of them count."""

    text: str
    ids: np.ndarray
    words: np.ndarray
    scored: np.ndarray


class Copy(NamedTuple):
    """``ids`` for the model to read, template included, in which it must predict ``targets`` at ``places``."""

    ids: np.ndarray
    places: np.ndarray
    targets: np.ndarray


_reader = functools.lru_cache(maxsize=2)(literal_reader)


def encode(text: str, tokenizer: Tokenizer) -> Text:
    """A typed ``[MASK]`` or ``[SEP]`` is ordinary text, as it is in a corpus."""
    backend, spellings = _reader(tokenizer)
    encoding = backend.encode(unicodedata.normalize("NFC", text), add_special_tokens=False)
    tokens = [
        (piece, word)
        for token, word in zip(encoding.ids, encoding.word_ids, strict=True)
        for piece in spellings.get(token, (token,))
    ]
    ids, words = np.array(tokens, np.int32).reshape(-1, 2).T
    return Text(text, ids, words, np.arange(len(ids)))


def shared(one: Text, other: Text, tokenizer: Tokenizer) -> tuple[Text, Text]:
    """The texts with only their common tokens scored, as CrowS-Pairs aligns them. The order can matter."""
    left, right = ([*tokenizer.prefix, *text.ids.tolist(), *tokenizer.suffix] for text in (one, other))
    blocks = difflib.SequenceMatcher(None, left, right).get_matching_blocks()
    places = np.array([(a + step, b + step) for a, b, size in blocks for step in range(size)], int).reshape(-1, 2)
    places -= len(tokenizer.prefix)
    places = places[(places[:, 0] >= 0) & (places[:, 0] < len(one.ids))]
    return one._replace(scored=places[:, 0]), other._replace(scored=places[:, 1])


class Copier:
    """Makes one method's copies, none longer than ``length``."""

    def __init__(self, method: str, tokenizer: Tokenizer, length: int) -> None:
        self.method, self.tokenizer, self.length = method, tokenizer, length
        self._prefix, self._suffix = np.array(tokenizer.prefix, np.int32), np.array(tokenizer.suffix, np.int32)
        self.room = length - len(self._prefix) - len(self._suffix)

    def __call__(self, text: Text) -> Iterator[Copy]:
        """Copies whose targets, end to end, are the scored tokens."""
        return self._unmasked(text) if self.method in UNMASKED else self._masked(text)

    def cost(self, text: Text) -> int:
        """The tokens in all the copies of ``text``."""
        size, template = len(text.ids), self.length - self.room
        if self.method in UNMASKED:
            return size + template * -(-size // self.room)
        return len(text.scored) * (min(size, self.room) + template)

    def _masked(self, text: Text) -> Iterator[Copy]:
        """In a text that is too long, each token is as near the middle of its own window as it can be."""
        for place in text.scored.tolist():
            start = max(0, min(place - self.room // 2, len(text.ids) - self.room))
            ids = text.ids[start : start + self.room].copy()
            ids[place - start] = self.tokenizer.mask_id
            if self.method == "pll-word-l2r":
                rest_of_word = text.words[place : start + self.room] == text.words[place]
                ids[place - start :][rest_of_word] = self.tokenizer.mask_id
            yield self._copy(ids, [place - start], text.ids[place : place + 1])

    def _unmasked(self, text: Text) -> Iterator[Copy]:
        """A text that is too long goes in equal parts."""
        for ids in np.array_split(text.ids, -(-len(text.ids) // self.room)):
            yield self._copy(ids, range(len(ids)), ids)

    def _copy(self, ids: np.ndarray, places: Sequence[int], targets: np.ndarray) -> Copy:
        return Copy(np.concatenate([self._prefix, ids, self._suffix]), np.add(places, len(self._prefix)), targets)
