"""Where words begin, told from token ids by how the tokenizer's vocabulary spells them.

Nothing has to be stored with a corpus, and any array of ids will do.
"""

import functools
import json
import re
import unicodedata
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking.sampling import changes, lengths
from mlx_mlm.pretrained.tokenizer import Tokenizer

# What a token begins or ends with. _INSIDE continues the word before it; _BLANK belongs to the word after it;
# _ALONE is a character of a script that has no spaces; _PART is some bytes of a character that other tokens finish.
_BREAK, _LETTER, _DIGIT, _SIGN, _ALONE, _BLANK, _INSIDE, _PART = range(8)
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
    """The candidate tokens of some rows, end to end, as words. All but ``places`` and ``ids`` are (words,)."""

    places: np.ndarray  # of the tokens, in the flattened rows
    ids: np.ndarray
    starts: np.ndarray  # among those tokens
    sizes: np.ndarray
    pieces: np.ndarray  # a number that rises from piece to piece
    fresh: np.ndarray  # true where the word before is not its neighbour: a special token or a boundary lies between

    def room(self) -> np.ndarray:
        """How many words there are from each up to the next special token or boundary."""
        firsts = np.flatnonzero(self.fresh)
        counts = lengths(firsts, len(self.fresh))
        return np.repeat(firsts + counts, counts) - np.arange(len(self.fresh))

    def over_tokens(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Each word's value at all of its tokens, and zero elsewhere."""
        spread = np.zeros(shape, values.dtype)
        spread.ravel()[self.places] = np.repeat(values, self.sizes)
        return spread


@functools.lru_cache(maxsize=2**16)
def _kind(character: str) -> int:
    if character.isspace():
        return _BREAK
    kind = {"L": _LETTER, "M": _LETTER, "N": _DIGIT}.get(unicodedata.category(character)[0], _SIGN)
    return _ALONE if kind == _LETTER and _UNSPACED.match(character) else kind


def _edges(spelling: bytes) -> tuple[int, int]:
    """What a token begins and ends with."""
    if spelling in (b"", b" "):
        return _BREAK, _BLANK
    text = spelling.decode("utf-8", "surrogateescape")
    first, last = (_PART if "\udc80" <= edge <= "\udcff" else _kind(edge) for edge in (text[0], text[-1]))
    return _INSIDE if spelling[0] in _CONTINUATIONS else first, last


class Lexicon:
    """Finds words in the ids of one tokenizer. Get one from :func:`lexicon_of`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        backend = tokenizer.backend
        self.ordinary = ordinary_ids(tokenizer)
        inner = getattr(backend.model, "continuing_subword_prefix", None)
        closing = getattr(backend.model, "end_of_word_suffix", None)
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
            elif inner:
                continues = token.startswith(inner) and token != inner
                spelling = (token.removeprefix(inner) if continues else token).encode()
                edge = _INSIDE if continues else _BREAK, _BREAK
            elif closing:
                spelling = token.removesuffix(closing).encode()
                edge = _LETTER, _BREAK if token.endswith(closing) else _LETTER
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
        self._joins[_SIGN, _SIGN] = byte_level
        self._joins[_LETTER, _DIGIT] = self._joins[_DIGIT, _LETTER] = not byte_level

    def words(self, ids: np.ndarray, documents: np.ndarray, candidates: np.ndarray) -> Words:
        """The words among ``candidates``. A piece that begins or ends in mid-word has that part as a word."""
        places = np.flatnonzero(candidates)
        ids, opens = ids.ravel()[places], changes(documents).ravel()
        fresh = opens[places]
        fresh[1:] |= places[1:] != places[:-1] + 1
        fresh[:1] = True
        first, last = self._first.take(ids), self._last.take(ids)
        if (last == _PART).any():
            self._classify_split_characters(ids, fresh, first, last)
        begins = fresh.copy()
        begins[1:] |= ~self._joins.take(8 * last[:-1] + first[1:])
        starts = np.flatnonzero(begins)
        return Words(places, ids, starts, lengths(starts, len(ids)), np.cumsum(opens)[places[starts]], fresh[starts])

    @functools.cached_property
    def _parts(self) -> np.ndarray:
        """For each token, the value and the count of its leading continuation bytes, and of its unfinished end."""
        parts = np.zeros((4, len(self._first)), np.int64)
        for index in np.flatnonzero((self._first == _INSIDE) | (self._last == _PART)):
            spelling = self._spellings[index]
            head = spelling[: len(spelling) - len(spelling.lstrip(_CONTINUATIONS))][:3]
            body = spelling.rstrip(_CONTINUATIONS)
            tail = spelling[len(body) - 1 :][:3] if body and self._last[index] == _PART else b""
            parts[:, index] = int.from_bytes(head, "big"), len(head), int.from_bytes(tail, "big"), len(tail)
        return parts

    def _classify_split_characters(
        self, ids: np.ndarray, fresh: np.ndarray, first: np.ndarray, last: np.ndarray
    ) -> None:
        """Replace _PART with the kind of the character that is split over tokens."""
        head, head_size, tail, tail_size = self._parts
        begins = np.flatnonzero(tail_size[ids])
        values, ends, going = tail[ids[begins]], begins.copy(), np.ones(len(begins), bool)
        for _ in range(3):
            following = np.minimum(ends + 1, len(ids) - 1)
            token = ids[following]
            going &= (following > ends) & ~fresh[following] & (head_size[token] > 0)
            values = np.where(going, values << 8 * head_size[token] | head[token], values) & (2**32 - 1)
            ends += going
            going &= (last[following] == _PART) & (tail_size[token] == 0)
        distinct, which = np.unique(values, return_inverse=True)
        characters = (int(value).to_bytes(4, "big").lstrip(b"\0").decode("utf-8", "replace") for value in distinct)
        kinds = np.array([_kind(character[:1] or " ") for character in characters], np.uint8)[which]
        first[begins] = np.where(first[begins] == _PART, kinds, first[begins])
        last[ends] = np.where(last[ends] == _PART, kinds, last[ends])

    @functools.cached_property
    def _polynomials(self) -> tuple[np.ndarray, np.ndarray]:
        """The hash of each token's bytes without spaces, and how many those are."""
        spellings = [spelling.replace(b" ", b"") for spelling in self._spellings]
        sizes = np.array([len(spelling) for spelling in spellings])
        letters = np.frombuffer(b"".join(spellings), np.uint8).astype(np.uint64) + np.uint64(1)
        return _polynomial(letters, np.ones(len(letters), np.int64), np.cumsum(sizes) - sizes, sizes), sizes

    def identities(self, words: Words) -> np.ndarray:
        """A uint64 for each word, equal for the same spelling however it was cut into tokens."""
        hashes, sizes = self._polynomials
        return mix(_polynomial(hashes[words.ids], sizes[words.ids], words.starts, words.sizes))


def _polynomial(values: np.ndarray, widths: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """For each stretch, the sum of each value times the base to the power of the widths before it, modulo 2**64."""
    before = np.concatenate([[0], np.cumsum(widths)])
    exponents = before[:-1] - np.repeat(before[starts], counts)
    powers = np.cumprod(np.full(exponents.max(initial=0) + 1, _BASE, np.uint64))
    totals = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * (powers * np.uint64(pow(_BASE, -1, 2**64)))[exponents], out=totals[1:])
    return totals[starts + counts] - totals[starts]


@functools.lru_cache(maxsize=4)
def lexicon_of(tokenizer: Tokenizer) -> Lexicon:
    return Lexicon(tokenizer)
