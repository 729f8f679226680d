"""The modules that all architectures share. They hold the parameters, and call the functions in ``ops``."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.ops.dispatch import is_forward_only
from mlx_mlm.ops.dropout import random_bits
from mlx_mlm.ops.frozen_linear import LowRank, frozen_linear
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.gradients import checkpoint
from mlx_mlm.ops.integer_linear import integer_linear
from mlx_mlm.ops.layer_norm import layer_norm
from mlx_mlm.ops.linear import linear
from mlx_mlm.ops.matrices import Matrix, Quantized, dense, rows_of


class MatrixModule(nn.Module):
    """Holds one matrix. If quantised, that is ``weight``, ``scales`` and ``biases``, as in MLX's own layers."""

    def __init__(self, rows: int, columns: int, std: float) -> None:
        super().__init__()
        self.std = std
        self.bits: int | None = None
        self.weight = mx.zeros((rows, columns))

    @property
    def matrix(self) -> Matrix:
        return self.weight if self.bits is None else Quantized(self.weight, self.scales, self.biases, self.bits)

    def set_matrix(self, matrix: Matrix) -> None:
        """Replace the matrix. A quantised one is frozen, and a float one is trainable."""
        keys = ["weight", "scales", "biases"]
        if isinstance(matrix, Quantized):
            self.weight, self.scales, self.biases, self.bits = matrix
            self.freeze(keys=keys, recurse=False)
        else:
            self.weight, self.bits = matrix, None
            self.unfreeze(keys=keys, recurse=False)
            for key in keys[1:]:
                self.pop(key, None)

    def merged(self) -> mx.array:
        """The matrix in floats, with any adapter merged in. It is computed on each call."""
        return dense(self.matrix, self.matrix.dtype)


class Linear(MatrixModule):
    """``x @ weight.T + bias``, computed in ``dtype`` whatever the parameters are stored in."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float) -> None:
        super().__init__(outputs, inputs, std)
        self.dtype = mx.float32
        self.lora_scale = 0.0
        self.integers = False  # The matrix has 8 bits and no adapter, and the input may be rounded to 8 bits too.
        if bias:
            self.bias = mx.zeros((outputs,))

    @property
    def adapter(self) -> LowRank | None:
        return LowRank(self.lora_a, self.lora_b, self.lora_scale) if "lora_a" in self else None

    def set_adapter(self, adapter: LowRank | None) -> None:
        """With an adapter, the matrix is frozen."""
        if adapter is None:
            self.pop("lora_a", None)
            self.pop("lora_b", None)
        else:
            self.lora_a, self.lora_b, self.lora_scale = adapter
            self.freeze(keys="weight", recurse=False)

    def merged(self) -> mx.array:
        if (adapter := self.adapter) is None:
            return super().merged()
        a, b = adapter.a.astype(mx.float32), adapter.b.astype(mx.float32)
        return mx.addmm(dense(self.matrix, mx.float32), b, a, alpha=adapter.scale).astype(self.matrix.dtype)

    def __call__(self, x: mx.array, outputs: slice | None = None) -> mx.array:
        """``outputs`` limits the result to a range of its columns."""
        x, matrix, bias, adapter = x.astype(self.dtype), self.matrix, self.get("bias"), self.adapter
        if outputs is not None:
            matrix, bias = rows_of(matrix, outputs), None if bias is None else bias[outputs]
            adapter = None if adapter is None else adapter._replace(b=adapter.b[outputs])
        if self.integers and isinstance(matrix, Quantized):
            return integer_linear(x, [(matrix, bias)])[0]
        if isinstance(matrix, Quantized) or adapter is not None:
            return frozen_linear(x, matrix, bias, adapter)
        return linear(x, matrix, bias, frozen="weight" in self._no_grad)


def each_of(layers: Sequence[Linear], x: mx.array) -> list[mx.array]:
    """Several layers' results for one input, which is cast or rounded only once."""
    x = x.astype(layers[0].dtype)
    if all(layer.integers for layer in layers):
        return integer_linear(x, [(cast(Quantized, layer.matrix), layer.get("bias")) for layer in layers])
    return [layer(x) for layer in layers]


