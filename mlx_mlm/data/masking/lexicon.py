"""Finds word boundaries in any array of token ids, from the tokens' spellings in the vocabulary."""

import functools
import json
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking.sampling import changes, lengths
from mlx_mlm.pretrained.tokenizer import Tokenizer

# The kinds of a token's first and last character. _INSIDE continues the previous word. _BLANK belongs to the next word.
# _UNSPACED_LETTER is from a script without spaces. _PARTIAL is an incomplete UTF-8 character that later tokens finish.
_BREAK, _LETTER, _DIGIT, _SYMBOL, _UNSPACED_LETTER, _BLANK, _INSIDE, _PARTIAL = range(8)
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff]")
_CONTRACTIONS = (b"'s", b"'t", b"'re", b"'ve", b"'m", b"'ll", b"'d")  # words of their own in byte-level BPE
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_FROM_ALPHABET = {256 + n: byte for n, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))}
_BASE = 0x100000001B3  # of the polynomial that hashes a word's bytes


def ordinary_ids(tokenizer: Tokenizer) -> np.ndarray:
    """For every id, whether it may be masked or be a random replacement."""
    ordinary = np.ones(max(tokenizer.size, max(tokenizer.special_ids) + 1), bool)
    ordinary[list(tokenizer.special_ids)] = False
    return ordinary


