"""From ``--data`` and ``--valid-data`` to labelled items for training and validation."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.files import File, Notes, NotText, printable
from mlx_mlm.data.sources import Source, check_sources, held_out_files, log_splits, open_source

log = logging.getLogger(__name__)

T = TypeVar("T")

VALID_SHARE, MAX_VALID_ITEMS = 0.1, 5000
MAX_ITEMS = 20_000_000


class Item(NamedTuple):
    """One example as it was read."""

    file: File
    line: int
    texts: tuple[str, ...]
    value: Any = None
    names: Sequence[str] = ()  # the class names, if the file gives classes by number

    def error(self, cause: str) -> MlxMlmError:
        return self.file.error(self.line, cause)


Reader = Callable[[File, Notes], Iterable[Item]]


class Items(NamedTuple):
    """``given`` holds all the training items of ``--data``, before some are held out for validation."""

    given: list[Item]
    train: list[Item]
    valid: list[Item]


def read_files(
    files: Sequence[File],
    name: str,
    read: Callable[[File, Notes], Iterable[T]],
    what: str,
    advice: str = "Point --data at files that hold some.",
) -> Iterator[T]:
    """Yield the results of ``read`` for each file. If there are none, raise "There ``what`` in ..."."""
    notes = Notes()
    found = False
    for notes.file, file in enumerate(files):
        try:
            for each in read(file, notes):
                found = True
                yield each
        except NotText:
            if not file.optional:
                raise
            notes.add("skipped, not being text")
    notes.show(files, name)
    if not found:
        where = "on standard input" if name == "-" else f"in {printable(name)}"
        raise MlxMlmError(f"There {what} {where}. {advice}")


def read_items(files: Sequence[File], name: str, reader: Reader) -> list[Item]:
    items = list(itertools.islice(read_files(files, name, reader, "are no examples"), MAX_ITEMS + 1))
    if len(items) > MAX_ITEMS:
        raise MlxMlmError(f"{name} has over {MAX_ITEMS:,} examples, which is the limit. Give a sample.")
    return items


def read_held_out(sources: Sequence[str], reader: Reader, preferred: Sequence[str] = ("test", "valid")) -> list[Item]:
    """The items of each source. If a source has splits, only those of the first ``preferred`` split that it has."""
    items = []
    for name in sources:
        with open_source(name) as source:
            items += read_items(*held_out_files(source, preferred), reader)
    return items


def read_splits(
    sources: Sequence[str],
    valid_sources: Sequence[str],
    fraction: float | None,
    reader: Reader,
    group: Callable[[Item], object] = lambda item: item.texts,
    valid_reader: Reader | None = None,
) -> Items:
    """Validation is ``valid_sources``, ``fraction`` of the items, a source's own split, or an automatic share.

    Items of one ``group`` stay in the same split. ``valid_reader`` is for ``valid_sources``, if they need their own.
    """
    check_sources([*sources, *valid_sources])
    given, valid = [], []
    for name in sources:
        with open_source(name) as source:
            valid_files = _validation_files(source, wanted=fraction is None and not valid_sources)
            given += read_items(source.splits.get("train", source.files), name, reader)
            valid += read_items(valid_files, f"the validation split of {name}", reader) if valid_files else []
    if fraction == 0:
        return Items(given, given, [])
    if valid := valid + read_held_out(valid_sources, valid_reader or reader, ("valid", "test")):
        seen = {item.texts for item in given}
        if overlap := sum(item.texts in seen for item in valid):
            log.warning(
                "Held-out examples that are also in the training data: %s of %s.", f"{overlap:,}", f"{len(valid):,}"
            )
        return Items(given, given, valid)
    budget = min(VALID_SHARE * len(given), MAX_VALID_ITEMS) if fraction is None else fraction * len(given)
    return Items(given, *_held_out(given, budget, group))


def _validation_files(source: Source, *, wanted: bool) -> list[File]:
    if "train" not in source.splits:
        return []
    use_valid = wanted and "valid" in source.splits
    log_splits(source, {"train": "training"} | ({"valid": "validation"} if use_valid else {}))
    return source.splits["valid"] if use_valid else []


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
