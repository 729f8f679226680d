"""From tokens to the whole words that they are part of, and two models' losses by word."""

import bisect
import heapq
import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenizers import models

from mlx_mlm.pretrained.tokenizer import Tokenizer

REACH = 16  # tokens to either side in which a word must end
MOST_WORDS = 200_000  # in a tally


def _in_words(character: str) -> bool:
    return unicodedata.category(character)[0] in "LMN"


def _may_be_in_words(character: str) -> bool:
    """Part of a character's bytes decodes as the replacement character."""
    return character == "\ufffd" or (character != "" and _in_words(character))


class _Edges(NamedTuple):
    joins: bool  # it can carry on the word before it
    open: bool  # the next token can carry it on


class Words:
    """A word is a run of letters and digits, with at least one letter."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        model = tokenizer.backend.model
        self._glue = model.continuing_subword_prefix if isinstance(model, models.WordPiece) else None
        self._known: dict[int, _Edges] = {}

    def _edges(self, token: int) -> _Edges:
        if token not in self._known:
            backend = self.tokenizer.backend
            piece, text = backend.id_to_token(token) or "", backend.decode([token]).removeprefix(self._glue or "")
            joins = piece.startswith(self._glue) if self._glue else not piece.startswith(("Ġ", "▁"))
            self._known[token] = _Edges(joins and _may_be_in_words(text[:1]), _may_be_in_words(text[-1:]))
        return self._known[token]

    def joined(self, left: int, right: int) -> bool:
        """Whether two tokens in a row belong to one word."""
        return self._edges(left).open and self._edges(right).joins

    def around(self, ids: Sequence[int], place: int) -> tuple[str, int] | None:
        """The word that ``ids[place]`` is part of, if any, and where it starts. ``ids`` must reach past both ends."""
        first = last = place
        while first > 0 and self.joined(ids[first - 1], ids[first]):
            first -= 1
        while last + 1 < len(ids) and self.joined(ids[last], ids[last + 1]):
            last += 1
        if last - first >= REACH:
            return None
        decode = self.tokenizer.backend.decode
        text = decode(ids[first : last + 1])
        if (word := text.strip()).isalpha():
            return word, first
        # The run has more than letters, such as a quotation mark spelled in bytes. Go by the token's last character.
        ends = [len(decode(ids[first : token + 1])) for token in range(first, last + 1)]
        start = 0
        for inside, characters in itertools.groupby(text, _in_words):
            word = "".join(characters)
            if inside and start < ends[place - first] <= start + len(word) and any(map(str.isalpha, word)):
                return word, first + bisect.bisect_right(ends, start)
            start += len(word)
        return None


@dataclass(frozen=True)
class WordChange:
    """``count`` occurrences had a token masked. ``before`` and ``after`` are the mean loss of those tokens."""

    word: str
    count: int
    before: float
    after: float


@dataclass(slots=True)
class _Sums:
    occurrences: int = 0
    targets: int = 0
    before: float = 0.0
    after: float = 0.0


class WordTally:
    def __init__(self, tokens: int) -> None:
        self.sums: dict[str, _Sums] = {}
        # A bit for each token of the corpus, since the pieces of one occurrence may come in rows far apart.
        self._counted = bytearray(tokens // 8 + 1)

    def add(self, word: str, start: int, before: float, after: float) -> None:
        """Count one target, of the occurrence of ``word`` at ``start``."""
        if word not in self.sums:
            if len(self.sums) >= MOST_WORDS:
                self.sums = dict(heapq.nlargest(MOST_WORDS // 2, self.sums.items(), lambda item: item[1].occurrences))
            self.sums[word] = _Sums()
        sums = self.sums[word]
        byte, bit = start // 8, 1 << start % 8
        sums.occurrences += not self._counted[byte] & bit
        self._counted[byte] |= bit
        sums.targets += 1
        sums.before += before
        sums.after += after

    def extremes(self, count: int, min_count: int) -> tuple[list[WordChange], list[WordChange]]:
        """The words whose loss fell most, and those whose loss rose most."""
        changes = sorted(
            (
                WordChange(word, sums.occurrences, sums.before / sums.targets, sums.after / sums.targets)
                for word, sums in self.sums.items()
                if sums.occurrences >= min_count
            ),
            key=lambda change: (change.after - change.before, change.word),
        )
        gained = [change for change in changes if change.after < change.before]
        lost = [change for change in reversed(changes) if change.after > change.before]
        return gained[:count], lost[:count]
