"""Splits text into words and sentences in the same way as a tagger's training data.

A tagger is trained only on the first token of each word, and corpora disagree on what a word is: "U.S.", "X-linked" and
"don't" are one word in some, and up to four in others. A "mark" here is a punctuation mark or a symbol.
"""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import TAGGER_KEY

_INVISIBLE = re.compile("[\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufe0e\ufe0f\ufeff]")
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0002fa1f]")  # Each is a word.
_ENCLITIC = re.compile(r"(?i)n['’]t|['’][a-z]{1,2}")
_PROCLITIC = re.compile(r"[^\W\d]{1,6}['’]")
_INITIALS = re.compile(r"(a\.){2,}(?![a0])")
_PLAIN = ("a", "0")
_MAX_EXCEPTION_LENGTH, _MAX_EXCEPTIONS = 12, 500
# A mark that is a word of its own usually had spaces around it. So one use inside a word counts as this many outside.
_INSIDE_WEIGHT = 20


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
    """Words end at spaces and at every mark, except at the junctions of ``joins`` and within ``exceptions``."""

    def __init__(self, joins: Iterable[str] = (), exceptions: Iterable[str] = ()) -> None:
        self.joins = frozenset(joins)
        self.exceptions = frozenset(exceptions)
        self._endings = tuple(filter(_ENCLITIC.fullmatch, sorted(self.exceptions, key=len, reverse=True)))
        self._cached_ends = functools.lru_cache(1 << 16)(self._ends)

    @classmethod
    def learned(cls, sentences: Sequence[Sequence[str]]) -> "Splitter":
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
        # Exceptions are stored with the model, so numbers, which may be private, are never among them.
        usual = [
            word
            for word, form in marked.items()
            if len(word) <= _MAX_EXCEPTION_LENGTH and counts[word] > pairs[word]
            if "0" not in form and not _UNSPACED.search(word)
        ]
        clitics = [word for word in usual if _ENCLITIC.fullmatch(word) or _PROCLITIC.fullmatch(word)]
        by_rule = cls(joins, clitics)
        broken = sorted((word for word in usual if len(by_rule._ends(word)) > 1), key=lambda w: (-counts[w], w))
        return cls(joins, [*clitics, *broken][:_MAX_EXCEPTIONS])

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
        return ends


_SENTENCE_END = re.compile(r"[.!?…।؟。！？]+")
_CLOSERS = frozenset("\"'”’»)]」』")
_MIN_WORDS = 4  # in a sentence. Fewer are probably a name or a heading, and stay with the next sentence.
_MAX_ABBREVIATION_LENGTH, _MAX_ABBREVIATIONS = 6, 200
_MAX_MULTI_SENTENCE_SHARE = 0.25


def _sentence_ends(words: Sequence[str], spaced: Sequence[bool] | None) -> Iterator[tuple[str, int]]:
    """For each mark that may end a sentence: the word before it, and the index where the next sentence would begin."""
    for at in (at for at in range(1, len(words)) if _SENTENCE_END.fullmatch(words[at])):
        start = at + 1
        while start < len(words) and words[start] in _CLOSERS and not (spaced and spaced[start]):
            start += 1
        if start < len(words) and (not spaced or spaced[start] or words[at] in "。！？"):
            first = words[start][0]
            if (first.isalpha() and not first.islower()) or first in "\"'“‘«([「『":
                yield words[at - 1], start


def sentence_starts(
    words: Sequence[str], abbreviations: Collection[str], spaced: Sequence[bool] | None = None
) -> list[int]:
    """``spaced`` tells which words have a space before them, where that is known."""
    starts = [0]
    for before, start in _sentence_ends(words, spaced):
        initial = len(before) == 1 and before.isupper()
        if min(start - starts[-1], len(words) - start) >= _MIN_WORDS and not initial and before not in abbreviations:
            starts.append(start)
    return starts


def abbreviations_in(texts: Sequence[Sequence[str]]) -> list[str] | None:
    """The words after which a full stop usually does not end the text. None if ``texts`` are not single sentences."""
    if sum(len(sentence_starts(words, ())) > 1 for words in texts) > _MAX_MULTI_SENTENCE_SHARE * len(texts):
        return None
    inside = Counter(before for words in texts for before, _ in _sentence_ends(words, None))
    last = Counter(words[-2] for words in texts if len(words) > 1)
    found = [word for word in inside if word.isalpha() and len(word) <= _MAX_ABBREVIATION_LENGTH]
    found = [word for word in found if inside[word] > last[word]]
    return sorted(found, key=lambda word: (-inside[word], word))[:_MAX_ABBREVIATIONS]


Bounds = list[tuple[int, int]]  # of each word, in characters

_MAX_TEXTS = 50_000  # to learn from


class TaggerPreprocessing(NamedTuple):
    """How a tagger's training text was cut into words and sentences. config.json keeps it, for new text."""

    splitter: Splitter
    abbreviations: frozenset[str] | None  # None: it was trained on texts of several sentences
    window: int  # in tokens

    @classmethod
    def learned(cls, texts: Sequence[Sequence[str]], window: int) -> "TaggerPreprocessing":
        """Learn it from the words of each text."""
        texts = texts[:: len(texts) // _MAX_TEXTS + 1]
        found = abbreviations_in(texts)
        return cls(Splitter.learned(texts), None if found is None else frozenset(found), window)

    def cut(self, text: str) -> list[Bounds]:
        """The word bounds of each part of ``text`` that the model reads separately."""
        words = list(self.splitter(text))
        if self.abbreviations is None:
            return [words]
        gaps = ["", *(text[one[1] : other[0]] for one, other in itertools.pairwise(words))]
        starts = sentence_starts([text[a:b] for a, b in words], self.abbreviations, list(map(bool, gaps)))
        paragraphs = (at for at, gap in enumerate(gaps) if gap.count("\n") > 1)
        return [words[a:b] for a, b in itertools.pairwise(sorted({*starts, *paragraphs, len(words)}))]

    def as_keys(self) -> dict[str, Any]:
        own = {"joins": sorted(self.splitter.joins), "exceptions": sorted(self.splitter.exceptions)}
        abbreviations = None if self.abbreviations is None else sorted(self.abbreviations)
        return {TAGGER_KEY: own | {"abbreviations": abbreviations, "window": self.window}}

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any], name: str) -> "TaggerPreprocessing | None":
        """None for a model that was fine-tuned elsewhere."""
        match keys.get(TAGGER_KEY):
            case None:
                return None
            case {
                "joins": list(joins),
                "exceptions": list(exceptions),
                "abbreviations": list() | None as short,
                "window": int(window),
            } if window > 0 and all(isinstance(each, str) for each in (*joins, *exceptions, *(short or ()))):
                return cls(Splitter(joins, exceptions), None if short is None else frozenset(short), window)
        raise MlxMlmError(f'"{TAGGER_KEY}" is damaged in the config.json of {name}. Get it again, or remove that key.')
