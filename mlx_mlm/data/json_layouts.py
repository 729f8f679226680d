"""Finds the records in a JSON file that is one object, or an array of rows. This covers every layout of pandas."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import PROSE, SAMPLE, field, leaves, simplified
from mlx_mlm.data.files import File, Notes, Record, listing, printable
from mlx_mlm.data.headers import Column, column_keys, has_column, is_usual_name
from mlx_mlm.data.options import ReadOptions

# The usual keys of a file's list of records, and of a record's own text.
_CONTAINERS = ("data", "records", "rows", "items", "examples", "documents", "results")
_TEXTS = ("text", "content", "body", "sentence", "context", "question", "query", "passage", "document", "review")
# What pandas writes for a row's number or date, and what people use as ids.
_ROW_KEY = re.compile(r"\S*\d\S*|\(.*\)")
_MOST_FIELDS = 20  # An object with more texts than this is a collection of them.


def object_records(file: File, value: dict[str, Any], options: ReadOptions, notes: Notes, column: Column) -> list[Any]:
    """The records of a file that is one object. It may be a single record."""
    nested = bool(value) and all(isinstance(item, dict) for item in value.values())
    if options.format in ("json-columns", "json-index"):
        if not nested:
            raise MlxMlmError(
                f"{file.name} is not an object of objects, as --format {options.format} says. Leave it out."
            )
        return _by_column(value) if options.format == "json-columns" else _by_row(value)
    if _is_record(value, column):
        return [value]
    if isinstance(value.get("data"), list) and (rows := _split_layout(value)) is not None:
        return rows
    if nested:
        return _nested(file, value, column)
    if _is_series(value):
        return list(value.values()) if _is_range(value) else _by_column({"value": value})
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    tables = [key for key, item in lists.items() if isinstance(item[0], dict)]
    same_length = len(lists) == len(value) and len({len(item) for item in lists.values()}) == 1
    if same_length and (not tables or any(has_column([key], column) for key in lists if key not in tables)):
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if len(tables) == 1 and _is_container(value, tables[0], notes):
        return lists[tables[0]]
    if len(tables) > 1 and len(lists) == len(value):
        shown = listing([f'"{printable(key, 40)}"' for key in tables])
        raise MlxMlmError(
            f"{file.name} has several lists of records: {shown}. Save each as a file of its own. "
            "If the file is one record, give --format jsonl."
        )
    return [value]


def _is_record(value: dict[str, Any], column: Column) -> bool:
    """Whether the object itself has the text, or a list of words, or the nested column that the user has named."""
    words = [item for key, item in value.items() if key.lower() in ("tokens", "words") and isinstance(item, list)]
    path = tuple(column.split(".")) if isinstance(column, str) else ()
    return (
        any(key.lower() == "text" and isinstance(item, str) for key, item in value.items())
        or any(item and isinstance(item[0], str) for item in words)
        or _is_annotated(value)
        or (len(path) > 1 and field(value, path) is not None)
    )


def _is_annotated(value: dict[str, Any]) -> bool:
    """Whether it is one task or annotation of Label Studio, or spaCy's pairs with the list of their classes."""
    layouts = (("data", "annotations"), ("data", "completions"), ("task", "result"))
    is_task = any(isinstance(value.get(own), dict) and isinstance(value.get(added), list) for own, added in layouts)
    return is_task or value.keys() == {"classes", "annotations"}


def _is_container(value: dict[str, Any], key: str, notes: Notes) -> bool:
    """Whether the objects under ``key`` are the file's records, and not a field of its only record."""
    if simplified(key) in _CONTAINERS:
        return True
    own = {name: item for name, item in value.items() if isinstance(item, str)}
    if any(simplified(name) in _TEXTS for name in own):
        return False
    prose = [name for name, item in own.items() if _is_prose(item)]
    if not prose:
        return True
    objects = [item for item in value[key][:SAMPLE] if isinstance(item, dict)]
    if not any(_is_prose(leaf) or has_column(list(name), "text") for item in objects for name, leaf in leaves(item)):
        return False
    notes.add(
        f'took the records from "{printable(key, 40)}" and left out "{printable(prose[0], 40)}" '
        "(if the file is one record, give --format jsonl)"
    )
    return True


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and bool(PROSE.search(value[:200]))


def _split_layout(value: dict[str, Any]) -> list[Any] | None:
    """The rows of pandas' ``orient="split"``, for a table or a Series. None for another object."""
    data = value["data"]
    names = value.get("columns")
    if isinstance(names, list) and all(isinstance(row, list) and len(row) == len(names) for row in data):
        rows = [dict(zip(map(str, names), row, strict=True)) for row in data]
    elif "name" in value and value.keys() <= {"name", "index", "data"} and not any(isinstance(v, dict) for v in data):
        rows = [{str(value["name"] or "value"): item} for item in data]
    else:
        return None
    index = value.get("index")
    return _with_index(rows, index) if isinstance(index, list) and len(index) == len(rows) else rows


