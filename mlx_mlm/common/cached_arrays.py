"""Entries of a cache that are NumPy arrays."""

import hashlib
import json
import zipfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from mlx_mlm.common import cache
from mlx_mlm.common.files import cache_folder, replacing

_DAMAGED = (OSError, EOFError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile)


def cached_arrays(
    name: str, key: Any, names: tuple[str, ...], make: Callable[[], tuple[np.ndarray, ...]]
) -> tuple[np.ndarray, ...]:
    """What ``make`` returns, stored under ``names`` in the cache ``name``. ``key`` is all that it depends on."""
    path = cache_folder(name) / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]}.npz"
    # An .npz file has checksums. If it is missing or damaged, the arrays are made again.
    with suppress(*_DAMAGED), path.open("rb") as file, np.load(file) as stored:
        cache.touch(path)
        return tuple(stored[each] for each in names)
    arrays = make()
    named: dict[str, Any] = dict(zip(names, arrays, strict=True))
    with suppress(OSError):  # The cache may be read-only or full.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            np.savez(temporary, **named)
    cache.trim()
    return arrays
