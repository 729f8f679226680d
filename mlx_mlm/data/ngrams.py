"""Hashed counts of words and pairs of words, for a stream of texts in any script and with no tokenizer."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.hashing import mix

BUCKETS = 2**20
BATCH_CHARACTERS = 2**16

_UNSEEN, _SPACE, _LETTER, _ALONE = range(4)
# Thai, Lao, Myanmar, Khmer, kana and Chinese characters, which are written without spaces between words.
_UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]"
)
_BASE = 0x9E3779B97F4A7C15


class Ngrams(NamedTuple):
    """The n-grams of a batch of pieces of text. A piece is a text, or a part of a long one."""

    buckets: np.ndarray
    """(words, 2): the bucket of each word, and of the pair that it ends. A piece's first word has BUCKETS for that."""
    words: np.ndarray
    """How many words each piece has."""
    texts: np.ndarray
    """The number of each piece's text, from 0."""


def ngrams(texts: Iterable[str]) -> Iterator[Ngrams]:
    """A word is a run of letters and digits, in lower case. Any other visible character is a word by itself."""
    kinds = np.full(0x110000, _UNSEEN, np.uint8)
    pieces: list[str] = []
    numbers: list[int] = []
    size = 0
    for number, text in enumerate(texts):
        for start in range(0, len(text), BATCH_CHARACTERS):
            piece = text[start : start + BATCH_CHARACTERS].lower()
            pieces.append(piece)
            numbers.append(number)
            size += len(piece) + 1
            if size >= BATCH_CHARACTERS:
                yield Ngrams(*_hashed(pieces, kinds), np.array(numbers))
                pieces, numbers, size = [], [], 0
    if pieces:
        yield Ngrams(*_hashed(pieces, kinds), np.array(numbers))


def _kind(character: str) -> int:
    if character.isspace():
        return _SPACE
    if unicodedata.category(character)[0] in "LMN" and not _UNSPACED.match(character):
        return _LETTER
    return _ALONE


@functools.cache
def _powers(base: int) -> np.ndarray:
    """Enough for any batch: less than a full one, and then a piece that lower case has made twice as long."""
    return np.cumprod(np.full(3 * BATCH_CHARACTERS + 2, base, np.uint64))


def _hashed(pieces: list[str], known_kinds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ``buckets`` and ``words`` of :class:`Ngrams`. ``known_kinds`` gains the characters that are new."""
    codes = np.frombuffer(f" {' '.join(pieces)} ".encode("utf-32-le", "surrogatepass"), "<u4").astype(np.int64)
    kinds = known_kinds.take(codes)
    if not kinds.all():
        for code in np.unique(codes[kinds == _UNSEEN]).tolist():
            known_kinds[code] = _kind(chr(code))
        kinds = known_kinds.take(codes)
    is_letter = kinds == _LETTER
    is_visible = kinds != _SPACE
    starts = np.flatnonzero(is_visible[1:] & ~(is_letter[1:] & is_letter[:-1])) + 1
    # A word's hash is a polynomial in its characters, modulo 2**64. Dividing by a power makes it the same anywhere.
    codes *= is_visible
    sums = codes.view(np.uint64)
    sums *= _powers(_BASE)[: len(codes)]
    np.cumsum(sums, out=sums)
    hashes = np.diff(sums[starts - 1], append=sums[-1:]) * _powers(pow(_BASE, -1, 2**64))[starts]
    hashes = mix(hashes)

    buckets = np.empty((len(starts) + 1, 2), np.int64)  # The spare row is for pieces at the end that have no word.
    buckets[:-1, 0] = hashes & np.uint64(BUCKETS - 1)
    buckets[1:-1, 1] = (hashes[:-1] * np.uint64(_BASE) + hashes[1:]) >> np.uint64(32) & np.uint64(BUCKETS - 1)
    bounds = np.searchsorted(starts, np.cumsum([1, *(len(piece) + 1 for piece in pieces)]))
    buckets[bounds[:-1], 1] = BUCKETS
    return buckets[:-1], np.diff(bounds)
