"""Texts and pairs with a class, several classes or a number."""

import functools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

from mlx_mlm.common.errors import MlxMlmError, ReadError
from mlx_mlm.common.units import counted
from mlx_mlm.data import fasttext
from mlx_mlm.data.fields import field
from mlx_mlm.data.files import File, Notes, listing, printable
from mlx_mlm.data.formats import class_names
from mlx_mlm.data.labelled import folders, plain_text
from mlx_mlm.data.labelled.cells import as_number, bracketed, label_parts, lacks_number, number_of
from mlx_mlm.data.labelled.columns import Table, is_empty, is_prose, text_columns
from mlx_mlm.data.labelled.reading import MAX_ITEMS, NO_LABEL, NO_TEXT, Item, Items, Reading, too_many
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.data.sources import Source
from mlx_mlm.tasks.classify import ClassifySettings, columns
from mlx_mlm.tasks.classify.columns import MULTIPLE as MULTIPLE
from mlx_mlm.tasks.classify.columns import REGRESSION as REGRESSION
from mlx_mlm.tasks.classify.columns import SINGLE as SINGLE
from mlx_mlm.tasks.label_names import LabelNames

logger = logging.getLogger(__name__)


_MAX_LABEL_LENGTH = 200
_MAX_CODES = 50  # More distinct numbers than this are questioned only if they are large.


def reading(settings: ClassifySettings) -> Reading:
    def read(file: File, notes: Notes) -> Iterator[Item]:
        if isinstance(file, folders.ClassFile):
            return folders.class_examples(file, notes, settings)
        return labelled_texts(file, notes, settings, settings.problem)

    def arrange(source: Source) -> Source:
        if settings.label_field:
            return source
        return folders.by_class(source, functools.partial(_holds_labels, options=settings))

    return Reading(
        read,
        arrange=arrange,
        labels=lambda items: _compared_labels(items, settings.problem or problem_of(items)),
        conflict_advice=(
            "If the label is about two texts, name the second with --pair-field. "
            f"If a text has several labels, list them in one row, and give --problem {MULTIPLE}."
        ),
        check=lambda items: _check(items, settings.problem),
        classes=lambda items: _class_counts(items, settings.problem or problem_of(items)),
        shown=_shown_label,
    )


def _holds_labels(file: File, options: LabelledOptions) -> bool:
    """Whether a file has a column that may be its labels."""
    try:
        lines = None if folders.has_rows(file) else plain_text.first_lines(file, options, "label")
        if lines is not None and (len(lines) < 2 or plain_text.are_clauses(lines)):
            return False
        table = Table(file, options, Notes(), "label")
        if columns.named_labels(table, None):
            return True
        text_columns(table, options.text_field, options.pair_field)
    except MlxMlmError:
        return folders.has_rows(file)  # Reading it as a table then reports the error.
    others = [table.columns[key] for key in table.free(lambda values: not is_prose(values))]
    if lines is None:
        return any(len(values) > 1 for values in others)
    # Lines of prose may happen to have one comma each, but what follows it does not repeat.
    return any(len(set(values)) < len(values) for values in others)


def _check(items: Items, problem: str | None) -> None:
    check_text_counts([*items.given, *items.valid], items.given[0])
    if not problem and (warning := label_warning(items.given, problem_of(items.given))):
        logger.warning(warning)


def check_text_counts(items: Sequence[Item], first: Item) -> None:
    """Refuse a mixture of single texts and pairs."""
    if mismatch := next((item for item in items if len(item.texts) != len(first.texts)), None):
        raise mismatch.error(
            f"this row has {counted(len(mismatch.texts), 'text')}, and those of {first.file.name} have "
            f"{len(first.texts)}. Give the files the same columns."
        )


def _class_counts(items: Sequence[Item], problem: str) -> dict[str, int]:
    if problem == REGRESSION:
        return {}
    numbering = Numbering(labels_of(items, problem))
    counts = Counter(number for item in items for number in {numbering(item, name) for name in names_of(item, problem)})
    return {label: counts[number] for number, label in enumerate(numbering.labels)}


