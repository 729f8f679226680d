"""Forward passes for inference: sequences packed into batches, run in the chosen dtype, and compiled if useful."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.packing import fill_bins
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Linear, MaskedLM, MatrixModule
from mlx_mlm.ops import device
from mlx_mlm.ops.compiling import Repeated, compiles, rounded, sharing_arrays
from mlx_mlm.ops.dispatch import forward_only, rounded_products, warn_once
from mlx_mlm.ops.layout import BLOCK, Selection
from mlx_mlm.ops.linear import linear
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.matrices import use_integer_products

T = TypeVar("T")
LENGTHS_TRIED = 12
FULL = 0.98  # The search for a row length stops once rows are this full.
SHORTEST_ROW = 32  # when row lengths are rounded for compiling
_copies_in_8_bits: weakref.WeakKeyDictionary[Pretrained, Any] = weakref.WeakKeyDictionary()


class NotFiniteError(MlxMlmError):
    """A model gave NaN or an infinite value."""


def in_numpy(values: mx.array) -> np.ndarray:
    """As float32. They are computed first, since a GPU's error cannot be caught while NumPy is reading an array."""
    values = values.astype(mx.float32)
    mx.eval(values)
    return np.array(values)


def finite(values: mx.array, name: str, what: str = "values") -> np.ndarray:
    """The outputs of the model ``name`` in NumPy. NaN or infinity is an error."""
    found = in_numpy(values)
    if not np.isfinite(found).all():
        raise NotFiniteError(f"{name} gives NaN or infinite {what}, so its weights are damaged.")
    return found


class Forward:
    """Runs a model in ``dtype``, and in 8 bits with ``quantize``.

    If that changes the model, ``model`` is a copy, and the one in ``pretrained`` is untouched.
    """

    def __init__(self, pretrained: Pretrained, dtype: str = "float32", quantize: int | None = None) -> None:
        self.pretrained = pretrained
        self._source = _in_8_bits(pretrained) if quantize else pretrained.model
        self._set_dtype(dtype)

    def _set_dtype(self, dtype: str) -> None:
        self.model = _computing_in(self._source, device.array_dtype(dtype))
        self._rounds = self.model.dtype != getattr(mx, dtype)

    @functools.cached_property
    def vocabulary(self) -> tuple[mx.array, mx.array | None]:
        """The model's output matrix and bias. A quantised matrix is dequantised only once."""
        return self.model.vocabulary()

    def __call__(self, function: Callable[..., T], arrays: Any, *constants: Any) -> T:
        """``function(arrays, model, *constants)``. Traces are cached by function, so it must not be a closure."""
        traces, name = self.pretrained.traces, (function, repr(constants))
        with rounded_products(self._rounds):
            return traces.run(name, self.model, lambda arrays, model: function(arrays, model, *constants), arrays)

    def repeated(self, function: Callable[[Any], Any]) -> Repeated:
        """``function``, which runs this model, traced for many calls with arrays of the same shapes."""

        def with_products(arrays: Any) -> Any:
            with rounded_products(self._rounds):
                return function(arrays)

        return Repeated(with_products)

    def logits(self, features: mx.array) -> mx.array:
        """The scores of the whole vocabulary, for each row of ``model.features``."""
        with forward_only(), rounded_products(self._rounds):
            return linear(features, *self.vocabulary)

    def values(self, function: Callable[..., mx.array], arrays: Any, *constants: Any) -> np.ndarray:
        """Call ``function``, and return its result as float32 in NumPy, checked to be finite."""
        return self.without_overflow(lambda: finite(self(function, arrays, *constants), self.pretrained.name))

    def without_overflow(self, work: Callable[..., T], *arguments: Any) -> T:
        """``work(*arguments)``. If float16 gives a :class:`NotFiniteError`, this and all later work is in bfloat16."""
        try:
            with rounded_products(self._rounds):
                return work(*arguments)
        except NotFiniteError:
            if self.model.dtype != mx.float16:
                raise
        vars(self).pop("vocabulary", None)
        del self.model  # so that two 16-bit copies never exist at once
        self._set_dtype("bfloat16")
        with rounded_products(self._rounds):
            result = work(*arguments)
        warn_once(
            f"{self.pretrained.name} overflows float16, so the work was done again in bfloat16. "
            "Give --dtype bfloat16 to start with it."
        )
        return result