class Embedding(MatrixModule):
    def __init__(self, rows: int, width: int, *, std: float, zero_row: int | None = None) -> None:
        super().__init__(rows, width, std)
        self.zero_row = zero_row

    def __call__(self, ids: mx.array) -> mx.array:
        if self.bits is None:
            return gather(self.weight, ids).astype(mx.float32)
        return dense(rows_of(self.matrix, ids), mx.float32)


class LayerNorm(nn.Module):
    def __init__(self, width: int, *, eps: float, bias: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = mx.ones((width,))
        if bias:
            self.bias = mx.zeros((width,))

    def __call__(self, x: mx.array, dtype: mx.Dtype = mx.float32) -> mx.array:
        """``dtype`` is the result's. It can be 16 bits if only a matrix product reads the result."""
        return layer_norm(x, self.weight, self.get("bias"), self.eps, dtype)


def recomputed(function: Callable[..., Any], modules: Sequence[nn.Module], *arrays: mx.array) -> Any:
    """``function(*arrays)``, keeping nothing for the backward pass but its arguments.

    ``modules`` must hold every parameter that the function uses: any other parameter gets no gradient.
    """
    if is_forward_only():
        return function(*arrays)

    def with_parameters(parameters: list[dict[str, Any]], *arrays: mx.array) -> Any:
        outer = [module.trainable_parameters() for module in modules]
        for module, values in zip(modules, parameters, strict=True):
            module.update(values)
        try:
            return function(*arrays)
        finally:
            for module, values in zip(modules, outer, strict=True):
                module.update(values)

    return checkpoint(with_parameters, [module.trainable_parameters() for module in modules], *arrays)


def selected(x: mx.array, inputs: Inputs) -> mx.array:
    return x if inputs.selection is None else gather(x, inputs.selection.index)


class SavedActivations(NamedTuple):
    """How many vectors a layer saves for its backward pass, for each token."""

    residual: int  # of the residual stream, which is float32
    hidden: int  # other vectors of the model's width
    mlp: int  # of the MLP's width


class MaskedLM(nn.Module):
    """An encoder with a head that predicts tokens. For another task, it has a ``classifier`` as well or instead.

    ``model(inputs)`` gives the encoder's states, (tokens or selected tokens, width), and ``model.head`` prepares
    them for ``model.vocabulary()``. A tied decoder has no parameter of its own: it is the embedding table.
    A new model holds zeros until it is loaded or :meth:`initialize` is called.
    """

    config: EncoderConfig
    embeddings: Any
    layers: list[Any]
    head: Any
    classifier: Any
    dense: list[Any]  # an embedder's Dense modules, if it has any
    truncation: float | None = None  # of the initial normal distribution, in standard deviations
    saved_activations: SavedActivations
    last_type: int | None = None  # the tokenizer's type for the last token of one text; None if it gives no types
    caches_keys = True  # Tokens meet only in ``attention``, so it can write text with a cache of keys and values.

    def __init__(self) -> None:
        super().__init__()
        self.checkpointing = False
        self.dtype = mx.float32

    def __call__(self, inputs: Inputs) -> mx.array:
        return self.finish(deque(self.states(inputs), maxlen=1).pop())

    def stack(self) -> list[Any]:
        """The layers in the order that they are applied. A shared one comes several times."""
        return self.layers

    def states(self, inputs: Inputs) -> Iterator[mx.array]:
        """The embeddings, then the output of each layer, before :meth:`finish`. Only the last uses the selection."""
        x, stack = self.embeddings(inputs), self.stack()
        yield x
        for depth, layer in enumerate(stack, 1):
            # Every layer but the last must compute all tokens, since the next one attends to them.
            layer_inputs = inputs if depth == len(stack) else inputs.whole()
            # A shared layer needs new dropout masks each time.
            if layer_inputs.noise is not None and len(stack) > len(self.layers):
                layer_inputs = layer_inputs._replace(noise=random_bits(layer_inputs.noise, mx.array(depth)))
            x = self.apply_layer(layer, x, layer_inputs)
            yield x

    def apply_layer(self, layer: nn.Module, x: mx.array, inputs: Inputs) -> mx.array:
        return self.call_layer(layer, x, inputs)

    def call_layer(self, layer: nn.Module, x: mx.array, inputs: Inputs, *shared: mx.array) -> mx.array:
        """``shared`` holds further inputs that need gradients, such as a table that all layers read."""

        def call(x: mx.array, *shared: mx.array) -> mx.array:
            return layer(x, inputs, *shared)

        return recomputed(call, [layer], x, *shared) if self.checkpointing else call(x, *shared)

    def finish(self, x: mx.array) -> mx.array:
        return x

    @property
    def decoder(self) -> Embedding:
        """The module whose weight is the output matrix."""
        return self.embeddings.tokens if self.config.tie_word_embeddings else self.head.decoder

    @property
    def output_parts(self) -> list[MatrixModule]:
        """The decoder; and, if the head is wider than it, the module that holds the other columns, transposed."""
        return [self.decoder, self.head.rest] if "rest" in self.head else [self.decoder]

    def vocabulary(self) -> tuple[mx.array, mx.array | None]:
        """The output matrix (size, width) in floats, and its bias if it has one."""
        decoder, *rest = self.output_parts
        matrix = decoder.matrix
        if isinstance(matrix, Quantized) or matrix.dtype != mx.float32:
            matrix = dense(matrix, self.dtype)
        for part in rest:
            matrix = mx.concatenate([matrix, dense(part.matrix, matrix.dtype).T], axis=1)
        return matrix, self.head.get("bias")

    def features(self, inputs: Inputs) -> mx.array:
        """The input of the output matrix, in the dtype of the matrix products."""
        return self.head(self(inputs)).astype(self.dtype)

    def logits(self, inputs: Inputs) -> mx.array:
        """float32 scores of shape (tokens or selected tokens, vocabulary)."""
        return linear(self.features(inputs), *self.vocabulary()).astype(mx.float32)

    def matrices(self) -> dict[str, MatrixModule]:
        """Every linear layer and table, in the order of their names."""
        modules = sorted(self.named_modules(), key=lambda item: item[0])
        return {name: module for name, module in modules if isinstance(module, MatrixModule)}

    def adapters(self) -> dict[str, LowRank]:
        """The LoRA adapters, under the names of their layers."""
        layers = ((name, module) for name, module in self.matrices().items() if isinstance(module, Linear))
        return {name: adapter for name, module in layers if (adapter := module.adapter) is not None}

    def compute_in(self, dtype: mx.Dtype) -> None:
        """Set the dtype of products and attention. The residual stream, norms and parameters stay as they are."""
        compute_in(self, dtype)

    def initialize(self, seed: int, part: nn.Module | None = None) -> None:
        """Initialise the weights as transformers does, for the whole model or one ``part`` such as the head."""
        initialize(self if part is None else part, seed, self.truncation)


def compute_in(model: nn.Module, dtype: mx.Dtype) -> None:
    for module in model.modules():
        if isinstance(module, Linear | MaskedLM):
            module.dtype = dtype


def initialize(model: nn.Module, seed: int, truncation: float | None = None) -> None:
    """Draw every matrix of ``model`` from a normal distribution of that matrix's own ``std``."""
    modules = sorted(model.named_modules(), key=lambda item: item[0])
    drawn = [module for _, module in modules if isinstance(module, MatrixModule)]
    for module, key in zip(drawn, mx.random.split(mx.random.key(seed), len(drawn)), strict=True):
        shape = module.weight.shape
        if truncation is None:
            module.weight = mx.random.normal(shape, key=key) * module.std
        else:
            module.weight = mx.random.truncated_normal(-truncation, truncation, shape, key=key) * module.std
        if isinstance(module, Embedding) and module.zero_row is not None:
            module.weight[module.zero_row] = 0