class Words(NamedTuple):
    """The maskable tokens of some rows, concatenated and grouped into words.

    ``places`` and ``ids`` have an entry for each token. The other arrays have one for each word.
    """

    places: np.ndarray  # the tokens' indices in the flattened rows
    ids: np.ndarray
    starts: np.ndarray  # each word's first token, as an index into ids
    sizes: np.ndarray
    pieces: np.ndarray  # the number of each word's piece, in increasing order
    after_boundary: np.ndarray  # true for the first word after a special token or the start of a piece

    def words_left(self) -> np.ndarray:
        """For each word, the number of words from it up to the next special token or the end of the piece."""
        firsts = np.flatnonzero(self.after_boundary)
        counts = lengths(firsts, len(self.after_boundary))
        return np.repeat(firsts + counts, counts) - np.arange(len(self.after_boundary))

    def to_tokens(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Each word's value at all of its tokens, and zero elsewhere."""
        spread = np.zeros(shape, values.dtype)
        spread.ravel()[self.places] = np.repeat(values, self.sizes)
        return spread


@functools.lru_cache(maxsize=2**16)
def _kind(character: str) -> int:
    if character.isspace():
        return _BREAK
    kind = {"L": _LETTER, "M": _LETTER, "N": _DIGIT}.get(unicodedata.category(character)[0], _SYMBOL)
    return _UNSPACED_LETTER if kind == _LETTER and _UNSPACED.match(character) else kind


def _edges(spelling: bytes) -> tuple[int, int]:
    """The kinds of a token's first and last character."""
    if spelling in (b"", b" "):
        return _BREAK, _BLANK
    text = spelling.decode("utf-8", "surrogateescape")
    first, last = (_PARTIAL if "\udc80" <= edge <= "\udcff" else _kind(edge) for edge in (text[0], text[-1]))
    return _INSIDE if spelling[0] in _CONTINUATIONS else first, last


class Lexicon:
    """Finds words in the ids of one tokenizer. Get one from :func:`lexicon_of`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        backend = tokenizer.backend
        self.ordinary = ordinary_ids(tokenizer)
        subword_prefix = getattr(backend.model, "continuing_subword_prefix", None)
        word_suffix = getattr(backend.model, "end_of_word_suffix", None)
        splitter = json.loads(backend.pre_tokenizer.__getstate__()) if backend.pre_tokenizer else {}
        byte_level = '"ByteLevel"' in json.dumps(splitter)
        whole = type(backend.model).__name__ == "WordLevel"
        added = backend.get_added_tokens_decoder()
        self._spellings: list[bytes] = []
        edges = []
        for index in range(len(self.ordinary)):
            token = backend.id_to_token(index) or ""
            if index in added or whole:
                spelling, edge = token.encode(), (_BREAK, _BREAK)
            elif subword_prefix:
                continues = token.startswith(subword_prefix) and token != subword_prefix
                spelling = (token.removeprefix(subword_prefix) if continues else token).encode()
                edge = _INSIDE if continues else _BREAK, _BREAK
            elif word_suffix:
                spelling = token.removesuffix(word_suffix).encode()
                edge = _LETTER, _BREAK if token.endswith(word_suffix) else _LETTER
            elif byte_level:
                spelling = token.translate(_FROM_ALPHABET).encode("latin-1", "replace")
                edge = (_BREAK, _BREAK) if spelling in _CONTRACTIONS else _edges(spelling)
            else:
                byte = re.fullmatch("<0x([0-9A-F]{2})>", token)
                spelling = bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
                edge = _edges(spelling)
            self._spellings.append(spelling)
            edges.append(edge)
        self._first, self._last = np.array(edges, np.uint8).T.copy()

        # _joins[a, b]: whether a token that ends with kind a and the next, which begins with kind b, are one word.
        self._joins = np.zeros((8, 8), bool)
        self._joins[:, _INSIDE] = self._joins[_BLANK, _LETTER:] = True
        self._joins[_LETTER, _LETTER] = self._joins[_DIGIT, _DIGIT] = True
        # The byte-level pre-tokenizer's rule. SentencePiece splits only at spaces, so it gets BERT's rule.
        self._joins[_SYMBOL, _SYMBOL] = byte_level
        self._joins[_LETTER, _DIGIT] = self._joins[_DIGIT, _LETTER] = not byte_level

    def words(self, ids: np.ndarray, documents: np.ndarray, candidates: np.ndarray) -> Words:
        """The words among ``candidates``. A piece that begins or ends in mid-word has that part as a word."""
        places = np.flatnonzero(candidates)
        ids, opens = ids.ravel()[places], changes(documents).ravel()
        after_boundary = opens[places]
        after_boundary[1:] |= places[1:] != places[:-1] + 1
        after_boundary[:1] = True
        first, last = self._first.take(ids), self._last.take(ids)
        if (last == _PARTIAL).any():
            self._classify_split_characters(ids, after_boundary, first, last)
        begins = after_boundary.copy()
        begins[1:] |= ~self._joins.take(8 * last[:-1] + first[1:])
        starts = np.flatnonzero(begins)
        return Words(
            places, ids, starts, lengths(starts, len(ids)), np.cumsum(opens)[places[starts]], after_boundary[starts]
        )

    @functools.cached_property
    def _parts(self) -> np.ndarray:
        """For each token, the value and the count of its leading continuation bytes, and of its unfinished end."""
        parts = np.zeros((4, len(self._first)), np.int64)
        for index in np.flatnonzero((self._first == _INSIDE) | (self._last == _PARTIAL)):
            spelling = self._spellings[index]
            head = spelling[: len(spelling) - len(spelling.lstrip(_CONTINUATIONS))][:3]
            body = spelling.rstrip(_CONTINUATIONS)
            tail = spelling[len(body) - 1 :][:3] if body and self._last[index] == _PARTIAL else b""
            parts[:, index] = int.from_bytes(head, "big"), len(head), int.from_bytes(tail, "big"), len(tail)
        return parts

    def _classify_split_characters(
        self, ids: np.ndarray, after_boundary: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> None:
        """Replace _PARTIAL with the kind of the character that is split over tokens."""
        head, head_size, tail, tail_size = self._parts
        begins = np.flatnonzero(tail_size[ids])
        values, ends, active = tail[ids[begins]], begins.copy(), np.ones(len(begins), bool)
        for _ in range(3):
            following = np.minimum(ends + 1, len(ids) - 1)
            token = ids[following]
            active &= (following > ends) & ~after_boundary[following] & (head_size[token] > 0)
            values = np.where(active, values << 8 * head_size[token] | head[token], values) & (2**32 - 1)
            ends += active
            active &= (last[following] == _PARTIAL) & (tail_size[token] == 0)
        distinct, which = np.unique(values, return_inverse=True)
        characters = (int(value).to_bytes(4, "big").lstrip(b"\0").decode("utf-8", "replace") for value in distinct)
        kinds = np.array([_kind(character[:1] or " ") for character in characters], np.uint8)[which]
        first[begins] = np.where(first[begins] == _PARTIAL, kinds, first[begins])
        last[ends] = np.where(last[ends] == _PARTIAL, kinds, last[ends])

    @functools.cached_property
    def _polynomials(self) -> tuple[np.ndarray, np.ndarray]:
        """For each token, the hash of its bytes without spaces, and the number of those bytes."""
        spellings = [spelling.replace(b" ", b"") for spelling in self._spellings]
        sizes = np.array([len(spelling) for spelling in spellings])
        letters = np.frombuffer(b"".join(spellings), np.uint8).astype(np.uint64) + np.uint64(1)
        return _polynomial(letters, np.ones(len(letters), np.int64), np.cumsum(sizes) - sizes, sizes), sizes

    def identities(self, words: Words) -> np.ndarray:
        """A uint64 hash of each word's spelling. It does not depend on how the word was tokenized."""
        hashes, sizes = self._polynomials
        return mix(_polynomial(hashes[words.ids], sizes[words.ids], words.starts, words.sizes))


def _polynomial(values: np.ndarray, widths: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each segment, the sum of value * _BASE ** (the total width of the values before it), modulo 2**64."""
    before = np.concatenate([[0], np.cumsum(widths)])
    exponents = before[:-1] - np.repeat(before[starts], counts)
    powers = np.cumprod(np.full(exponents.max(initial=0) + 1, _BASE, np.uint64))
    totals = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * (powers * np.uint64(pow(_BASE, -1, 2**64)))[exponents], out=totals[1:])
    return totals[starts + counts] - totals[starts]


@functools.lru_cache(maxsize=4)
def lexicon_of(tokenizer: Tokenizer) -> Lexicon:
    return Lexicon(tokenizer)
