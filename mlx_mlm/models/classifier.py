"""The head that turns a text's or a token's state into class scores. Families differ only in its options."""

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import ClassifierConfig
from mlx_mlm.models.layers import LayerNorm, Linear
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.dropout import Dropout, dropout

_SITE = 1 << 20  # the number of this dropout layer, higher than any in an encoder


class Classifier(nn.Module):
    def __init__(self, config: ClassifierConfig, width: int, outputs: int, std: float) -> None:
        super().__init__()
        self.config = config
        if config.activation:
            self.dense = Linear(width, width, bias=config.dense_bias, std=std)
        if config.norm_eps:
            self.norm = LayerNorm(width, eps=config.norm_eps, bias=config.norm_bias)
        self.out = Linear(width, outputs, bias=True, std=std)

    def __call__(self, x: mx.array, noise: mx.array | None = None) -> mx.array:
        """float32 scores (rows, outputs) for states (rows, width). Dropout is on if there is ``noise`` (rows,)."""
        x = dropout(self.features(x, noise), Dropout.at(_SITE + 1, self.config.dropout, noise))
        return self.out(x).astype(mx.float32)

    def features(self, x: mx.array, noise: mx.array | None = None) -> mx.array:
        """The input of the last layer."""
        config = self.config
        x = dropout(x, Dropout.at(_SITE, config.input_dropout, noise))
        if config.activation:
            x = mx.tanh(self.dense(x)) if config.activation == "tanh" else activate(self.dense(x), config.activation)
        if config.norm_eps:
            x = self.norm(x)
        return x