def _shown_label(item: Item) -> Any:
    """The label as it is written, unless it is the number of a class that the file names."""
    return _name(item, item.value) if item.names and isinstance(item.value, int) else item.value


def _compared_labels(items: Sequence[Item], problem: str) -> Sequence[Hashable]:
    if problem == REGRESSION:
        return [number_of(item) for item in items]
    if problem == SINGLE:
        return [folded(names_of(item, problem)[0]) for item in items]
    return [tuple(sorted(map(folded, names_of(item, problem)))) for item in items]


def labelled_texts(file: File, notes: Notes, options: LabelledOptions, problem: str | None = None) -> Iterator[Item]:
    """The items' values are their labels as written, or lists of them."""
    header = (options.label_field or "").partition(",")[0] or options.text_field or "label"
    table = Table(file, options, notes, header)
    if not table:
        return
    keys = columns.named_labels(table, options.label_field)
    text_keys = text_columns(table, options.text_field, options.pair_field)
    if not keys:
        keys = columns.remaining_labels(table, problem)
        _check_not_prose(table, options, header)
    names = columns.label_names(keys) if len(keys) > 1 else class_names(file, keys[0])
    items: list[Item] = []
    for line, record in table:
        if len(items) == MAX_ITEMS:
            raise too_many(file.name)
        texts = tuple(table.text(line, record, key) for key in text_keys)
        cells = [field(record, key) for key in keys]
        if not all(texts):
            notes.add(NO_TEXT, line=line)
        elif (names and cells == [-1]) or (cells == ["-"] and keys == [("gold_label",)]):  # as on the Hub, and in SNLI
            notes.add("skipped rows that are marked as unlabelled", line=line)
        else:
            items.append(Item(file, line, texts, cells if len(keys) > 1 else cells[0], names))
    rows = [(item.line, item.value) for item in items]
    if len(keys) > 1:
        values = columns.labels_in_columns(table, keys, rows)
    else:
        values = _completed(columns.labels_in_cells(table, rows, problem), problem, named=bool(names))
    for item, value in zip(items, values, strict=True):
        if value is None:
            notes.add(NO_LABEL, line=item.line)
        else:
            yield item._replace(value=value)


def _check_not_prose(table: Table, options: LabelledOptions, header: str) -> None:
    """In a text file, what follows a comma may be the end of a sentence and not a label."""
    lines = plain_text.first_lines(table.file, options, header)
    if not lines or not plain_text.are_clauses(lines):
        return
    if sum(line.endswith((".", "!", "?")) for line in lines) > len(lines) / 2:
        raise MlxMlmError(
            f"{table.file.name} looks like sentences with commas, and no labels. Give each line a label and a tab; "
            "or if its commas or semicolons do separate columns, give --format csv."
        )
    table.notes.add("cut each line at a comma or semicolon to get its label, though it may be prose with no labels")


def _completed(values: list[Any], problem: str | None, *, named: bool) -> list[Any]:
    """A column's values, with None for the rows that are unlabelled. ``named`` says that the file names its classes."""
    filled = [value for value in values if value is not None]
    # [0, 1] could also list two classes, so it is a multi-hot vector only if every value looks like one.
    if not named and all(_is_multi_hot_pair(value) for value in filled if value != []):
        values = [value and _hot_indices(value) for value in values]
    if problem == MULTIPLE or (problem is None and any(isinstance(value, list) for value in filled)):
        return [[] if value is None else value for value in values]
    if problem == REGRESSION or _are_amounts([value for value in filled if not lacks_number(value)]):
        return [None if lacks_number(value) else value for value in values]
    return [None if value == [] else value for value in values]


def _is_multi_hot_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(each in (0, 1) for each in value)


