"""Checks that labelled data can be learned and scored honestly. Every task passes them before a model is loaded."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.common.units import counted
from mlx_mlm.data.files import listing, printable
from mlx_mlm.data.labelled.columns import IDS_ADVICE, UNREAD_PROSE, are_ids
from mlx_mlm.data.labelled.folders import ClassFile
from mlx_mlm.data.labelled.reading import NO_LABEL, NO_TEXT, Item, Items, Part, Reading, ReadResult

log = logging.getLogger(__name__)

# The largest share of rows that may be skipped for each reason. Files are often labelled only in part.
_MAX_SKIPPED = {
    NO_TEXT: (0.5, "have no text", "Name the right columns with --text-field and, for pairs, --pair-field"),
    NO_LABEL: (0.9, "have no label", "Name the right column with --label-field"),
}
_MAX_OWN_LABELS = 0.9  # the largest ratio of classes to examples
_FEW_EXAMPLES = 20  # So few examples may well have a class each.
_ID_SAMPLE = 1000


class Finding(NamedTuple):
    """A problem with the data. ``examples`` is the number of rows or examples that have it."""

    kind: str
    examples: int
    message: str
    stops: bool = False  # whether a run is refused, unless it has --no-data-checks

    def error(self) -> MlxMlmError:
        return ReadError(f"{self.message} To use the data as it is, give --no-data-checks.")


def findings(reading: Reading, found: ReadResult) -> list[Finding]:
    """What is wrong with the data. Those that stop a run come first."""
    problems: list[Finding] = []
    for part in found.parts:
        problems += _skipped_rows(part)
        problems += _skipped_files(part)
        problems += _ids(reading, part)
    given, train, valid = found.items
    if (labels := reading.labels(given)) is not None:
        lacks_text = any(what.startswith(UNREAD_PROSE) for part in found.parts for what in part.notes.entries)
        problems += _conflicts(reading, given, labels, may_stop=bool(train) and lacks_text)
        problems += _own_labels(labels) if train else ()
    problems += _flaws(reading, train)
    problems += _overlap(reading, train, valid)
    return sorted(problems, key=lambda finding: not finding.stops)


def checked(reading: Reading, found: ReadResult, *, stop: bool) -> Items:
    """The items, after a warning for each finding. With ``stop``, a serious finding is an error."""
    for finding in findings(reading, found):
        if finding.stops and stop:
            raise finding.error()
        log.warning("%s", finding.message)
    return found.items


def _skipped_rows(part: Part) -> Iterator[Finding]:
    entries = part.notes.entries.items()
    counts = {note: sum(entry["count"] for what, entry in entries if what.startswith(note)) for note in _MAX_SKIPPED}
    total = len(part.items) + sum(counts.values())
    for note, (share, cause, advice) in _MAX_SKIPPED.items():
        if counts[note] > share * total:
            message = f"{printable(part.name)}: {counts[note]:,} of {total:,} rows {cause}. {advice}."
            yield Finding("rows skipped in bulk", counts[note], message, stops=True)


def _skipped_files(part: Part) -> Iterator[Finding]:
    """In a folder for each class, a file is what a row is in a table."""
    if isinstance(part.files[0], ClassFile):
        skipped = len(part.files) - len({item.file.path for item in part.items})
        if skipped > len(part.files) / 2:
            message = (
                f"{printable(part.name)}: {skipped:,} of {len(part.files):,} files gave no text. "
                "Correct what the warnings name, or move those files away."
            )
            yield Finding("files skipped in bulk", skipped, message, stops=True)


def _flaws(reading: Reading, train: Sequence[Item]) -> Iterator[Finding]:
    for flaw, count in Counter(map(reading.flaw, train)).items():
        if flaw and count > len(train) / 2:
            message = f"{count:,} of {len(train):,} training examples {flaw}"
            yield Finding("examples left out in bulk", count, message, stops=True)


def _ids(reading: Reading, part: Part) -> Iterator[Finding]:
    sample = [reading.inputs(item) for item in part.items[:: 1 + len(part.items) // _ID_SAMPLE]]
    for column in zip(*sample, strict=False):
        if are_ids(column):
            shown = listing([printable(text, 40) for text in dict.fromkeys(column)])
            message = f"{printable(part.name)} has ids in place of text ({shown}). {IDS_ADVICE}"
            yield Finding("ids in place of text", len(part.items), message, stops=True)
            return


def _conflicts(reading: Reading, items: Sequence[Item], labels: Sequence[Any], *, may_stop: bool) -> Iterator[Finding]:
    """Identical texts with different labels. Raters may disagree, so only a likely misreading is a cause to stop."""
    first: dict[tuple[str, ...], int] = {}
    copies: dict[int, list[int]] = defaultdict(list)  # the later copies of an item
    for index, item in enumerate(items):
        if (original := first.setdefault(reading.inputs(item), index)) != index:
            copies[original].append(index)
    groups = [[original, *later] for original, later in copies.items()]
    groups = [group for group in groups if len({labels[index] for index in group}) > 1]
    if not groups:
        return
    count = sum(map(len, groups))
    one = items[groups[0][0]]
    other = items[next(index for index in groups[0] if labels[index] != labels[groups[0][0]])]
    message = (
        f"Identical texts have different labels: {counted(len(groups), 'text')}, in {count:,} of {len(items):,} "
        f"examples, such as {one.place} and {other.place}."
    )
    unexplained = sum(_least_error([labels[index] for index in group]) for group in groups)
    is_undecidable = count > len(items) / 2 and unexplained > _least_error(labels) / 2
    if is_undecidable:
        message += f" So the text cannot decide the label. {reading.conflict_advice}"
    yield Finding("identical texts with different labels", count, message, may_stop and is_undecidable)


def _least_error(labels: Sequence[Any]) -> float:
    """The error of the best single answer for all these labels: the squared error for numbers, otherwise the misses."""
    if isinstance(labels[0], float):
        mean = sum(labels) / len(labels)
        return float(sum((label - mean) ** 2 for label in labels))
    return len(labels) - max(Counter(labels).values())


def _own_labels(labels: Sequence[Any]) -> Iterator[Finding]:
    if len(labels) < _FEW_EXAMPLES or not isinstance(labels[0], str):
        return
    classes = dict.fromkeys(labels)
    if len(classes) > _MAX_OWN_LABELS * len(labels):
        shown = listing([printable(name, 40) for name in list(classes)[:10]])
        message = (
            f"Nearly every training example has a label of its own ({shown}). Check --label-field; "
            "or if they are amounts, give --problem regression."
        )
        yield Finding("a label for each example", len(classes), message, stops=True)


def _overlap(reading: Reading, train: Sequence[Item], valid: Sequence[Item]) -> Iterator[Finding]:
    """Held-out examples that differ from a training example in nothing but case and spacing."""

    def words(item: Item) -> tuple[str, ...]:
        return tuple(" ".join(text.casefold().split()) for text in reading.inputs(item))

    held_out = Counter(map(words, valid)) if train else Counter()
    if count := sum(held_out.pop(words(item), 0) for item in train if held_out):
        message = f"Held-out examples that are also in the training data: {count:,} of {len(valid):,}."
        yield Finding("held-out examples that are trained on", count, message)
