"""A model's forward passes for one job: in the job's dtype, and compiled where that pays."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.layers import Linear, MaskedLM, MatrixModule
from mlx_mlm.ops.dispatch import warn_once
from mlx_mlm.pretrained.loading import Pretrained

T = TypeVar("T")


class NotFiniteError(MlxMlmError):
    """A model gave NaN or an infinite value."""


def in_numpy(values: mx.array) -> np.ndarray:
    """As float32. They are computed first, since a GPU's error cannot be caught while NumPy is reading an array."""
    values = values.astype(mx.float32)
    mx.eval(values)
    return np.array(values)


def finite(values: mx.array, name: str, what: str = "values") -> np.ndarray:
    """The outputs of the model ``name``, in NumPy."""
    found = in_numpy(values)
    if not np.isfinite(found).all():
        raise NotFiniteError(f"{name} gives NaN or infinite {what}, so its weights are damaged.")
    return found


class Forward:
    """``model`` computes in ``dtype``. Where that needs a change, it is a copy, and ``pretrained`` stays as it was."""

    def __init__(self, pretrained: Pretrained, dtype: str = "float32") -> None:
        self.pretrained = pretrained
        self.model = _computing_in(pretrained.model, getattr(mx, dtype))

    @functools.cached_property
    def vocabulary(self) -> tuple[mx.array, mx.array | None]:
        """The model's, widened once if it is quantised."""
        return self.model.vocabulary()

    def __call__(self, function: Callable[..., T], arrays: Any, *constants: Any) -> T:
        """``function(arrays, model, *constants)``. Traces are kept by function, so it must not be a closure."""
        model, name = self.model, (function, repr(constants))
        return self.pretrained.traces.run(name, model, lambda arrays: function(arrays, model, *constants), arrays)

    def values(self, function: Callable[..., mx.array], arrays: Any, *constants: Any) -> np.ndarray:
        """The same, as finite float32 values."""
        return self.without_overflow(lambda: finite(self(function, arrays, *constants), self.pretrained.name))

    def without_overflow(self, work: Callable[..., T], *arguments: Any) -> T:
        """``work(*arguments)``. If float16 gives a :class:`NotFiniteError`, this and all later work is in bfloat16."""
        try:
            return work(*arguments)
        except NotFiniteError:
            if self.model.dtype != mx.float16:
                raise
        vars(self).pop("vocabulary", None)
        del self.model  # so that two narrow copies never exist at once
        self.model = _computing_in(self.pretrained.model, mx.bfloat16)
        result = work(*arguments)
        warn_once(
            f"{self.pretrained.name} overflows float16, so the work was done again in bfloat16. "
            "Give --dtype bfloat16 to start with it."
        )
        return result


def _computing_in(model: MaskedLM, dtype: mx.Dtype) -> MaskedLM:
    """For 16 bits, the matrices of products are cast here. For float32, narrow ones stay narrow, to spare memory."""
    if dtype == model.dtype == mx.float32:
        return model
    model = _sharing_arrays(model)
    model.compute_in(dtype)
    if dtype != mx.float32:
        multiplied: list[MatrixModule] = [module for module in model.modules() if isinstance(module, Linear)]
        if "head" in model:
            multiplied.append(model.decoder)
        for module in multiplied:
            if module.bits is None:
                module.weight = module.weight.astype(dtype)
        mx.eval(model.parameters())
    return model


def _sharing_arrays(part: Any) -> Any:
    """A copy of a tree of modules, with the same arrays."""
    if isinstance(part, list):
        return [_sharing_arrays(each) for each in part]
    if not isinstance(part, nn.Module):
        return part
    module = copy.copy(part)
    for key, value in part.items():
        module[key] = _sharing_arrays(value)
    return module
