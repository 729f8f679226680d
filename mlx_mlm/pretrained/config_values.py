"""Checks on single values of a config.json."""

import json
import math
from collections.abc import Mapping
from typing import Any

from mlx_mlm.models.config import ACTIVATIONS

MAX_LAYERS = 1000
MAX_SIZE = 100_000_000
_MAY_BE_ZERO = ("pad_token_id", "type_vocab_size", "initializer_range")


class BadValue(Exception):
    def __init__(self, key: str, value: Any, wanted: str) -> None:
        super().__init__(f"{key} is {json.dumps(value)[:80]}, but must be {wanted}")


def checked(key: str, value: Any, kind: Any) -> Any:
    """``value`` as a ``kind``. Text is the name of an activation."""
    if kind is str:
        if value not in ACTIVATIONS:
            raise BadValue(key, value, f"one of {', '.join(ACTIVATIONS)}")
        return value
    if kind is bool:
        if not isinstance(value, bool):
            raise BadValue(key, value, "true or false")
        return value
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        raise BadValue(key, value, "a number")
    if kind is int:
        least, largest = 0 if key in _MAY_BE_ZERO else 1, MAX_LAYERS if "layers" in key else MAX_SIZE
        if value != math.floor(value) or not least <= value <= largest:
            raise BadValue(key, value, f"a whole number from {least} to {largest:,}")
    elif "dropout" in key:
        if not 0 <= value < 1:
            raise BadValue(key, value, "at least 0 and less than 1")
    elif value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
        raise BadValue(key, value, "more than 0")
    return kind(value)


def rate(source: Mapping[str, Any], key: str, default: float) -> float:
    """The dropout rate under ``key``, where null means the default."""
    return default if source.get(key) is None else checked(key, source[key], float)
