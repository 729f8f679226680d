"""MPNet: the post-norm encoder, with a learned bias for each distance added to the scores of every layer."""

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models import bert
from mlx_mlm.models.config import MPNetConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, MaskedLM
from mlx_mlm.models.t5 import buckets
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.dropout import Dropout


class Embeddings(bert.Embeddings):
    """Also holds the table that all layers share, so it is frozen and copied with the embeddings."""

    def __init__(self, config: MPNetConfig) -> None:
        super().__init__(config)
        self.distances = Embedding(
            config.relative_attention_num_buckets, config.num_attention_heads, std=config.initializer_range
        )

    def bias(self, reach: int) -> mx.array:
        """(heads, 2 * reach + 1), or fewer columns if ``reach`` is beyond the last bucket."""
        farthest = MPNetConfig.max_distance
        return self.distances(mx.array(buckets(min(reach, farthest), MPNetConfig.buckets, farthest, causal=False))).T


class Layer(bert.Layer):
    def attend(self, projections: list[mx.array], inputs: Inputs, drop: Dropout | None, *bias: mx.array) -> mx.array:
        heads, selection = self.config.num_attention_heads, inputs.selection
        return attention(projections, inputs.layout, heads=heads, selection=selection, dropout=drop, bias=bias[0])


class MPNet(MaskedLM):
    saved_activations = bert.Bert.saved_activations

    def __init__(self, config: MPNetConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.head = bert.Head(config)

    def apply_layer(self, layer: nn.Module, x: mx.array, inputs: Inputs) -> mx.array:
        return self.call_layer(layer, x, inputs, self.embeddings.bias(inputs.layout.max_distance))
