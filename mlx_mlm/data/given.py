"""The texts that a caller passes in Python: a string, any iterable of them, or a table with a column of them."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import SAMPLE, named_column, simplified
from mlx_mlm.data.files import listing, printable
from mlx_mlm.data.labelled.columns import PAIR, TEXT, is_prose
from mlx_mlm.data.minimal_pairs import known_columns

log = logging.getLogger(__name__)

_SECOND_TEXTS = (*PAIR, "context", "passage")


def listed_texts(
    texts: Any, text_field: str | None = None, pair_field: str | None = None, *, pairs: bool = False
) -> list[Any]:
    """A list of the texts, for the caller to check. A pair is a tuple. With ``pairs``, a table may give them.

    A missing cell is an empty text, as it is in a file, so that results line up with the rows.
    """
    items = _items(texts, text_field, pair_field, pairs)
    missing = [number for number, item in enumerate(items, 1) if any(map(_is_missing, _parts(item)))]
    if missing:
        places = listing([f"number {number}" for number in missing[:10]], len(missing))
        log.warning("Missing values that were taken as empty texts: %s (%s).", f"{len(missing):,}", places)
    return [tuple(map(_text, item)) if isinstance(item, list | tuple) else _text(item) for item in items]


def streamed_texts(texts: Any) -> Iterator[str]:
    """The texts of a column or a table, without the missing ones. An iterator is read only as far as it is needed."""
    for item in texts if isinstance(texts, Iterator) else listed_texts(texts):
        if not isinstance(text := _text(item), str):
            raise MlxMlmError(f"A text must be a string, not {type(text).__name__}.")
        if text:
            yield text


def listed_pairs(pairs: Any) -> list[Any]:
    """A list of paths or minimal pairs, for the caller to check. A table needs the columns that a file of pairs has."""
    names = _column_names(pairs)
    if names is None:
        return [item.tolist() if isinstance(item, np.ndarray) else item for item in pairs]
    by_text = {str(name): name for name in names}
    chosen = known_columns(by_text) or list(by_text)
    if len(chosen) != 2:
        shown = listing([printable(name, 40) for name in by_text], limit=30)
        raise MlxMlmError(f"Cannot tell the pair among the columns ({shown}). Name two good and bad, or zip them.")
    return listed_texts(pairs, chosen[0], chosen[1])


def _items(texts: Any, text_field: str | None, pair_field: str | None, pairs: bool) -> list[Any]:
    if isinstance(texts, os.PathLike):
        raise MlxMlmError(f"{texts} is a path, not a text. Pass it as data=..., or read its texts first.")
    if isinstance(texts, str | bytes):
        return [texts]
    if isinstance(texts, Mapping) and not any(map(_is_sequence, texts.values())):
        if not (text_field or any(simplified(str(name)) in TEXT for name in texts)):
            raise MlxMlmError('This dict has no key "text". If its values are the texts, pass its values().')
        texts = [texts]  # one record
    if _column_names(texts) is None:
        if isinstance(texts, np.ndarray):
            texts = np.atleast_1d(texts)
        if not isinstance(texts, Iterable):
            raise MlxMlmError(f"A text must be a string, not {type(texts).__name__}.")
        items = list(texts) if isinstance(texts, list | tuple) else _cells(texts)
        if not (items and all(isinstance(item, Mapping) for item in items)):
            return [item.tolist() if isinstance(item, np.ndarray) else item for item in items]
        names = dict.fromkeys(name for item in items for name in item)
        texts = {name: [item.get(name) for item in items] for name in names}
    columns = [_column(texts, name) for name in _text_columns(texts, text_field, pair_field, pairs)]
    if len({len(column) for column in columns}) > 1:
        raise MlxMlmError("The two columns of texts differ in length. Give a second text for each first one.")
    return columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _column_names(value: Any) -> list[Any] | None:
    """For a dict, or a table of datasets, Arrow, pandas, Polars or NumPy. None for anything else."""
    if isinstance(value, Mapping):
        return list(value)
    if isinstance(value, np.ndarray):
        return list(value.dtype.names) if value.dtype.names else None
    for attribute in ("column_names", "columns"):
        if hasattr(type(value), attribute) and (names := getattr(value, attribute)) is not None:
            return list(names)
    return None


def _column(table: Any, name: Any) -> list[Any]:
    column = table[name]
    if isinstance(column, Mapping):  # as DataFrame.to_dict gives
        return _cells(column.values())
    if _column_names(column) is not None or not _is_sequence(column):
        shown = printable(repr(name), 40)
        raise MlxMlmError(f"{shown} is not a column of texts. Pass one column, or one split of a data set.")
    return _cells(column)


def _cells(column: Any) -> list[Any]:
    cells = column.to_pylist() if hasattr(column, "to_pylist") else column
    return [float("nan") if cell is None else cell for cell in cells]


def _text_columns(table: Any, text_field: str | None, pair_field: str | None, pairs: bool) -> list[Any]:
    """The column that the caller names; or else ``text``, the only column, or the only column of prose."""
    names = {str(name): name for name in _column_names(table) or ()}
    keys = [(name,) for name in names]
    shown = listing([printable(name, 40) for name in names], limit=30) or "none"

    def named(wanted: str) -> Any:
        if (key := named_column(list(keys), wanted)) is None:
            raise MlxMlmError(f'The table has no column "{printable(wanted)}". Its columns are {shown}.')
        return names[key[0]]

    def usual(choices: Iterable[str]) -> list[Any]:
        return [names[name] for choice in choices for name in names if simplified(name) == choice][:1]

    second = [named(pair_field)] if pair_field else usual(_SECOND_TEXTS) if pairs and not text_field else []
    if text_field:
        return [named(text_field), *second]
    first = usual(TEXT if second else ["text"])
    if first and (pair_field or not second or usual(PAIR)):
        return first + second
    if not (first or pair_field):
        candidates = list(names.values())
        if len(candidates) > 1:
            candidates = [name for name in candidates if _holds_prose(table, name)]
        if len(candidates) == 1:
            return candidates
    example = printable(repr(next((name for name in names.values() if _holds_prose(table, name)), "NAME")), 60)
    raise MlxMlmError(
        f"Cannot tell which column holds the texts. The columns are {shown}. "
        f"Pass one column, such as table[{example}]" + (", or zip two of them for pairs." if pairs else ".")
    )


def _holds_prose(table: Any, name: Any) -> bool:
    return is_prose(cell for cell in _column(table, name)[:SAMPLE] if not _is_missing(cell))


def _parts(item: Any) -> Iterable[Any]:
    return item if isinstance(item, list | tuple) else [item]


def _is_missing(cell: Any) -> bool:
    """NaN, or pandas' NA, which cannot be compared."""
    return (isinstance(cell, float | np.floating) and cell != cell) or type(cell).__name__ == "NAType"


def _text(cell: Any) -> Any:
    if _is_missing(cell):
        return ""
    return str(cell) if isinstance(cell, np.str_) else cell


def column_named(texts: Any, choices: Collection[str]) -> str | None:
    """The only column that has one of these names, if ``texts`` is a table or a list of records."""
    first = texts[0] if isinstance(texts, list | tuple) and texts else texts
    found = [str(name) for name in _column_names(first) or () if simplified(str(name)) in choices]
    return found[0] if len(found) == 1 else None