def _computing_in(model: MaskedLM, dtype: mx.Dtype) -> MaskedLM:
    """For 16 bits, the weight matrices are cast now. For float32, 16-bit weights stay as they are, to save memory."""
    if dtype == model.dtype == mx.float32:
        return model
    model = sharing_arrays(model)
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


def _in_8_bits(pretrained: Pretrained) -> MaskedLM:
    """Quantising costs as much as many passes, so the copy is kept for as long as the model has the same arrays."""
    if kept := _copies_in_8_bits.get(pretrained):
        source, contents, model = kept
        if source is pretrained.model and all(_holds(module, values) for module, values in contents):
            return model
    model = sharing_arrays(pretrained.model)
    use_integer_products(model)
    contents = [(module, list(module.values())) for module in pretrained.model.modules()]
    _copies_in_8_bits[pretrained] = pretrained.model, contents, model
    return model


def _holds(module: nn.Module, values: list[Any]) -> bool:
    return len(module) == len(values) and all(map(operator.is_, module.values(), values))


class Packed(NamedTuple):
    """``ids`` and ``documents`` are (rows, length). Sequence ``numbers[i]`` begins at flat index ``starts[i]``."""

    ids: np.ndarray
    documents: np.ndarray
    numbers: list[int]
    starts: list[int]

    def selecting(self, positions: np.ndarray) -> tuple[Inputs, np.ndarray]:
        """Inputs that select the tokens at these flat indices, and the row of each in the model's output."""
        selected = np.zeros(self.ids.shape, bool)
        selected.flat[positions] = True
        slots, (rows, length) = np.searchsorted(np.flatnonzero(selected), positions), self.ids.shape
        if not compiles():
            return Inputs.of(self.ids, self.documents, selected), slots
        inputs, width = Inputs.of(self.ids, self.documents), length // 8
        if selected.sum(axis=1).max() > width:
            return inputs, positions
        return inputs._replace(selection=Selection.of(selected, rows * width, width)), slots


def encoder_states(inputs: Inputs, model: MaskedLM) -> mx.array:
    return model(inputs)


def features(inputs: Inputs, model: MaskedLM) -> mx.array:
    return model.features(inputs)


def packed(sequences: Sequence[np.ndarray | Sequence[int]], pad_id: int) -> Iterator[Packed]:
    """Pack sequences into batches that fill the device. If passes are compiled, the batches have few shapes."""
    if not sequences:
        return
    sizes = np.array([len(each) for each in sequences])
    length, items, bounds = _best_packing(sizes)
    rows = [items[start:end].tolist() for start, end in itertools.pairwise(bounds)]
    max_rows = max(1, device.inference_tokens() // length)
    for first in range(0, len(rows), max_rows):
        group = rows[first : first + max_rows]
        shape = len(group), max(int(sizes[row].sum()) for row in group)
        if compiles():
            shape = min(max_rows, rounded(shape[0])), _rounded_length(shape[1])
        batch = Packed(np.full(shape, pad_id), np.full(shape, -1), [], [])
        for index, row in enumerate(group):
            start = 0
            for number in row:
                end = start + len(sequences[number])
                batch.ids[index, start:end], batch.documents[index, start:end] = sequences[number], start
                batch.numbers.append(number)
                batch.starts.append(index * shape[1] + start)
                start = end
        yield batch


def _rounded_length(length: int) -> int:
    """Long rows hold few sequences, so their lengths are rounded in finer steps to limit padding."""
    return rounded(max(length, SHORTEST_ROW), 2 if length <= BLOCK else 4)


def _best_packing(sizes: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """The row length that needs the least padding, or the first that needs almost none; and its bins."""
    total, packings = int(sizes.sum()), []
    if total <= BLOCK:
        return total, np.arange(len(sizes)), np.array([0, len(sizes)])
    for length in _lengths(int(sizes.max())):
        items, bounds = fill_bins(sizes, length)
        packings.append((length, items, bounds))
        if total >= FULL * length * (len(bounds) - 1):
            break
    return min(packings, key=lambda packing: packing[0] * (len(packing[2]) - 1))


def _lengths(longest: int) -> Sequence[int]:
    """Row lengths to try. They are short, which makes attention cheap, and are multiples of the longest sequence."""
    if not compiles():
        return range(longest * max(1, BLOCK // longest), 0, -longest)[:LENGTHS_TRIED]
    if longest <= BLOCK // 4:
        return [BLOCK]
    multiples = range(longest, max(longest, 2 * BLOCK) + 1, longest)
    return sorted({_rounded_length(max(BLOCK, length)) for length in multiples})
