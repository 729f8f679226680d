"""Warns when a large share of a corpus is not language. It judges an even sample, so its cost does not grow."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from mlx_mlm.data.files import File, Notes

WARNING_SHARE = 0.2
_FEWEST_SAMPLES = 20
_MOST_SAMPLES = 1000
_WINDOW = 300  # characters

_ENCODED = re.compile(r"[A-Za-z0-9+/=_-]{32,}|(?:\b(?:0x)?[0-9a-fA-F]{2,8}[ ,:]+){8,}")
_TAG = re.compile(r"</?[A-Za-z][\w:.-]*(?:\s+[\w:.-]+=[^<>]*)?\s*/?>|&(?:[a-z]{2,6}|#\d{2,5});|\\[a-z]{2,}-?\d*")
# Corpora write these in place of a rare word, a name or a line break.
_PLACEHOLDER = re.compile(r"<(?:unk|/?s|eos|br ?/?|[A-Z_]+\d*)>")
_CODE_MARKS = re.compile(r"[{}]|[;=](?=\S)|[\w)\]][(\[]|&&|\|\|")


class LanguageCheck:
    """Keeps the text around every ``step``-th character, and doubles the step whenever it has kept too much."""

    def __init__(self) -> None:
        self.samples: list[tuple[int, str]] = []
        self.step = 50
        self.until_next = 0

    def add(self, text: str, file: int) -> None:
        while self.until_next < len(text):
            start = max(0, min(self.until_next - _WINDOW // 2, len(text) - _WINDOW))
            self.samples.append((file, text[start : start + _WINDOW]))
            if len(self.samples) > _MOST_SAMPLES:
                del self.samples[1::2]
                self.step *= 2
            self.until_next += self.step
        self.until_next -= len(text)

    def report(self, notes: Notes) -> None:
        """Add a warning, on the file that has most of it, if there is much that is not language."""
        found = [(file, kind) for file, window in self.samples if (kind := _kind(window))]
        if len(self.samples) < _FEWEST_SAMPLES or len(found) < WARNING_SHARE * len(self.samples):
            return
        kinds = Counter(kind for _, kind in found)
        named = ", ".join(kind for kind, count in kinds.most_common() if count >= len(found) / 10)
        share = len(found) / len(self.samples)
        for notes.file, _ in Counter(file for file, _ in found).most_common(3):
            notes.add(
                f"about {share:.0%} of the text is not language ({named}); the worst",
                advice="A model treats it like any other text, so remove it unless you want that.",
            )


def check_examples(examples: Iterable[tuple[File, Sequence[str]]], files: Sequence[File], name: str) -> None:
    """Give the warning for texts that have been read already, each with its one of ``files``."""
    check, notes = LanguageCheck(), Notes()
    numbers = {file.path: number for number, file in enumerate(files)}
    for file, texts in examples:
        for text in texts:
            check.add(text, numbers.get(file.path, 0))
    check.report(notes)
    notes.show(files, name)


def _kind(window: str) -> str | None:
    """What the text is, if it is not language."""
    encoded = sum(len(run) for run in _ENCODED.findall(window) if _is_encoded(run))
    if encoded > len(window) / 2:
        return "base64 or hex"
    tags = [tag for tag in _TAG.findall(window) if not _PLACEHOLDER.fullmatch(tag)]
    if sum(map(len, tags)) > 0.3 * len(window):
        return "markup"
    # Notes on a patient have many brackets and equals signs too, but also spaces, and no braces.
    marks = len(_CODE_MARKS.findall(window))
    if marks > max(4, len(window) / 25) and window.count(" ") < len(window) / 12 and re.search("[{}]", window):
        return "code"
    digits = sum(map(str.isdigit, window))
    if digits > 0.25 * len(window) and len(window) > 8:
        letters = sum(unicodedata.category(character)[0] in "LM" for character in window)
        if 6 * letters < digits:
            return "tables of numbers"
    return None


def _is_encoded(run: str) -> bool:
    """Long words, sequences of DNA, lines of dashes and plain numbers are not."""
    if re.search("[a-zA-Z]", run) is None:
        return False
    changes = len(re.findall(r"[a-z][A-Z]|[a-zA-Z]\d|\d[a-zA-Z]", run))
    return changes > len(run) / 12 or ("AAAAAAAA" in run and not set(run) <= set("ACGTUN"))
