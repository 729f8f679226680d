"""Observes the readers as they work, for ``inspect``: how each file is read, and what the texts are like."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import leaves
from mlx_mlm.data.files import File, Notes, text_blocks

T = TypeVar("T")

FIRST_ROWS, FIRST_LINES = 3, 5
MAX_COLUMNS = 100
SHOWN_CHARACTERS = 300
MAX_HASHES = 500_000
_WORD = re.compile(r"\S+")
_SPLIT_CHARACTERS = 1_000_000  # A longer text is not turned into a list of its words.


def shortened(text: str) -> str:
    return text[:SHOWN_CHARACTERS] + "..." if len(text) > SHOWN_CHARACTERS else text


@dataclass
class FileReport:
    """``use`` is "training", "held out" or "unread". ``notes`` counts what reading this file assumed or skipped."""

    name: str
    use: str
    split: str | None = None
    format: str | None = None
    columns: list[str] = field(default_factory=list)
    examples: int = 0
    notes: dict[str, int] = field(default_factory=dict)
    first_rows: list[str] = field(default_factory=list)  # only for the last file that was read before an error


class Observer(Notes):
    """Notes that also fill in a report for each of the ``files``."""

    def __init__(self, files: Sequence[File], reports: Sequence[FileReport]) -> None:
        super().__init__()
        self.files, self.reports = files, reports
        self._first_rows: dict[int, list[str]] = {}  # only of the last file that was opened, under its index

    @property
    def report(self) -> FileReport:
        """That of the current file."""
        return self.reports[self.file]

    def count(self, what: str, number: int, *, warning: bool = True) -> None:
        super().count(what, number, warning=warning)
        if number:
            self.report.notes[what] = self.report.notes.get(what, 0) + number

    def found_format(self, name: str) -> None:
        self.report.format = name

    def opened(self, kind: str, found: Iterator[T]) -> Iterator[T]:
        self.report.format = self.report.format or kind
        self._first_rows = {self.file: []}
        return itertools.chain(map(self._observed, itertools.islice(found, FIRST_ROWS)), found)

    def _observed(self, found: T) -> T:
        record = found[1] if isinstance(found, tuple) else found
        cells = [record]
        if isinstance(record, dict):
            named = {".".join(key): value for key, value in itertools.islice(leaves(record), MAX_COLUMNS)}
            self.report.columns = list(dict.fromkeys([*self.report.columns, *named]))
            cells = list(named.values())
        self._first_rows.setdefault(self.file, []).append(" | ".join(shortened(str(cell)) for cell in cells))
        return found

    def report_first_rows(self, encoding: str | None) -> None:
        """Add the current file's first records to its report; or if it gave none, its first lines."""
        self.report.first_rows = self._first_rows.get(self.file, [])
        if not self.report.first_rows:
            with suppress(MlxMlmError):
                head = next(text_blocks(self.files[self.file], encoding, Notes(), lambda _: None), "")
                lines = head.strip().split("\n", FIRST_LINES)[:FIRST_LINES]
                self.report.first_rows = [shortened(line) for line in lines if line]


def spread(counts: Counter[Any]) -> dict[str, float]:
    """A summary of numbers, given how often each occurs. It is empty if there are none."""
    if not counts:
        return {}
    values = sorted(counts)
    totals = list(itertools.accumulate(counts[value] for value in values))

    def quantile(share: float) -> Any:
        return next(value for value, total in zip(values, totals, strict=True) if total >= share * totals[-1])

    mean = sum(value * count for value, count in counts.items()) / totals[-1]
    return {"min": values[0], "median": quantile(0.5), "mean": mean, "p95": quantile(0.95), "max": values[-1]}


class TextCounts:
    """The lengths and the duplicates of any number of examples, in bounded memory.

    Past ``MAX_HASHES`` different examples, only those whose hash is a multiple of ``stride`` are counted. All the
    copies of an example have one hash, so that is a fair sample of the duplicates.
    """

    def __init__(self) -> None:
        self.characters: Counter[int] = Counter()
        self.words: Counter[int] = Counter()
        self.stride = 1
        self._copies: Counter[int] = Counter()

    def add(self, texts: Sequence[str]) -> None:
        self.characters[sum(map(len, texts))] += 1
        self.words[sum(map(_word_count, texts))] += 1
        content = "\0".join(texts).encode(errors="surrogatepass")
        key = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
        if key % self.stride == 0:
            self._copies[key] += 1
        if len(self._copies) > MAX_HASHES:
            self.stride *= 2
            self._copies = Counter({kept: count for kept, count in self._copies.items() if kept % self.stride == 0})

    @property
    def duplicates(self) -> int:
        """The examples that repeat an earlier one. It is an estimate if ``stride`` is over 1."""
        return min(self.stride * (self._copies.total() - len(self._copies)), self.characters.total())


class Samples(Generic[T]):
    """Keeps ``count`` of the things that it is given, from all through them. Files are often sorted by label."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._kept: list[T] = []
        self._seen = 0
        self._stride = 1

    def add(self, thing: T) -> None:
        if self.count and self._seen % self._stride == 0:
            self._kept.append(thing)
        self._seen += 1
        if len(self._kept) > 4 * self.count:
            self._kept = self._kept[::2]
            self._stride *= 2

    def chosen(self) -> list[T]:
        count = min(self.count, len(self._kept))
        return [self._kept[number * len(self._kept) // count] for number in range(count)]


def _word_count(text: str) -> int:
    return len(text.split()) if len(text) < _SPLIT_CHARACTERS else sum(1 for _ in _WORD.finditer(text))
