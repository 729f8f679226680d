"""Evaluates a saved Core ML package op by op, on any machine.

coremltools reads the package back, and computes most ops from its own definitions. This tests the graph and the
weights, but not Apple's compiler. float16 is imitated: every op's result is rounded to its declared type, and so
overflows as it would there. Within an op only sums are wider, as in Apple's processors.
"""

from pathlib import Path

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.frontend.milproto.load import load
from coremltools.converters.mil.mil import Function, types


def _layer_norm(x, axes, epsilon, gamma, beta=None):
    """Each step is rounded, the squares and their sum too. Core ML does not promise anything wider."""

    def mean(values):
        return values.sum(1, np.float32, keepdims=True).astype(np.float16) / np.float16(values.shape[1])

    assert list(axes) == [1] and x.dtype == np.float16
    centred = x - mean(x)
    variance = mean(centred * centred)
    assert np.isfinite(variance).all(), "a norm overflows"
    scaled = centred / np.sqrt(variance + epsilon) * gamma[:, None, None]
    return scaled if beta is None else scaled + beta[:, None, None]


def _convolution(x, weight, bias=None, **options):
    """coremltools cannot compute this op."""
    assert weight.shape[2:] == (1, 1) and options["groups"] == 1 and list(options["strides"]) == [1, 1]
    product = (weight[:, :, 0, 0].astype(np.float32) @ x[0, :, 0].astype(np.float32))[None, :, None]
    return product if bias is None else product + bias[:, None, None]


def _reduction(function):
    """coremltools' own fail with recent releases of NumPy."""
    return lambda x, axes, keep_dims: function(x, axis=tuple(axes), keepdims=bool(keep_dims))


_OWN = {
    "layer_norm": _layer_norm,
    "conv": _convolution,
    "silu": lambda x: x * (0.5 + 0.5 * np.tanh(x.astype(np.float32) / 2)),
    "reduce_max": _reduction(np.max),
    "reduce_sum": _reduction(np.sum),
    "reduce_l2_norm": _reduction(lambda x, **options: np.sqrt(np.sum(x * x, **options))),
}


def _widened(value):
    if isinstance(value, tuple):
        return tuple(map(_widened, value))
    return value.astype(np.float32) if getattr(value, "dtype", None) == np.float16 else value


class Package:
    """It has the ``predict`` of ``coremltools.models.MLModel``."""

    def __init__(self, path):
        self.spec = ct.utils.load_spec(str(path))
        weights = Path(path) / "Data" / "com.apple.CoreML" / "weights"
        self.function = load(self.spec, self.spec.specificationVersion, str(weights)).functions["main"]
        (ids,) = self.spec.description.input
        array = ids.type.multiArrayType
        self.shapes = [tuple(each.shape) for each in array.enumeratedShapes.shapes] or [tuple(array.shape)]
        self.largest = 0.0  # of any float16 result so far

    def predict(self, inputs):
        assert all(ids.shape in self.shapes and ids.dtype == np.int32 for ids in inputs.values())
        values = {var: inputs[name] for name, var in self.function.inputs.items()}
        for op in self.function.operations:
            if op.op_type == "const":
                values[op.outputs[0]] = op.outputs[0].val
                continue
            arguments = {
                name: tuple(values[each] for each in var) if isinstance(var, list | tuple) else values[var]
                for name, var in op.inputs.items()
            }
            for var, result in zip(op.outputs, self._results(op.op_type, arguments), strict=True):
                values[var] = np.asarray(result).astype(types.nptype_from_builtin(var.dtype))
                if var.dtype == types.fp16:
                    assert np.isfinite(values[var]).all(), f"{var.name} overflows"
                    self.largest = max(self.largest, float(np.abs(values[var].astype(np.float32)).max()))
        return {var.name: values[var] for var in self.function.outputs}

    def _results(self, kind, arguments):
        if kind in _OWN:
            return [_OWN[kind](**arguments)]
        with Function({}, opset_version=ct.target(self.spec.specificationVersion)):
            results = getattr(mb, kind)(**{name: _widened(value) for name, value in arguments.items()})
        return [var.val for var in (results if isinstance(results, list | tuple) else [results])]
