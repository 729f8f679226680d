"""How each family of models appears in Hugging Face's files. Every table serves reading and writing alike.

To add a family, add a file here whose ``FAMILIES`` holds it under the ``model_type`` of its config.json.
"""

import importlib
import pkgutil

from mlx_mlm.pretrained.families.base import Family

_MODULES = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
FAMILIES: dict[str, Family] = {
    name: family for module in _MODULES for name, family in getattr(module, "FAMILIES", {}).items()
}
