"""The parts that every architecture is made of: parameters around the functions in ``ops``."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.ops.checkpoint import checkpoint
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layer_norm import layer_norm
from mlx_mlm.ops.linear import linear


class Linear(nn.Module):
    """``x @ weight.T + bias``, computed in ``dtype`` whatever the parameters are stored in."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float) -> None:
        super().__init__()
        self.std = std
        self.dtype = mx.float32
        self.weight = mx.zeros((outputs, inputs))
        if bias:
            self.bias = mx.zeros((outputs,))

    def __call__(self, x: mx.array, outputs: slice | None = None) -> mx.array:
        """``outputs`` limits the result to a range of its columns."""
        weight, bias = self.weight, self.get("bias")
        if outputs is not None:
            weight, bias = weight[outputs], None if bias is None else bias[outputs]
        return linear(x.astype(self.dtype), weight, bias, frozen="weight" in self._no_grad)


class Embedding(nn.Module):
    def __init__(self, rows: int, width: int, *, std: float, zero_row: int | None = None) -> None:
        super().__init__()
        self.std = std
        self.zero_row = zero_row
        self.weight = mx.zeros((rows, width))

    def __call__(self, ids: mx.array) -> mx.array:
        return gather(self.weight, ids).astype(mx.float32)


class LayerNorm(nn.Module):
    def __init__(self, width: int, *, eps: float, bias: bool = True) -> None:
        super().__init__()
        self.eps = eps
        self.weight = mx.ones((width,))
        if bias:
            self.bias = mx.zeros((width,))

    def __call__(self, x: mx.array) -> mx.array:
        return layer_norm(x, self.weight, self.get("bias"), self.eps)


def recomputed(function: Callable[..., Any], modules: Sequence[nn.Module], *arrays: mx.array) -> Any:
    """``function(*arrays)``, keeping nothing for the backward pass but its arguments.

    ``modules`` must hold every parameter that the function uses: one that it only closes over gets no gradient.
    """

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


class MaskedLM(nn.Module):
    """An encoder with a head that predicts tokens.

    ``model(inputs)`` gives the encoder's states, (tokens or selected tokens, width), and ``model.head`` prepares
    them for ``model.vocabulary()``. A tied decoder is not a parameter: the embedding table serves both ends.
    A new model holds zeros until it is loaded or :meth:`initialize` is called.
    """

    config: EncoderConfig
    embeddings: Any
    layers: list[Any]
    head: Any
    truncation: float | None = None  # of the initial normal distribution, in standard deviations

    def __init__(self) -> None:
        super().__init__()
        self.checkpointing = False
        self.dtype = mx.float32

    def __call__(self, inputs: Inputs) -> mx.array:
        x = self.embeddings(inputs)
        for layer in self.layers:
            # Every layer but the last must give all tokens, since the next one attends to them.
            seen = inputs if layer is self.layers[-1] else inputs.whole()
            if self.checkpointing:
                x = recomputed(lambda x, layer=layer, seen=seen: layer(x, seen), [layer], x)
            else:
                x = layer(x, seen)
        return self.finish(x)

    def finish(self, x: mx.array) -> mx.array:
        return x

    @property
    def decoder(self) -> nn.Module:
        """The module whose weight is the output matrix."""
        return self.embeddings.tokens if self.config.tie_word_embeddings else self.head.decoder

    def vocabulary(self) -> tuple[mx.array, mx.array | None]:
        """The output matrix (size, width), and its bias if it has one."""
        return self.decoder.weight, self.head.get("bias")

    def features(self, inputs: Inputs) -> mx.array:
        """What the output matrix is applied to, in the dtype of the products."""
        return self.head(self(inputs)).astype(self.dtype)

    def logits(self, inputs: Inputs) -> mx.array:
        """float32 scores of shape (tokens or selected tokens, vocabulary)."""
        return linear(self.features(inputs), *self.vocabulary()).astype(mx.float32)

    def compute_in(self, dtype: mx.Dtype) -> None:
        """Set the dtype of products and attention. The residual stream, norms and parameters stay as they are."""
        for module in self.modules():
            if isinstance(module, Linear | MaskedLM):
                module.dtype = dtype

    def initialize(self, seed: int, part: nn.Module | None = None) -> None:
        """Draw the architecture's reference initialisation, for the whole model or one ``part`` such as the head."""
        modules = sorted((self if part is None else part).named_modules(), key=lambda item: item[0])
        drawn = [module for _, module in modules if isinstance(module, Linear | Embedding)]
        for module, key in zip(drawn, mx.random.split(mx.random.key(seed), len(drawn)), strict=True):
            shape, limit = module.weight.shape, self.truncation
            if limit is None:
                module.weight = mx.random.normal(shape, key=key) * module.std
            else:
                module.weight = mx.random.truncated_normal(-limit, limit, shape, key=key) * module.std
            if isinstance(module, Embedding) and module.zero_row is not None:
                module.weight[module.zero_row] = 0
