"""Finds the strings in a text that may identify someone, by their form: addresses, dates, numbers and names."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mlx_mlm.pretrained.tokenizer import Tokenizer

MAX_CHARACTERS = 80  # of a string
MIN_DIGITS = 4  # of a number; or half as many among letters, in a string of MIN_MIXED characters
MIN_MIXED = 8
MAX_NAME_WORDS = 4
MIN_RARE_TOKENS = 3  # A word that the vocabulary spells in this many tokens is rare.
SURVEYED_CHARACTERS = 20_000_000  # in which the ordinary words are collected

_LETTER = r"[^\W\d_]"
_UPPER = f"[{''.join(c for c in map(chr, range(0x2000)) if c.isupper())}]"
_WORD = rf"{_LETTER}{{1,40}}(?:['’-]{_LETTER}{{2,40}}){{0,3}}"
_CAPITALISED = rf"(?={_UPPER}){_WORD}"
_MONTH = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
# A capitalised word that does not begin a date, an id or an e-mail address.
_NAME_WORD = rf"(?!{_MONTH} {_DAY},? \d{{4}}){_CAPITALISED}(?![-_]\d|[\w.+-]{{0,64}}@)"
_STREET = (
    r"(?i:street|st|road|rd|avenue|ave|lane|ln|drive|dr|boulevard|blvd|court|ct|place|way|close|crescent|terrace|"
    r"square|highway|parkway|circle|gardens|grove|row)"
)
_PARTICLE = r"(?:van|von|der|den|de|del|della|di|da|du|la|le|bin|al)"
# The first form that matches decides. Every repeat is bounded, so that the time is linear in any text.
_FORMS = {
    "email": r"[\w.+-]{1,64}@[\w-]{1,63}(?:\.[\w-]{1,63}){1,5}",
    "address": rf"\d{{1,5}}[A-Za-z]?,? (?:(?:{_CAPITALISED} ){{1,3}}{_STREET}"
    rf"|{_WORD} (?:street|road|avenue|lane|boulevard)"
    rf"|(?i:rue|avenue|boulevard|chemin|calle|via)(?: {_PARTICLE}| des){{0,2}}(?: {_CAPITALISED}){{1,3}})",
    "date": rf"(?:{_DAY}(?: of)? {_MONTH}|{_MONTH} {_DAY}),? \d{{4}}"
    r"|\d{4}-\d\d-\d\d|\d\d?[/.-]\d\d?[/.-](?:\d\d){1,2}(?![/.-]\d)",
    "number": r"(?:\+\d{1,3}[ -]?)?(?:\(\d{2,4}\) ?)?(?:[A-Za-z]{1,12}[-_]){0,2}[A-Za-z]{0,40}\d[A-Za-z\d]{0,60}"
    r"(?:[-/.](?:[A-Za-z]{0,8}\d[A-Za-z\d]{0,20}|[A-Z]{1,8})|(?<=\d\d) \d{2,6}(?!\w)){0,7}",
    "name": rf"{_NAME_WORD}(?:(?: {_PARTICLE}){{0,2}} (?:{_UPPER}\. )?{_NAME_WORD}){{0,8}}",
}
_STRINGS = re.compile(r"(?<![\w+])(?:" + "|".join(f"(?P<{kind}>{form})" for kind, form in _FORMS.items()) + r")(?!\w)")
_WORDS = re.compile(_WORD)
_SEPARATE_WORDS = re.compile(rf"(?<![^\s(\"“]){_WORD}(?![^\s.,;:!?)\"”'’])(?!\.\w)")  # not in an e-mail address
_YEARS = re.compile(r"(?:1[89]|20)\d\ds?(?:[-/](?:19|20)?\d\d)?")
_TITLES = r"(?i:mr|mrs|ms|miss|dr|prof|mme|herr|frau|dear|patient|client|named|name is|name:)"
_TITLE = re.compile(_TITLES)
_AFTER_TITLE = re.compile(rf"\b{_TITLES}\.? $")
_SENTENCE_START = re.compile(r"(?:^|[.!?:\n-])[\s\"“(]*$")
_EPONYM = re.compile(r"(?:['’]s)? (?:syndromes?|diseases?|disorders?|virus|theorem|law|act)\b", re.IGNORECASE)


class Found(NamedTuple):
    kind: str  # a key of _FORMS
    start: int
    end: int
    may_be_term: bool = False  # a name with no title before it


class StringFinder:
    """A word that ``texts`` also have in lower case is ordinary: it makes a term of the domain, and not a name."""

    def __init__(self, texts: Iterable[str], tokenizer: Tokenizer) -> None:
        self._ordinary: set[str] = set()
        left = SURVEYED_CHARACTERS
        for text in texts:
            if not text.islower():
                self._ordinary.update(filter(str.islower, _SEPARATE_WORDS.findall(text, 0, left)))
            if (left := left - len(text)) <= 0:
                break

        @functools.lru_cache(maxsize=2**16)
        def is_rare(word: str) -> bool:
            return len(tokenizer.backend.encode(f" {word}", add_special_tokens=False)) >= MIN_RARE_TOKENS

        self._is_rare = is_rare

    def __call__(self, text: str) -> Iterator[Found]:
        caseless = text.islower()
        end = 0
        for match in _STRINGS.finditer(text):
            if caseless:
                yield from self._rare_words(text, end, match.start())
            kind, end = str(match.lastgroup), match.end()
            if kind == "name":
                yield from self._names(text, match.start(), end)
            elif len(match[0]) <= MAX_CHARACTERS and (kind != "number" or _is_identifier(match[0])):
                yield Found(kind, match.start(), end)
        if caseless:
            yield from self._rare_words(text, end, len(text))

    def _is_ordinary(self, word: str) -> bool:
        word = word.lower()
        return word in self._ordinary or all(part in self._ordinary for part in word.split("-"))

    def _names(self, text: str, start: int, end: int) -> Iterator[Found]:
        """The names in a run of capitalised words. A title ends one name and begins the next."""
        parts: list[list[re.Match[str]]] = [[]]
        for word in _WORDS.finditer(text, start, end):
            if _TITLE.fullmatch(word[0]):
                parts.append([])
            else:
                parts[-1].append(word)
        first = parts[0]
        before = text[max(0, start - 12) : start]
        titled = bool(_AFTER_TITLE.search(before))
        if first and not titled:
            opening = first[0][0]
            if opening == "The" or (_SENTENCE_START.search(before) and self._is_ordinary(opening)):
                del first[0]
        for words in parts:
            for stretch in self._stretches(words, titled):
                yield from self._name(text, stretch, titled and stretch[0] is words[0])
            titled = True

    def _stretches(self, words: list[re.Match[str]], titled: bool) -> list[list[re.Match[str]]]:
        """``words``; or if they are too many for a name, the stretches between the ordinary ones."""
        if sum(_is_full_word(word[0]) for word in words) <= MAX_NAME_WORDS:
            return [words] if words else []
        stretches: list[list[re.Match[str]]] = [[]]
        for place, word in enumerate(words):
            follows_title = titled and place < 2  # as in Mrs Rose White
            if not _is_full_word(word[0]):
                stretches[-1].append(word)
            elif self._is_ordinary(word[0]) and not follows_title:
                stretches.append([])
            elif sum(_is_full_word(other[0]) for other in stretches[-1]) == MAX_NAME_WORDS:
                stretches.append([word])
            else:
                stretches[-1].append(word)
        return [stretch for stretch in stretches if stretch]

    def _name(self, text: str, words: list[re.Match[str]], titled: bool) -> Iterator[Found]:
        """``words`` as a name, unless their form is that of a term."""
        capitalised = [word for word in words if not word[0].islower()]
        if not capitalised:
            return
        start, end = words[0].start(), capitalised[-1].end()
        if end - start > MAX_CHARACTERS:
            return
        if not titled:
            ordinary = sum(self._is_ordinary(word[0]) for word in words if _is_full_word(word[0]))
            if 2 * ordinary > len(words) or _EPONYM.match(text, end):
                return
            if len(words) == 1 and not (words[0][0].istitle() and self._is_rare(words[0][0])):
                return
        yield Found("name", start, end, may_be_term=not titled)

    def _rare_words(self, text: str, start: int, end: int) -> Iterator[Found]:
        """In text without capitals, any run of rare words may be a name."""
        run: list[re.Match[str]] = []
        for word in _WORDS.finditer(text, start, end):
            is_candidate = word[0] not in self._ordinary and self._is_rare(word[0])
            if run and not (is_candidate and text[run[-1].end() : word.start()] == " " and len(run) < MAX_NAME_WORDS):
                yield Found("name", run[0].start(), run[-1].end(), may_be_term=True)
                run = []
            if is_candidate:
                run.append(word)
        if run:
            yield Found("name", run[0].start(), run[-1].end(), may_be_term=True)


def _is_full_word(word: str) -> bool:
    """Whether a word of a name is neither an initial nor a particle such as van."""
    return len(word) > 1 and not word.islower()


def _is_identifier(text: str) -> bool:
    digits = sum(map(str.isdecimal, text))
    if digits >= MIN_DIGITS:
        return not _YEARS.fullmatch(text)
    return 2 * digits >= MIN_DIGITS and len(text) >= MIN_MIXED and text.isalnum()
