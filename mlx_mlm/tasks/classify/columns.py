"""Which columns of a table hold a classifier's labels, and what their cells mean."""

import re
import shlex
from collections.abc import Sequence
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.fields import Key, named_column, simplified
from mlx_mlm.data.files import printable
from mlx_mlm.data.labelled.cells import are_switches, as_number, as_switch, bracketed, label_parts
from mlx_mlm.data.labelled.columns import LABEL, Table, are_row_numbers, is_empty, is_prose, listed

SINGLE, MULTIPLE, REGRESSION = "single-label", "multi-label", "regression"
_UNLABELLED = -1  # in every column of a row
_BARE_SWITCHES = re.compile(r"[01](\.0)?([,;| ] *[01](\.0)?)+")
_BITS = re.compile(r"[01]{3,}")


def named_labels(table: Table, given: str | None) -> list[Key]:
    """The columns that --label-field names; or without it, the one with a usual name, if there is one."""
    if given is None:
        usual = table.named("label", "--label-field", None, LABEL)
        nested = (keys for name in (*LABEL[:2], "cats") if (keys := _inside(table, name)))
        keys = [usual] if usual else next((keys for keys in nested if _have_switches(table, keys)), [])
    elif named_column(list(table.columns), given) is None and _inside(table, given):
        keys = _inside(table, given)
    else:
        keys = [key for name in _names(table, given) if (key := table.named("label", "--label-field", name))]
    return _chosen(table, keys)


def _names(table: Table, given: str) -> list[str]:
    """The distinct names in a list with commas. A column's own name may have commas too."""
    parts = given.split(",")
    names = []
    while parts:
        sizes = range(len(parts), 0, -1)
        size = next((size for size in sizes if named_column(list(table.columns), ",".join(parts[:size]).strip())), 1)
        names.append(",".join(parts[:size]).strip())
        del parts[:size]
    return list(dict.fromkeys(filter(None, names))) or [given]


def _inside(table: Table, name: str) -> list[Key]:
    """The keys of the objects in the column ``name``."""
    return [key for key in table.columns if len(key) == 2 and simplified(key[0]) == simplified(name)]


def _have_switches(table: Table, keys: Sequence[Key]) -> bool:
    return len(keys) > 1 and all(are_switches(table.columns[key]) for key in keys)


def _chosen(table: Table, keys: list[Key]) -> list[Key]:
    return [table.choose("labels" if len(keys) > 1 else "label", key) for key in keys]


def remaining_labels(table: Table, problem: str | None) -> list[Key]:
    """The only unused column that is not prose; or several, if each says yes or no to the label that it is named."""
    others = table.free(lambda values: not is_prose(values))
    others = [key for key in others if not _is_index(table, key)] or others
    switches = table.free(_are_mostly_switches)
    is_clear = switches == others and any(len(table.columns[key]) > 1 for key in switches)
    if len(switches) > 1 and (is_clear or problem == MULTIPLE):
        return _chosen(table, switches)
    if len(switches) > 1:
        flag = shlex.quote(",".join(printable(".".join(key)) for key in switches))
        error = table.missing("obvious column for the label", "--label-field")
        raise MlxMlmError(f"{error} If each column of yes and no is a label, give --label-field {flag}.")
    if len(table.columns) == 1:
        raise MlxMlmError(
            f"{table.file.name} has texts but no labels. Give a table with a column of labels, "
            "lines in fastText's format (__label__NAME TEXT), or a folder for each class."
        )
    return [table.only("label", "--label-field", others)]


def _is_index(table: Table, key: Key) -> bool:
    """pandas and R save the numbers of the rows, in any order, in a first column with no name."""
    cells = list(map(str, table.columns[key]))
    is_unnamed = key == ("1",) and not table.is_headerless
    return are_row_numbers(cells) or (is_unnamed and len(set(cells)) == len(cells) and all(map(str.isdecimal, cells)))


def _are_mostly_switches(values: list[Any]) -> bool:
    """Allow a few other cells. They are reported as errors later."""
    return sum(as_switch(value) is not None or as_number(value) == _UNLABELLED for value in values) > 0.9 * len(values)


