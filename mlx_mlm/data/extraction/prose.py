"""Text repairs that every format needs: spaces, ligatures, encoded data, and words divided at a line end."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

# Scripts that are written with no spaces between words: Thai, Lao, Burmese, Khmer, Chinese and Japanese.
UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uff9f]")
SOFT_HYPHEN = "\xad"

_LIGATURE = re.compile("[\ufb00-\ufb06\u2f00-\u2fd5]")  # The second range is radicals, which fonts give for characters.
_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\xad\u200b\u2060\ufeff\ufffc\ufffe\uffff\ud800-\udfff]")
_BULLET = re.compile(r"^[•◦▪▫■□●○‣⁃∙·\uf000-\uf0ff]+ ?")
# A long run of base64 or hex, or at least two lines of it. Sequences of DNA or protein have no digits.
_ENCODED = re.compile(
    r"(?<![\w+/])(?:data:[\w/+.-]{1,50};base64,)?"
    r"(?:(?:[A-Za-z0-9+/]{60,}\s){2,}(?:[A-Za-z0-9+/]*=+|(?:[A-Za-z0-9+/]{4})+$)?|[A-Za-z0-9+/]{130,}=*)"
)
_WORD = re.compile(r"[^\W\d_]+(?:[-‐][^\W\d_]+)*")
_LAST_WORD = re.compile(r"([^\W_]+[-‐])?([^\W_]+)[-‐]$")
_FIRST_WORD = re.compile(r"([^\W_]+)([-‐]\w)?")
_HYPHENATED_PREFIXES = ("well", "self", "half")
_CONJUNCTIONS = ("and", "or", "und", "oder", "bzw", "och", "og", "eller")


def tidy(text: str) -> str:
    """A paragraph with single spaces, no empty lines, no bullets and no encoded data."""
    text = _INVISIBLE.sub("", text)
    if not text.isascii():
        text = _LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match.group()), text)
    lines = (_BULLET.sub("", " ".join(line.split())) for line in text.split("\n"))
    text = "\n".join(filter(None, lines))
    if max(map(len, text.split()), default=0) >= 60:
        without = _ENCODED.sub(_unless_encoded, text)
        if without != text:
            return "\n".join(filter(None, (" ".join(line.split()) for line in without.split("\n"))))
    return text


def _unless_encoded(match: re.Match[str]) -> str:
    run = match.group()
    return " " if re.search(r"\d", run) or not (run.isupper() or run.islower()) else run


def space_between(before: str, after: str) -> str:
    """What stands for the end of a wrapped line."""
    return "" if UNSPACED.match(before[-1:]) and UNSPACED.match(after) else " "


class Spelling:
    """How one document spells its words, which shows whether a hyphen at a line end belongs to the word."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.words: Counter[str] = Counter()
        self.pairs: Counter[tuple[str, str]] = Counter()
        divided = False
        for line in lines:
            words = _WORD.findall(tidy(line).lower())
            whole = words[1:] if divided else words
            divided = line.endswith(("-", "‐", SOFT_HYPHEN))
            self.words.update(whole[:-1] if divided else whole)
        for word, count in self.words.items():
            parts = re.split("[-‐]", word)
            for pair in itertools.pairwise(parts):
                self.pairs[pair] += count
        self.prefixes = {head for head, _ in self.pairs if len(head) > 3}
        self.endings = {tail for _, tail in self.pairs if len(tail) > 4}

    def join(self, lines: list[str]) -> str:
        """The wrapped lines of a paragraph as one line."""
        parts = [self._ending(line, after) for line, after in itertools.pairwise(lines)]
        return "".join([*parts, lines[-1]])

    def _ending(self, line: str, after: str) -> str:
        """``line``, as it is written when ``after`` follows on the same line."""
        if line.endswith(SOFT_HYPHEN):
            return line[:-1]
        if re.search(r"\w[–—]$|://\S*[/_-]$", line[-200:]):
            return line
        last = _LAST_WORD.search(tidy(line[-60:])) if line.endswith(("-", "‐")) else None
        first = _FIRST_WORD.match(tidy(after[:60])) if last else None
        if not last or not first:
            return line + space_between(line, after)
        head, tail = last[2], first[1]
        joined = self.words[(head + tail).lower()]
        hyphenated = self.pairs[head.lower(), tail.lower()]
        if joined or hyphenated:
            return line if hyphenated > joined else line[:-1]
        if tail in _CONJUNCTIONS and not first[2]:
            return line + " "  # as in "pre- and post-operative"
        return line if self._is_compound(head, tail, bool(last[1] or first[2])) else line[:-1]

    def _is_compound(self, head: str, tail: str, has_other_hyphens: bool) -> bool:
        """For a word that the document has nowhere else."""
        if len(head) == 1 or not (head[-1].isalpha() and tail[0].isalpha()):
            return True
        if head[-1].isupper() != tail[0].isupper():
            return True
        head, tail = head.lower(), tail.lower()
        if head in _HYPHENATED_PREFIXES and len(tail) > 4:  # but not "selfish" or "wellness"
            return True
        head_is_word = head in self.words or head in self.prefixes
        tail_is_word = tail in self.words or tail in self.endings
        if has_other_hyphens:
            return head_is_word or tail_is_word or head in ("the", "of", "to", "in", "and")
        return (head in self.prefixes and tail_is_word) or (tail in self.endings and len(head) > 3 and head_is_word)
