"""Splits text into words in the same way as a tagger's training data.

A tagger is trained only on the first token of each word, and corpora disagree on what a word is: "U.S.", "X-linked" and
"don't" are one word in some, and up to four in others. A "mark" here is a punctuation mark or a symbol.
"""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe0e\ufe0f\ufeff]")
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")  # Each is a word.
_ENCLITIC = re.compile(r"(?i)n['’]t|['’][a-z]{1,2}")
_PROCLITIC = re.compile(r"[^\W\d]{1,6}['’]")
_INITIALS = re.compile(r"(a\.){2,}(?![a0])")
_PLAIN = ("a", "0")
_MAX_EXCEPTION_LENGTH = 12
# A mark that is a word of its own usually had spaces around it. So one use inside a word counts as this many outside.
_INSIDE_WEIGHT = 20

# Where words may be divided: after a digit, before a digit, before a capital, or between any two tokens.
EVERY_TOKEN = "tokens"
CUTS = ("0a", "a0", "aA", EVERY_TOKEN)

# A model names these lists, and never stores words of its own data. To change one would change what saved models
# predict, so give a new list a new name.
_ABBREVIATIONS = """
    Mr Mrs Ms Messrs Dr Prof Rev Hon Gen Col Maj Capt Lt Sgt Gov Sen Rep Pres Jr Sr Sra St Mt Ft Ave Blvd Rd Inc
    Corp Co Ltd Bros Dept Univ No Nos Nr Vol Fig Figs Eq Ref Art Sec Ch pp vs etc cf al approx ca Jan Feb Aug Sept
    Sep Oct Nov Dec Calif Fla Mme Mlle Hr Fr Str bzw vgl usw Sig Dott dhr mevr
"""
_ELISIONS = "c d j l m n s t qu jusqu lorsqu puisqu un all dall dell nell sull quest quell"
ABBREVIATIONS = frozenset(_ABBREVIATIONS.split())
WORD_LISTS = {
    "abbreviations": frozenset(f"{word}." for word in ABBREVIATIONS),
    "initials": frozenset(f"{letter}." for letter in "ABCDEFGHIJKLMNOPQRSTUVWXYZ"),
    "clitics": frozenset(
        case(word).replace("'", apostrophe)
        for word in ("n't", "'s", "'re", "'ve", "'ll", "'d", "'m")
        for apostrophe in "'’"
        for case in (str.lower, str.upper)
    ),
    "elisions": frozenset(
        case(word) + apostrophe for word in _ELISIONS.split() for apostrophe in "'’" for case in (str.lower, str.title)
    ),
}

Bounds = np.ndarray  # (words, 2): the characters at which each word starts and ends


class _CharacterClasses(dict[int, str]):
    """For ``str.translate``: a letter becomes "a", a digit "0", and an invisible character a space. Marks remain."""

    def __missing__(self, code: int) -> str:
        character = chr(code)
        category = unicodedata.category(character)
        if character.isspace() or category == "Cc" or _INVISIBLE.match(character):
            self[code] = " "
        elif (category[0] in "LM" or category == "Cf") and not _UNSPACED.match(character):
            self[code] = "a"
        else:
            self[code] = "0" if category[0] == "N" else character
        return self[code]


_CLASSES = _CharacterClasses()


def is_blank(word: str) -> bool:
    return not word.translate(_CLASSES).strip()


def normalized_word(word: str) -> str:
    """The word in Unicode NFC, like the text of a corpus."""
    return (word if word.isascii() else unicodedata.normalize("NFC", word)).strip()


def as_bounds(pairs: Iterable[tuple[int, int]]) -> Bounds:
    return np.fromiter(itertools.chain.from_iterable(pairs), np.int64).reshape(-1, 2)


def joined_bounds(words: Sequence[str]) -> list[tuple[int, int]]:
    """Where the words are, once they are joined by spaces."""
    ends = itertools.accumulate(len(word) + 1 for word in words)
    return [(end - 1 - len(word), end - 1) for word, end in zip(words, ends, strict=True)]


def words_at(text: str, bounds: Bounds, *, normalized: bool = True) -> list[str]:
    """Equal words are one object, since a text may have millions."""
    words = (text[start:end] for start, end in zip(bounds[:, 0], bounds[:, 1], strict=True))
    distinct: dict[str, str] = {}
    return [distinct.setdefault(word, word) for word in (map(normalized_word, words) if normalized else words)]


def inner_junction(text: str, at: int) -> str | None:
    """Which of ``CUTS`` would divide a word at position ``at``. None if that is not between letters or digits."""
    pair = text[max(0, at - 1) : at + 1]
    form = pair.translate(_CLASSES)
    if form == "aa" and pair[0].islower() and pair[1].isupper():
        return "aA"
    return {"0a": "0a", "a0": "a0", "aa": EVERY_TOKEN, "00": EVERY_TOKEN}.get(form)


