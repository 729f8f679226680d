"""The Dense module of sentence-transformers, which follows an embedder's pooling."""

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import DenseConfig
from mlx_mlm.models.layers import Linear
from mlx_mlm.ops.activation import activate

_PLAIN = {"identity": lambda x: x, "tanh": mx.tanh, "sigmoid": mx.sigmoid}


class Dense(nn.Module):
    """Its parameters have sentence-transformers' names."""

    def __init__(self, config: DenseConfig) -> None:
        super().__init__()
        self.config = config
        sizes, std = (config.in_features, config.out_features), config.in_features**-0.5
        self.linear = Linear(*sizes, bias=config.bias, std=std)
        if config.use_residual and config.in_features != config.out_features:
            self.residual = Linear(*sizes, bias=False, std=std)

    def __call__(self, x: mx.array) -> mx.array:
        """float32 (rows, out_features)."""
        y, name = self.linear(x).astype(mx.float32), self.config.activation
        y = _PLAIN[name](y) if name in _PLAIN else activate(y, name)
        if self.config.use_residual:
            return y + (self.residual(x) if "residual" in self else x)
        return y