def labels_in_columns(table: Table, keys: Sequence[Key], rows: Sequence[tuple[int, list[Any]]]) -> list[Any]:
    """Each row's list of labels, or None if it is unlabelled. ``rows`` have a line, and a cell for each key.

    Either each column says yes or no to the label that it is named, or each holds the name of a label.
    """
    sample = [value for key in keys for value in table.columns[key]]
    if sum(as_switch(value) is not None or as_number(value) is not None for value in sample) <= len(sample) / 2:
        return [[table.clean(line, cell) for cell in cells if not is_empty(cell)] for line, cells in rows]
    names = label_names(keys)
    says_no = any(as_switch(value) is False for value in sample)  # If not, an empty cell is the way to say no.
    found: list[Any] = []
    for line, cells in rows:
        if (says_no and all(map(is_empty, cells))) or all(as_number(cell) == _UNLABELLED for cell in cells):
            found.append(None)
        else:
            found.append(_switched_on(table, line, dict(zip(names, cells, strict=True))))
    return found


def label_names(keys: Sequence[Key]) -> list[str]:
    names = [key[-1] for key in keys]
    return names if len(set(names)) == len(names) else [".".join(key) for key in keys]


def _switched_on(table: Table, line: int, switches: dict[Any, Any]) -> list[str]:
    for name, cell in switches.items():
        if as_switch(cell) is None and not is_empty(cell):
            raise table.file.error(
                line,
                f'found "{printable(str(cell), 40)}" for the label "{printable(str(name), 40)}", where 1 or 0 should '
                "be. Correct it, or check --label-field.",
            )
    return [str(name) for name, cell in switches.items() if as_switch(cell)]


def labels_in_cells(table: Table, rows: Sequence[tuple[int, Any]], problem: str | None) -> list[Any]:
    """Each row's label, list of labels, or None. How a cell is read depends on the whole column."""
    cells = [table.clean(line, cell) if isinstance(cell, str) else cell for line, cell in rows]
    written = _parsed(list(dict.fromkeys(cell for cell in cells if isinstance(cell, str) and cell)), problem)
    found = []
    for (line, _), cell in zip(rows, cells, strict=True):
        value = written.get(cell) if isinstance(cell, str) else cell
        if isinstance(value, dict) and are_switches(list(value.values())):
            value = _switched_on(table, line, value)
        found.append(None if value != [] and is_empty(value) else value)
    return found


def _parsed(cells: list[str], problem: str | None) -> dict[str, Any]:
    """The value of each of a column's distinct texts."""
    if problem != REGRESSION and (switches := _bare_switches(cells, problem)):
        return switches
    # pandas writes 1.0 for 1. But if the column has other fractions, 250.0 is kept as written.
    whole = not any(re.search(r"\d\.\d*[1-9]", cell) for cell in cells)
    values = {cell: listed(re.sub(r"^(-?\d+)\.0$", r"\1", cell) if whole else cell) for cell in cells}
    lists = {cell: entries for cell in cells if (entries := bracketed(cell)) is not None}
    if problem == MULTIPLE:
        # Where other cells use semicolons, they show which commas belong to a label.
        with_commas = {part for cell in cells if re.search("[;|]", cell) for part in label_parts(cell) if "," in part}
        return values | {cell: [cell] for cell in cells if cell in with_commas} | lists
    if problem == SINGLE:  # "(0, 10)" may be the name of a class.
        one_hot = {cell: each for cell, each in lists.items() if len(each) > 1 and are_switches(list(each))}
        return values | one_hot | {cell: each for cell, each in lists.items() if re.search("['\"]", cell)}
    # Brackets around one bare word, as in "(none)", do not make a list.
    are_lists = any(len(entries) != 1 or re.search("['\",]", cell) for cell, entries in lists.items())
    return values | lists if are_lists and len(lists) > len(cells) / 2 else values


def _bare_switches(cells: list[str], problem: str | None) -> dict[str, list[int]]:
    """The cells as lists, if all have the same number of zeros and ones, as in ``1 0 1`` or ``1,0,1``."""
    patterns = (_BARE_SWITCHES, _BITS) if problem == MULTIPLE else (_BARE_SWITCHES,)
    if not any(all(map(pattern.fullmatch, cells)) for pattern in patterns):
        return {}
    lists = {cell: [int(digit) for digit in re.findall(r"(?<!\.)[01]", cell)] for cell in cells}
    sizes = set(map(len, lists.values()))
    decimal_commas = sizes == {2} and problem != MULTIPLE and any("," in cell for cell in cells)
    return lists if len(sizes) == 1 and not decimal_commas else {}