def _junction(form: str, at: int) -> str | None:
    """The pattern of characters at position ``at``, or None between letters and digits.

    It is "a-a" or "0,0" for a mark inside a word, "#a" or "a." for a mark at a word's start or end, or two marks.
    """
    left = form[at - 1]
    right = form[at]
    if (left in _PLAIN) == (right in _PLAIN):
        return None if left in _PLAIN else left + right
    mark = at if left in _PLAIN else at - 1
    before = form[mark - 1 : mark] if mark else ""
    after = form[mark + 1 : mark + 2]
    if before in _PLAIN and after in _PLAIN:
        return f"0{form[mark]}0" if before == after == "0" else f"a{form[mark]}a"
    return f"a{right}" if left in _PLAIN else f"{left}a"


class Splitter:
    """Words end at spaces and at every mark, except at the junctions of ``joins`` and within exceptions.

    The exceptions are the words of the named ``lists``, and any ``words`` that an early release stored.
    Words also end at the junctions of ``cuts``.
    """

    def __init__(
        self, joins: Iterable[str] = (), lists: Iterable[str] = (), cuts: Iterable[str] = (), words: Iterable[str] = ()
    ) -> None:
        self.joins = frozenset(joins)
        self.lists = frozenset(lists)
        self.cuts = frozenset(cuts)
        self.exceptions = frozenset(words).union(*(WORD_LISTS[name] for name in self.lists))
        self._endings = tuple(filter(_ENCLITIC.fullmatch, sorted(self.exceptions, key=len, reverse=True)))
        self._cached_ends = functools.lru_cache(1 << 16)(self._ends)

    @classmethod
    def learned(cls, sentences: Sequence[Sequence[str]], cuts: Iterable[str] = ()) -> "Splitter":
        """The splitter that best reproduces the words of ``sentences``."""
        counts = Counter(word for words in sentences for word in words)
        forms = {word: word.translate(_CLASSES) for word in counts}
        marked = {word: form for word, form in forms.items() if form.strip("a0") and " " not in form}
        together: Counter[str | None] = Counter()
        for word, form in marked.items():
            # A mark at an end counts once per distinct word, so a frequent "Mr." does not attach all full stops.
            for junction in filter(None, {_junction(form, at) for at in range(1, len(form))}):
                together[junction] += _INSIDE_WEIGHT * counts[word] if len(junction) == 3 else 1
        apart: Counter[str | None] = Counter()
        pairs: Counter[str] = Counter()
        for words in sentences:
            for at in (at for at in range(1, len(words)) if words[at - 1] in marked or words[at] in marked):
                left = forms[words[at - 1]][-1]
                right = forms[words[at]]
                pairs[words[at - 1] + words[at]] += 1
                apart[_junction(left + right[0], 1)] += 1
                if len(right) == 1 and at + 1 < len(words):
                    between = _junction(left + right + forms[words[at + 1]][0], 1)
                    if between and len(between) == 3:
                        apart[between] += 1
        joins = [
            junction
            for junction, count in together.items()
            if junction and count > apart[junction] and not _UNSPACED.search(junction)
        ]
        # A list's words may stand alone, or be divided, or be a part of longer words.
        against = {name: sum(pairs[word] for word in words) for name, words in WORD_LISTS.items()}
        endings = tuple(WORD_LISTS["clitics"])
        starts = tuple(WORD_LISTS["elisions"])
        against["clitics"] += sum(counts[word] for word in marked if word[1:].endswith(endings))
        against["elisions"] += sum(counts[word] for word in marked if word[:-1].startswith(starts))
        lists = [name for name, words in WORD_LISTS.items() if sum(counts[word] for word in words) > against[name]]
        return cls(joins, lists, cuts)

    def __call__(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each word starts and ends."""
        for found in re.finditer(r"[^ ]+", text.translate(_CLASSES)):
            first = start = found.start()
            for end in self._cached_ends(text[first : found.end()]):
                yield start, first + end
                start = first + end

    def _ends(self, run: str) -> list[int]:
        """Where the words end in a ``run`` of text without spaces."""
        form = run.translate(_CLASSES)
        ends = []
        start = 0
        while start < len(run):
            end = start + 1
            while end < len(run) and ((junction := _junction(form, end)) is None or junction in self.joins):
                end += 1
            if "a.a" in self.joins and (initials := _INITIALS.match(form, start)):
                end = max(end, initials.end())
            if (elided := _PROCLITIC.match(run, start, end)) and elided[0] in self.exceptions:
                end = elided.end()
            end -= next((len(ending) for ending in self._endings if run.endswith(ending, start + 1, end)), 0)
            longer = range(min(len(run), start + _MAX_EXCEPTION_LENGTH), end, -1) if self.exceptions else ()
            start = next(
                (at for at in longer if run[start:at] in self.exceptions and (at == len(run) or _junction(form, at))),
                end,
            )
            ends.append(start)
        if cuts := self.cuts - {EVERY_TOKEN}:
            return sorted({*ends, *(at for at in range(1, len(run)) if inner_junction(run, at) in cuts)})
        return ends
