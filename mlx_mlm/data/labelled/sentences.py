"""Where sentences end. A tagger that was trained on one at a time does worse when it is given several."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

_STOP = re.compile(r"[.!?…।؟。！？]+")
_CLOSERS = frozenset("\"'”’»)]」』")
_FEWEST_WORDS = 4  # Less is more likely a name or a heading, and does no harm to the sentence beside it.
_LONGEST_ABBREVIATION, _MOST_ABBREVIATIONS = 6, 200
_RARELY = 0.25


def _stops(words: Sequence[str], spaced: Sequence[bool] | None) -> Iterator[tuple[str, int]]:
    """The word before each stop that may end a sentence, and where the next would begin."""
    for at in (at for at in range(1, len(words)) if _STOP.fullmatch(words[at])):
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
    for before, start in _stops(words, spaced):
        initial = len(before) == 1 and before.isupper()
        if min(start - starts[-1], len(words) - start) >= _FEWEST_WORDS and not initial and before not in abbreviations:
            starts.append(start)
    return starts


def abbreviations_in(texts: Sequence[Sequence[str]]) -> list[str] | None:
    """The words after which a stop mostly does not end one of ``texts``; None if these are not single sentences."""
    if sum(len(sentence_starts(words, ())) > 1 for words in texts) > _RARELY * len(texts):
        return None
    inside = Counter(before for words in texts for before, _ in _stops(words, None))
    last = Counter(words[-2] for words in texts if len(words) > 1)
    found = [word for word in inside if word.isalpha() and len(word) <= _LONGEST_ABBREVIATION]
    found = [word for word in found if inside[word] > last[word]]
    return sorted(found, key=lambda word: (-inside[word], word))[:_MOST_ABBREVIATIONS]
