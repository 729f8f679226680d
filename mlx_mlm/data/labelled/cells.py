"""What a cell of labelled data holds: a number, a yes or a no, or a list of labels."""

import math
import re
import unicodedata
from typing import Any

from mlx_mlm.data.files import printable
from mlx_mlm.data.labelled.columns import is_empty, listed
from mlx_mlm.data.labelled.reading import Item

_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|\.\d+)([eE][-+]?\d+)?")
_MAX_NUMBER = 1e15
_NO_NUMBER = ("na", "n/a", "#n/a", "<na>", "nan", "none", "null", "-")  # how R, pandas, Excel and people write a gap
_SWITCHES = dict.fromkeys(("true", "yes", "y", "x", "✓", "✔"), True) | dict.fromkeys(("false", "no", "n"), False)
# How Python, NumPy, PyTorch and R print a collection, and how NumPy prints an entry of one.
_CALL = re.compile(r"(?s)(?:array|tensor|list|set|frozenset|c)\((.*?)(?:, dtype=\S+)?\)")
_NUMPY_SCALAR = re.compile(r"np\.\w{1,12}\(([^()]*)\)")
_BRACKETS = ("[]", "()", "{}")
_MAX_LIST_CHARACTERS = 100_000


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


def lacks_number(value: Any) -> bool:
    """Whether a cell in a column of numbers is empty, or says that it is."""
    return is_empty(value) or (isinstance(value, str) and value.strip().lower() in _NO_NUMBER)


def as_switch(value: Any) -> bool | None:
    """Whether a cell says yes or no, or None if it says neither."""
    if (number := as_number(value)) in (0, 1):
        return number == 1
    return _SWITCHES.get(str(value).strip().lower())


def are_switches(values: list[Any]) -> bool:
    return all(as_switch(value) is not None for value in values)


def label_parts(cell: str) -> list[str]:
    """The labels of ``a;b``, ``a|b``, a label on each line, or else ``a,b``. A comma in parentheses is text."""
    separator = r"[;|\n]" if re.search(r"[;|\n]", cell) else r",(?![^(),]*(?:,[^(),]*){0,9}\))"
    return [part.strip() for part in re.split(separator, cell) if part.strip()]


def bracketed(cell: str) -> list[Any] | dict[Any, Any] | None:
    """The list, tuple, set or dictionary that a cell holds, with or without quotes around its entries; or None."""
    if len(cell) > _MAX_LIST_CHARACTERS:
        return None
    cell = _NUMPY_SCALAR.sub(r"\1", cell)
    if call := _CALL.fullmatch(cell):
        cell = call[1] if call[1].startswith(("[", "{")) else f"[{call[1]}]"
    inside = cell[1:-1]
    if cell[:1] + cell[-1:] not in _BRACKETS:
        return None
    if cell[0] == "{" and isinstance(whole := listed(f"[{cell}]"), list) and isinstance(whole[0], dict):
        return whole[0]
    if isinstance(entries := listed(f"[{inside}]"), list):
        return entries
    if re.match(r"[^(\[{]*[)\]}]", inside):  # "(a) and (b)" is not in one pair of brackets.
        return None
    return [part.strip("'\"") for part in label_parts(inside)]
