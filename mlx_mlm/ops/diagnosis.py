"""What this installation runs on, and why."""

import importlib
import platform
from importlib.metadata import version
from typing import Any

from mlx_mlm import __version__
from mlx_mlm.ops import device
from mlx_mlm.ops.cpu import blas
from mlx_mlm.ops.dispatch import OPS

_MODULES = (
    *("activation", "adamw", "alignment", "attention", "disentangled_attention", "dropout", "frozen_linear"),
    *("gather", "layer_norm", "linear", "masked_loss", "matrices", "stable_adamw", "teacher_loss"),
)


def diagnose() -> dict[str, Any]:
    """Versions, the device, and each op's path. This runs every self-check."""
    for name in _MODULES:
        importlib.import_module(f"mlx_mlm.ops.{name}")
    versions = {"mlx-mlm": __version__, "python": platform.python_version(), "system": platform.platform()}
    versions |= {name: version(name) for name in ("mlx", "numpy", "tokenizers", "huggingface-hub")}
    choices = {name: OPS[name].choice() for name in sorted(OPS)}
    products = blas.provider
    if blas.problem:
        unused = choices["linear"].path == "native"
        products = "slow, but the native kernels do not use them" if unused else blas.problem
    return {
        "versions": versions,
        "device": device.describe(),
        "products": products,
        "ops": {name: {"path": choice.path, "reason": choice.reason} for name, choice in choices.items()},
    }
