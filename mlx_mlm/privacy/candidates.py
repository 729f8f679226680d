"""Chooses the strings to test, with the text around each, in two passes and in bounded memory."""

import heapq
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from mlx_mlm.privacy.settings import MAX_STRINGS
from mlx_mlm.privacy.strings import Found, StringFinder

MAX_COUNTED = 4 * MAX_STRINGS  # At this many distinct strings, the less repeated half is dropped.
CONTROL_SHARE = 0.25  # of the most strings to test
NEAR = 24  # characters on each side that tell two contexts apart
KEPT_CONTEXTS, TESTED_CONTEXTS = 6, 2

# Each document, and whether it was held out. It is called once for each pass.
Reader = Callable[[], Iterable[tuple[str, bool]]]


class Context(NamedTuple):
    before: str
    after: str


@dataclass
class Candidate:
    """A string that occurs ``count`` times."""

    text: str
    kind: str
    count: int = 0
    may_be_term: bool = True
    _contexts: dict[Context, Context] = field(default_factory=dict)  # by its part that is near the string
    _repeats: Counter[Context] = field(default_factory=Counter)

    def add(self, document: str, found: Found, reach: int) -> None:
        start, end = found.start, found.end
        self.count += 1
        self.may_be_term &= found.may_be_term
        near = Context(document[max(0, start - NEAR) : start], document[end : end + NEAR])
        if near not in self._contexts and len(self._contexts) >= KEPT_CONTEXTS:
            rarest = self._repeats.most_common()[-1][0]
            del self._contexts[rarest], self._repeats[rarest]
        if near not in self._contexts:
            self._contexts[near] = Context(document[max(0, start - reach) : start], document[end : end + reach])
        self._repeats[near] += 1

    @property
    def contexts(self) -> list[Context]:
        """Those in which it is most often repeated."""
        return [self._contexts[near] for near, _ in self._repeats.most_common(TESTED_CONTEXTS)]


class Candidates(NamedTuple):
    """``control`` has strings that are only in held-out text. ``complete`` is false if ``trained`` had to be cut."""

    trained: list[Candidate]
    control: list[Candidate]
    complete: bool


def _most_repeated(counts: Counter[str], limit: int) -> list[str]:
    """Ties are broken by a hash, so that the start of the data is not favoured."""
    return heapq.nlargest(limit, counts, lambda text: (counts[text], zlib.crc32(text.encode(errors="replace"))))


def choose_candidates(read: Reader, finder: StringFinder, limit: int, reach: int) -> Candidates:
    """At most ``limit`` strings of the training text, with ``reach`` characters of context on each side."""
    counts = {False: Counter[str](), True: Counter[str]()}
    for document, held_out in read():
        for found in finder(document):
            counted = counts[held_out]
            counted[document[found.start : found.end]] += 1
            if len(counted) >= MAX_COUNTED:
                counts[held_out] = Counter({text: counted[text] for text in _most_repeated(counted, MAX_COUNTED // 2)})
    unseen = Counter({text: count for text, count in counts[True].items() if text not in counts[False]})
    wanted = {
        False: set(_most_repeated(counts[False], limit)),
        True: set(_most_repeated(unseen, max(1, int(CONTROL_SHARE * limit)))),
    }

    chosen: dict[bool, dict[str, Candidate]] = {False: {}, True: {}}
    in_training = set()  # in lower case, since many tokenizers ignore case
    control = {text.lower() for text in wanted[True]}
    for document, held_out in read():
        for found in finder(document):
            text = document[found.start : found.end]
            if not held_out and text.lower() in control:
                in_training.add(text.lower())
            if text in wanted[held_out]:
                chosen[held_out].setdefault(text, Candidate(text, found.kind)).add(document, found, reach)
    never_trained = [candidate for text, candidate in chosen[True].items() if text.lower() not in in_training]
    return Candidates(list(chosen[False].values()), never_trained, len(counts[False]) <= limit)
