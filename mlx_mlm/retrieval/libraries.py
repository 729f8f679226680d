"""Imports the libraries of the ``search`` extra when they are used."""

import importlib
from typing import Any

from mlx_mlm.common.errors import MlxMlmError


def require(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError:
        raise MlxMlmError(f"Search needs {package}. Install it with: pip install 'mlx-mlm[search]'") from None