def _is_series(value: dict[str, Any]) -> bool:
    """Whether the object maps row numbers or ids to texts."""
    if not value or not all(isinstance(item, str | None) for item in value.values()):
        return False
    return len(value) > _MOST_FIELDS or _are_row_keys(list(value))


def _nested(file: File, value: dict[str, Any], column: Column) -> list[Any]:
    """An object of objects is a table by column (pandas' default), a table by row, or one record."""
    inner = [list(item) for item in itertools.islice(value.values(), SAMPLE)]
    if not any(map(_ROW_KEY.fullmatch, inner[0])) and all(has_column(keys, column) for keys in inner):
        return _by_row(value)
    outer_score = _column_score(list(value), column)
    inner_score = _column_score(inner[0], column)
    if any(set(keys) != set(inner[0]) for keys in inner):
        if inner_score < 0 < outer_score:
            return _by_column(value)
        return _by_row(value) if outer_score < 0 <= inner_score else [value]
    by_column = _is_uniform(item.values() for item in value.values())
    by_row = _is_uniform([item[key] for item in value.values()] for key in inner[0])
    # Keys that count from 0 may be columns too. A table is usually longer than it is wide.
    is_long = len(value) < len(inner[0]) if by_column else len(value) > len(inner[0])
    values_decide = by_column != by_row and is_long and 2 not in (outer_score, inner_score)
    if outer_score != inner_score and not values_decide:
        return _by_column(value) if outer_score > inner_score else _by_row(value)
    if by_column != by_row:
        return _by_column(value) if by_column else _by_row(value)
    if len(value) == 1 and not outer_score:
        return [value]
    raise MlxMlmError(
        f"{file.name} is an object of objects, and its keys ({listing([printable(key, 40) for key in value])}) could "
        "be columns or rows. Give --format json-columns or --format json-index; or --format jsonl if it is one record."
    )


def _column_score(keys: list[str], column: Column) -> int:
    """2 if the keys have the wanted column, 1 if they have a usual name, -1 if they are like ids, and otherwise 0."""
    if has_column(keys, column):
        return 2
    if _are_row_keys(keys):
        return -1
    return 1 if any(map(is_usual_name, keys)) else 0


def _are_row_keys(keys: list[str]) -> bool:
    is_pair = len(keys) == 2 and all(map(is_usual_name, keys))  # such as sentence1 and sentence2
    return all(map(_ROW_KEY.fullmatch, keys)) and not is_pair


def _is_uniform(columns: Iterable[Iterable[Any]]) -> bool:
    """Whether each of the supposed columns holds one kind of value."""
    return all(len({(type(item), _is_prose(item)) for item in items if item is not None}) <= 1 for items in columns)


def _by_column(value: dict[str, Any]) -> list[Any]:
    index = list(dict.fromkeys(key for cells in value.values() for key in cells))
    return _with_index([{name: cells.get(key) for name, cells in value.items()} for key in index], index)


def _by_row(value: dict[str, Any]) -> list[Any]:
    return _with_index(list(value.values()), list(value))


def _with_index(rows: list[dict[str, Any]], index: list[Any]) -> list[Any]:
    """Keep the rows' ids in a last column, unless they only count from 0."""
    if _is_range(index):
        return rows
    return [row if "index" in row else row | {"index": key} for row, key in zip(rows, index, strict=True)]


def _is_range(keys: Iterable[Any]) -> bool:
    return all(str(key) == str(number) for number, key in enumerate(keys))


def array_records(file: File, values: Iterator[Record], column: Column) -> Iterator[Record]:
    """The items of an array. If they are rows of equal length, they become a table, as from ``orient="values"``."""
    sample = list(itertools.islice(values, SAMPLE))
    items = itertools.chain(sample, values)
    if not (sample and all(_is_row(item) and len(item) == len(sample[0][1]) for _, item in sample)):
        return items
    first = sample[0][1]
    if len(first) > 2 and all(isinstance(cell, str) and " " not in cell for _, row in sample for cell in row):
        return items  # sentences as lists of words, which happen to have one length
    names = [""] * len(first)
    if all(isinstance(cell, str) for cell in first) and has_column(first, column):
        names = next(items)[1]
    keys = column_keys(names)

    def record(line: int, item: Any) -> Record:
        if not isinstance(item, list) or len(item) != len(keys):
            raise file.error(line, f"this is not a row of {len(keys)} values, as those above it are. Correct it.")
        return line, dict(zip(keys, item, strict=True))

    return itertools.starmap(record, items)


def _is_row(item: Any) -> bool:
    """Lists that hold objects or only lists are left to the task, which may know them as annotations."""
    if not isinstance(item, list) or any(isinstance(cell, dict) for cell in item):
        return False
    return not all(isinstance(cell, list) for cell in item)
