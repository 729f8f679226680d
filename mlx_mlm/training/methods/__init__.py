"""The kinds of run. Each is the ``METHOD`` of the file here that its settings name."""

import importlib

from mlx_mlm.training.methods.base import Method
from mlx_mlm.training.settings.run import RunSettings


def method_for(settings: RunSettings, masker: object = None) -> Method:
    return importlib.import_module(f"{__name__}.{settings.method}").METHOD(settings, masker)
