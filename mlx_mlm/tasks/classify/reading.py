"""Texts and pairs with a class, several classes or a number."""

import functools
import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import field
from mlx_mlm.data.files import File, Notes, listing, printable
from mlx_mlm.data.formats import class_names
from mlx_mlm.data.labelled.columns import LABEL, Table, is_empty, is_prose, listed, text_columns
from mlx_mlm.data.labelled.reading import NO_TEXT, Item, Reading
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.tasks.classify import ClassifySettings
from mlx_mlm.tasks.label_names import LabelNames

logger = logging.getLogger(__name__)


SINGLE, MULTIPLE, REGRESSION = "single-label", "multi-label", "regression"
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_MAX_LABEL_LENGTH, _MAX_NUMBER = 200, 1e15


def reading(settings: ClassifySettings) -> Reading:
    return Reading(
        functools.partial(labelled_texts, options=settings),
        labels=lambda items: _compared_labels(items, settings.problem or problem_of(items)),
        conflict_advice=(
            "If the label is about two texts, name the second with --pair-field. "
            f"If a text has several labels, list them in one row, and give --problem {MULTIPLE}."
        ),
        classes=lambda items: _class_counts(items, settings.problem or problem_of(items)),
        shown=_shown_label,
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


def labelled_texts(file: File, notes: Notes, options: LabelledOptions) -> Iterator[Item]:
    """The items' values are their labels as written. An empty one is None, or an empty list."""
    table = Table(file, options, notes, options.label_field or options.text_field or "label")
    if not table:
        return
    label = table.named("label", "--label-field", options.label_field, LABEL)
    texts = text_columns(table, options.text_field, options.pair_field)
    label = label or table.only("label", "--label-field", table.free(lambda values: not is_prose(values)))
    names = class_names(file, label)
    # [0, 1] could also list two classes, so it is a multi-hot vector only if every value looks like one.
    multi_hot = not names and all(_is_multi_hot_pair(listed(value)) for value in table.columns[label])
    # pandas writes 1.0 for 1. But if the column has other fractions, 250.0 is kept as written.
    whole = not any(re.search(r"\d\.\d*[1-9]", str(value)) for value in table.columns[label])
    for line, record in table:
        found = tuple(table.text(line, record, key) for key in texts)
        if not all(found):
            notes.add(NO_TEXT, line=line)
            continue
        value = field(record, label)
        if isinstance(value, str):
            value = table.clean(line, value)
            value = listed(re.sub(r"^(-?\d+)\.0$", r"\1", value) if whole else value)
        if (names and value == -1) or (value == "-" and label == ("gold_label",)):  # as on the Hub, and in SNLI
            notes.add("skipped rows that are marked as unlabelled", line=line)
            continue
        if multi_hot and _is_multi_hot_pair(value):
            value = _hot_indices(value)
        yield Item(file, line, found, None if value != [] and is_empty(value) else value, names)


def _is_multi_hot_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(each in (0, 1) for each in value)


def as_number(value: Any) -> float | None:
    """The value as a finite number, or None. A decimal comma is accepted."""
    if isinstance(value, str) and _NUMBER.fullmatch(written := unicodedata.normalize("NFKC", value).strip()):
        value = float(written.replace(",", "."))
    if isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < math.inf:
        return float(value) if abs(value) < 1e300 else None
    return None


def number_of(item: Item) -> float:
    if (number := as_number(item.value)) is None or abs(number) > _MAX_NUMBER:
        found = "nothing" if item.value is None else f'"{printable(str(item.value), 60)}"'
        raise item.error(f"found {found} where a number below {_MAX_NUMBER:g} should be. Correct or remove the row.")
    return number


def problem_of(items: Sequence[Item]) -> str:
    """Lists mean several labels; numbers that are not all whole, regression."""
    values = [item.value for item in items if item.value is not None]
    if any(isinstance(value, list) for value in values):
        return MULTIPLE
    numbers = [number for value in values if (number := as_number(value)) is not None]
    # Allow a few cells that are not numbers. They are reported as errors later.
    return REGRESSION if len(numbers) > 0.9 * len(values) and any(number % 1 for number in numbers) else SINGLE


def label_warning(items: Sequence[Item], problem: str) -> str | None:
    """A warning if :func:`problem_of` may have misread the labels."""
    written = dict.fromkeys(str(item.value).strip() for item in items)
    for label in written if problem != MULTIPLE else ():
        if len(parts := _parts(label)) > 1 and all(part.strip() in written for part in parts):
            read = "a number" if problem == REGRESSION else "one label"
            return f'"{printable(label, 60)}" is read as {read}. If it lists several, give --problem {MULTIPLE}.'
    if problem == SINGLE and written.keys() >= {"-1", "0", "1", "2"} and "-2" not in written:
        return "-1 is read as a class. If it marks rows that have no label, remove them."
    if problem == REGRESSION and len(written) < len(items) / 4 and max(as_number(x) or 0 for x in written) > 10:
        return f"The labels are read as amounts. If they are codes, give --problem {SINGLE}."
    return None


def _parts(cell: str) -> list[str]:
    return [part for part in re.split("[;|]" if re.search("[;|]", cell) else ",", cell) if part.strip()]


def names_of(item: Item, problem: str) -> list[str]:
    """The classes of an item."""
    values = item.value
    if problem == SINGLE:
        if values is None:
            raise item.error("this row has no label. Give it one, or remove it.")
        if isinstance(values, list) and len(values) != 1:
            raise item.error(f"this row has {len(values)} labels. Keep one, or give --problem {MULTIPLE}.")
    elif isinstance(values, str):
        values = _parts(values)
    elif isinstance(values, list) and _is_multi_hot(values):
        values = _hot_indices(values)
    elif isinstance(values, list) and any(isinstance(value, float) and 0 < value < 1 for value in values):
        raise item.error("these labels are shares, not classes. List the classes, or give each one 0 or 1.")
    values = [] if values is None else values if isinstance(values, list) else [values]
    return list(dict.fromkeys(_name(item, value) for value in values))


def _is_multi_hot(values: list[Any]) -> bool:
    """Whether this is a 0 or 1 for each class, such as [0, 1, 1]. A list of classes would not repeat one."""
    return len(values) > 2 and all(value in (0, 1) for value in values)


def _hot_indices(multi_hot: list[Any]) -> list[int]:
    return [index for index, value in enumerate(multi_hot) if value]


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
    return item.names[int(name)] if name.isdecimal() and int(name) < len(item.names) else name


def folded(name: str) -> str:
    """A label without case or a final full stop. Labels of one or two letters keep both."""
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
        raise MlxMlmError(f"The training data has {what}, and a classifier needs two. Check --label-field.")
    return tuple(found)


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

    def __call__(self, item: Item, name: str) -> int:
        number = self._numbers.get(self._names.own_spelling(name), self._numbers.get(folded(name)))
        if number is None:
            known = listing([printable(label, 40) for label in self.labels], limit=20)
            raise item.error(
                f'the label "{printable(name, 60)}" is not in the training data, whose labels are {known}. '
                "Correct or remove the row, or add training examples of it."
            )
        return number
