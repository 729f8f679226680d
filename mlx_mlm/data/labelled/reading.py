"""From ``--data`` and ``--valid-data`` to labelled items for training and validation."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.data.files import File, Notes, printable, reading_errors
from mlx_mlm.data.language import check_examples
from mlx_mlm.data.sources import Source, check_sources, held_out_files, open_source, training_files

log = logging.getLogger(__name__)

T = TypeVar("T")

VALID_SHARE, MAX_VALID_ITEMS = 0.1, 5000
MAX_ITEMS = 20_000_000
# The checks count the notes of a reader that begin with these.
NO_TEXT, NO_LABEL = "skipped rows with no text", "skipped rows with no label"


class Item(NamedTuple):
    """One example as it was read."""

    file: File
    line: int
    texts: tuple[str, ...]
    value: Any = None
    names: Sequence[str] = ()  # the class names, if the file gives classes by number

    @property
    def place(self) -> str:
        return f"{self.file.name}, line {self.line}"

    def error(self, cause: str) -> MlxMlmError:
        return ReadError(f"{self.place}: {cause}")


Reader = Callable[[File, Notes], Iterable[Item]]


@dataclass(frozen=True)
class Reading:
    """How a task reads its data. It needs no model and no MLX."""

    read: Reader
    read_held_out: Reader | None = None  # if the files of --valid-data and of ``eval`` need a reader of their own
    # For data whose layout is a folder: the source with the files that ``read`` is to be given, and their splits.
    arrange: Callable[[Source], Source] = lambda source: source
    group: Callable[[Item], object] = lambda item: item.texts  # A group is held out whole or not at all.
    holds_out: bool = True  # whether a share is held out if there is no other validation data

    # For the checks.
    inputs: Callable[[Item], tuple[str, ...]] = lambda item: item.texts  # the texts that must decide the label
    # Each item's label: a string for one class, a float for an amount, or else a tuple. None if there are no labels.
    labels: Callable[[Sequence[Item]], Sequence[Hashable] | None] = lambda items: None
    conflict_advice: str = "Check --text-field and --label-field."
    flaw: Callable[[Item], str | None] = lambda item: None  # why training leaves an item out, and what to do
    # Refuses training data that the task cannot use at all, even with --no-data-checks. It may also warn.
    check: Callable[["Items"], object] = lambda items: None

    # For ``inspect``.
    classes: Callable[[Sequence[Item]], dict[str, int]] = lambda items: {}  # how often each class or type occurs
    shown: Callable[[Item], Any] = lambda item: item.value  # an item's label, as JSON values
    notes_for: Callable[[Sequence[File], str], Notes] = lambda files, use: Notes()  # for the files of a ``Part``


class Items(NamedTuple):
    """``given`` holds all the training items of ``--data``, before some are held out for validation."""

    given: list[Item]
    train: list[Item]
    valid: list[Item]


class Part(NamedTuple):
    """What was read from one source, or from one split of it."""

    name: str
    use: str  # "training" or "held out"
    files: Sequence[File]
    notes: Notes
    items: list[Item]


class ReadResult(NamedTuple):
    items: Items
    parts: list[Part]


def read_files(
    files: Sequence[File],
    name: str,
    read: Callable[[File, Notes], Iterable[T]],
    what: str,
    advice: str = "Point --data at files that hold some.",
    notes: Notes | None = None,
) -> Iterator[T]:
    """Yield the results of ``read`` for each file. If there are none, raise "There ``what`` in ..."."""
    notes = notes or Notes()
    found = False
    for notes.file, file in enumerate(files):
        with reading_errors(file, notes):
            for each in read(file, notes):
                found = True
                yield each
    notes.show(files, name)
    if not found:
        where = "on standard input" if name == "-" else f"in {printable(name)}"
        raise ReadError(f"There {what} {where}. {advice}")


def read_training(
    reading: Reading, sources: Sequence[str], valid_sources: Sequence[str], fraction: float | None
) -> ReadResult:
    """Validation is ``valid_sources``, ``fraction`` of the items, a source's own split, or an automatic share."""
    check_sources([*sources, *valid_sources])
    parts = []
    for name in sources:
        with open_source(name) as opened:
            source = reading.arrange(opened)
            train_files, valid_files = training_files(source, validate=fraction is None and not valid_sources)
            parts.append(_read_part(train_files, name, "training", reading, reading.read))
            if valid_files:
                parts.append(
                    _read_part(valid_files, f"the validation split of {name}", "held out", reading, reading.read)
                )
    given = [item for part in parts if part.use == "training" for item in part.items]
    if fraction == 0:
        return ReadResult(Items(given, given, []), parts)
    parts += read_held_out(valid_sources, reading, ("valid", "test")).parts
    if valid := [item for part in parts if part.use == "held out" for item in part.items]:
        return ReadResult(Items(given, given, valid), parts)
    if fraction is None and not reading.holds_out:
        return ReadResult(Items(given, given, []), parts)
    budget = min(VALID_SHARE * len(given), MAX_VALID_ITEMS) if fraction is None else fraction * len(given)
    return ReadResult(Items(given, *_held_out(given, budget, reading.group)), parts)


def read_held_out(sources: Sequence[str], reading: Reading, preferred: Sequence[str] = ("test", "valid")) -> ReadResult:
    """The items of each source. If a source has splits, only those of the first ``preferred`` split that it has."""
    parts = []
    for name in sources:
        with open_source(name) as source:
            files, part_name = held_out_files(reading.arrange(source), preferred)
            parts.append(_read_part(files, part_name, "held out", reading, reading.read_held_out or reading.read))
    items = [item for part in parts for item in part.items]
    return ReadResult(Items(items, [], items), parts)


def _read_part(files: Sequence[File], name: str, use: str, reading: Reading, reader: Reader) -> Part:
    notes = reading.notes_for(files, use)
    items = list(itertools.islice(read_files(files, name, reader, "are no examples", notes=notes), MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise too_many(name)
    check_examples(((item.file, item.texts) for item in items), files, name)
    return Part(name, use, files, notes, items)


def too_many(name: str) -> MlxMlmError:
    return MlxMlmError(f"{name} has over {MAX_ITEMS:,} examples, which is the limit. Give a sample.")


def _held_out(items: list[Item], budget: float, group: Callable[[Item], object]) -> tuple[list[Item], list[Item]]:
    """The split depends on content alone, so it is the same for every seed and every order of the files."""
    keys = [hashlib.blake2b(ascii(group(item)).encode(), digest_size=8).digest() for item in items]
    groups = sorted(Counter(keys).items())
    held = set()
    size = 0
    for key, count in groups[:-1]:
        if size + 1 > budget:
            break
        if size + count <= 2 * budget:  # One query can have most of the passages.
            held.add(key)
            size += count
    if not held and budget >= 1 and len(groups) > 1:
        held.add(min(groups, key=lambda group: group[1])[0])
    if not held:
        log.warning("There are too few examples to hold any out, so there will be no validation. Give --valid-data.")
    train = [item for item, key in zip(items, keys, strict=True) if key not in held]
    return train, [item for item, key in zip(items, keys, strict=True) if key in held]
