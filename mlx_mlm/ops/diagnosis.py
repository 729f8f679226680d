"""The report of ``doctor``: which device and kernels this installation uses, and why."""

import os
import platform
import re
from importlib.metadata import distributions, version
from typing import Any

import mlx.core as mx

from mlx_mlm import __version__
from mlx_mlm.ops import device, dispatch, races
from mlx_mlm.ops.cpu import blas
from mlx_mlm.ops.dispatch import OPS, Choice, Op


def every_op() -> list[Op]:
    # Importing an op's module registers it. These import all the others.
    from mlx_mlm.ops import (  # noqa: F401
        activation,
        adamw,
        alignment,
        disentangled_attention,
        frozen_linear,
        gather,
        integer_linear,
        layer_norm,
        masked_loss,
        pair_loss,
        teacher_loss,
    )

    return [OPS[name] for name in sorted(OPS)]


def diagnose(*, race_again: bool = False) -> dict[str, Any]:
    """Versions, the device, and each op's path. This runs every self-check, and the races that have not been run."""
    if race_again:
        races.forget()
        for op in every_op():
            op.choices.clear()
    versions = {"mlx-mlm": __version__, "python": platform.python_version(), "system": platform.platform()}
    versions |= {name: version(name) for name in ("mlx", "numpy", "tokenizers", "huggingface-hub")}
    # An op without a native path is a part of attention that only Metal has a choice for.
    ops = {op.name: _choices(op) for op in every_op() if op.native or dispatch.backend() == "metal"}
    products = _gpu_products() if device.on_gpu() else blas.provider
    if blas.problem:
        unused = ops["linear"]["path"] == "native"
        products = "slow, but the native kernels do not use them" if unused else blas.problem
    return {"versions": versions, "device": device.describe(), "products": products, "ops": ops}


def _choices(op: Op) -> dict[str, Any]:
    """For a Metal kernel, ``classes`` has those of a default training step, and any others that have been raced."""
    if op.metal is None or dispatch.backend() != "metal":
        return _described(op.choice())
    defaults = op.metal.default_classes(getattr(mx, device.default_dtype(allow_float16=True)))
    classes = {op.label(shape_class): _described(op.choice(shape_class)) for shape_class in defaults}
    first = next(iter(classes.values()))
    for label, result in sorted(races.recorded().items()):
        if label.startswith(f"{op.name}:") and label not in classes:
            path = "metal" if result.won else "reference"
            classes[label] = _described(Choice(path, "raced earlier", op.reference, result))
    failed = next((each for each in classes.values() if "failed" in each["reason"]), None)
    return (failed or first) | {"classes": classes}


def _described(choice: Choice) -> dict[str, Any]:
    return {"path": choice.path, "reason": choice.reason} | (choice.race._asdict() if choice.race else {})


def _gpu_products() -> str:
    """From the M5 on, a GPU has tensor units, which make products several times as fast and float32 less exact."""
    chip = re.search(r"\bM(\d+)\b", str(mx.device_info().get("device_name", "")))
    if chip is None or int(chip[1]) < 5:
        return "Metal"
    if tuple(int(part) for part in platform.mac_ver()[0].split(".") if part) < (26, 2):
        return "Metal, without this chip's tensor units, which need macOS 26.2 or later"
    wheels = "".join(each.read_text("WHEEL") or "" for each in distributions(name="mlx-metal"))
    if (built_for := re.search(r"macosx_(\d+)", wheels)) and int(built_for[1]) < 26:
        return (
            f"Metal, without this chip's tensor units: MLX was built for macOS {built_for[1]}. "
            f"Install it again: pip install --force-reinstall --no-cache-dir mlx-metal=={version('mlx')}"
        )
    if os.environ.get("MLX_ENABLE_TF32") == "0":
        return "Metal, on tensor units in 16 bits; float32 is exact, as MLX_ENABLE_TF32=0 asks"
    return "Metal, on tensor units; float32 products keep about 11 bits, unless you set MLX_ENABLE_TF32=0"