def problem_of(items: Sequence[Item]) -> str:
    """Lists mean several labels; numbers that are not all whole, regression, unless they are written as codes."""
    values = [item.value for item in items]
    if any(isinstance(value, list) for value in values):
        return MULTIPLE
    return REGRESSION if _are_amounts(values) and not _code_among(values) else SINGLE


def _are_amounts(values: Sequence[Any]) -> bool:
    numbers = [number for value in values if (number := as_number(value)) is not None]
    # Allow a few cells that are not numbers. They are reported as errors later.
    return len(numbers) > 0.9 * len(values) and any(number % 1 for number in numbers)


def _code_among(values: Sequence[Any]) -> str | None:
    """Among a few values that recur, one that is not written as an amount is: 01.5, or 2.10 beside 2.1."""
    written = Counter(value for value in values if isinstance(value, str))
    if len(written) > len(values) / 2:
        return None
    for text in written:
        padded = re.fullmatch(r"(\d+\.\d*[1-9])0+", text)
        if re.match(r"0\d", text) or (padded and min(written[text], written[padded[1]]) > 1):
            return text
    return None


def label_warning(items: Sequence[Item], problem: str) -> str | None:
    """A warning if :func:`problem_of` may have misread the labels."""
    values = [item.value for item in items]
    written = dict.fromkeys(str(value).strip() for value in values)
    for label in written if problem != MULTIPLE else ():
        if len(bracketed(label) or ()) > 1 or _joins_others(label, written):
            read = "a number" if problem == REGRESSION else "one label"
            return f'"{printable(label, 60)}" is read as {read}. If it lists several, give --problem {MULTIPLE}.'
    if problem == SINGLE and written.keys() >= {"-1", "0", "1", "2"} and "-2" not in written:
        return "-1 is read as a class. If it marks rows that have no label, remove them."
    if problem == SINGLE and _are_amounts(values):
        return (
            f"The labels are read as codes, because of how {_code_among(values)} is written. "
            f"If they are amounts, give --problem {REGRESSION}."
        )
    few = len(written) <= min(_MAX_CODES, len(items) / 2)
    if problem == REGRESSION and (
        few or (len(written) < len(items) / 4 and max(as_number(x) or 0 for x in written) > 10)
    ):
        return f"The labels are read as amounts. If they are codes, give --problem {SINGLE}."
    return None


def _joins_others(label: str, others: Container[str]) -> bool:
    """Whether a label is made of several others."""
    divisions = (label_parts(label), re.split(r"\s*[/+&#]\s*", label), label.split())
    return any(len(parts) > 1 and all(part in others for part in parts) for parts in divisions)


def names_of(item: Item, problem: str) -> list[str]:
    """The classes of an item."""
    values = item.value
    if isinstance(values, list) and _is_multi_hot(values):
        values = _hot_indices(values)
    if problem == SINGLE:
        if isinstance(values, list) and len(values) != 1:
            raise item.error(f"this row has {len(values)} labels. Keep one, or give --problem {MULTIPLE}.")
    elif isinstance(values, str):
        if values.count("(") != values.count(")") or values.count("[") != values.count("]"):
            raise item.error(f'the brackets of "{printable(values, 60)}" do not match. Correct them.')
        values = label_parts(values)
    elif isinstance(values, list) and any(isinstance(value, float) and 0 < value < 1 for value in values):
        raise item.error("these labels are shares, not classes. List the classes, or give each one 0 or 1.")
    return list(dict.fromkeys(_name(item, value) for value in (values if isinstance(values, list) else [values])))


def _is_multi_hot(values: list[Any]) -> bool:
    """Whether this is a 0 or 1 for each class, such as [0, 1, 1]. A list of classes would not repeat one."""
    return len(values) > 2 and all(value in (0, 1, "0", "1") for value in values)


def _hot_indices(multi_hot: list[Any]) -> list[int]:
    return [index for index, value in enumerate(multi_hot) if value in (1, "1")]


def _name(item: Item, value: Any) -> str:
    if isinstance(value, dict | list | bytes) or is_empty(value):
        raise item.error(
            f"found {printable(repr(value), 60)} where a label should be. Correct it, or check --label-field."
        )
    if isinstance(value, bool) or str(value).lower() in ("true", "false"):  # Spreadsheets capitalise them.
        return str(value).lower()
    name = str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()
    if len(name) > _MAX_LABEL_LENGTH:
        raise item.error(
            f"this label is longer than {_MAX_LABEL_LENGTH} characters. Correct it, or check --label-field."
        )
    if isinstance(value, str) and name in item.names:
        return name
    return item.names[int(name)] if name.isdecimal() and int(name) < len(item.names) else name


def folded(name: str) -> str:
    """A label without fastText's prefix, case or a final full stop. Labels of one or two letters keep the last two."""
    name = name.removeprefix(fasttext.PREFIX)
    return name if len(name) < 3 else unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def labels_of(items: Sequence[Item], problem: str) -> tuple[str, ...]:
    """The labels, in the file's own order if it has one. Otherwise they are sorted, as numbers if all are numbers."""
    spellings: dict[str, str] = {}
    for name, _ in Counter(name for item in items for name in names_of(item, problem)).most_common():
        if spellings.setdefault(folded(name), name) != name:
            logger.warning('The label "%s" is read as "%s".', printable(name), printable(spellings[folded(name)]))
    found = sorted(spellings.values())
    if all(as_number(name) is not None for name in found):
        found.sort(key=lambda name: as_number(name) or 0.0)
    places = {name: place for place, name in enumerate(items[0].names)}
    found.sort(key=lambda name: places.get(name, len(places)))
    shown = listing([printable(name, 40) for name in found])
    if len(found) < 2:
        what = f"only the label {shown}" if found else "no labels"
        raise ReadError(f"The training data has {what}, and a classifier needs two. Check --label-field.")
    if problem == MULTIPLE and (doubt := _doubt_about_several(items, found)):
        logger.warning("%s", doubt)
    return tuple(found)


def _doubt_about_several(items: Sequence[Item], labels: Sequence[str]) -> str | None:
    known = set(labels)
    if unused := [
        printable(name, 40) for name in items[0].names if name not in known and _name(items[0], name) not in known
    ]:
        return f"No training example has the label {listing(unused)}, so the model will not have it."
    if any(isinstance(item.value, list) and item.value for item in items):
        return None
    if joined := next((label for label in labels if _joins_others(label, known)), None):
        return f'"{printable(joined, 60)}" is read as one label. If it lists several, put semicolons between them.'
    if known == {"0", "1"}:
        return "The labels are 0 and 1. If each label has a column of its own, name them all: --label-field A,B,C."
    return None


class Numbering:
    """Maps a model's labels to the indices of its outputs."""

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = labels
        self._numbers = {spelling(label): number for spelling in (folded, str) for number, label in enumerate(labels)}
        self._names = LabelNames(labels)

    def named(self, items: Sequence[Item], problem: str) -> Sequence[Item]:
        """The items, with their labels read as the model's class numbers if none matches one of its names."""
        if any(folded(name) in self._numbers for item in items for name in names_of(item, problem)):
            return items
        numbered = [item._replace(names=self.labels) for item in items]
        if not all(name in self._numbers for item in numbered for name in names_of(item, problem)):
            return items
        pairs = [f"{number} is {printable(label, 40)}" for number, label in enumerate(self.labels)]
        logger.info("The labels are read as the model's own numbers: %s.", listing(pairs, limit=20))
        return numbered

    def find(self, name: str) -> int | None:
        return self._numbers.get(self._names.own_spelling(name), self._numbers.get(folded(name)))

    def __call__(self, item: Item, name: str) -> int:
        number = self.find(name)
        if number is None:
            known = listing([printable(label, 40) for label in self.labels], limit=20)
            raise item.error(
                f'the label "{printable(name, 60)}" is not in the training data, whose labels are {known}. '
                "Correct or remove the row, or add training examples of it."
            )
        return number
