"""DeBERTa-v2 and v3: the post-norm encoder, with disentangled attention over content and relative position."""

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.models import bert
from mlx_mlm.models.config import DebertaConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, LayerNorm, Linear, MaskedLM, MatrixModule
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.disentangled_attention import Distances, disentangled_attention
from mlx_mlm.ops.dropout import Dropout, dropout
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.linear import linear

_CONVOLUTION_SITE = 1 << 19  # the number of its dropout, above those of the layers


def distance_rows(config: DebertaConfig, reach: int) -> np.ndarray:
    """The row of the distance table for each distance (key position minus query position) from -reach to reach."""
    back = np.arange(reach, -reach - 1, -1)
    if config.position_buckets > 0:
        # Half the buckets hold one distance each, and the rest grow. float32 gives the original boundaries.
        half = config.position_buckets // 2
        far = np.maximum(np.abs(back), half).astype(np.float32) / np.float32(half)
        bucket = np.ceil(np.log(far) / np.log(np.float32((config.max_distance - 1) / half)) * np.float32(half - 1))
        back = np.where(np.abs(back) <= half, back, np.sign(back) * (half + bucket.astype(int)))
    return np.clip(back + config.distance_span, 0, 2 * config.distance_span - 1).astype(np.int32)


class Convolution(MatrixModule):
    """DeBERTa-v2's convolution over the embeddings. Its result is added to the output of the first layer."""

    def __init__(self, config: DebertaConfig) -> None:
        super().__init__(config.hidden_size, config.hidden_size, config.initializer_range)
        self.config = config
        self.weight = mx.zeros((config.hidden_size, config.hidden_size, config.conv_kernel_size))
        self.bias = mx.zeros((config.hidden_size,))
        self.norm = LayerNorm(config.hidden_size, eps=config.layer_norm_eps)

    def __call__(self, embedded: mx.array, x: mx.array, inputs: Inputs, dtype: mx.Dtype) -> mx.array:
        config, width = self.config, embedded.shape[1]
        tokens = mx.arange(len(embedded)) if inputs.selection is None else inputs.selection.index
        padded = mx.concatenate([embedded, mx.zeros((1, width))])
        radius = config.conv_kernel_size // 2
        neighbours = inputs.layout.neighbours(tokens, range(-radius, radius + 1))
        windows = gather(padded, neighbours.reshape(-1)).reshape(len(tokens), -1)
        matrix = self.weight.swapaxes(1, 2).reshape(width, -1)
        y = linear(windows.astype(dtype), matrix, self.bias, frozen="weight" in self._no_grad)
        y = dropout(y, Dropout.at(_CONVOLUTION_SITE, config.hidden_dropout_prob, inputs.selected_noise))
        return self.norm(x + (mx.tanh(y) if config.conv_act == "tanh" else activate(y, config.conv_act)))


class Embeddings(nn.Module):
    """Also holds the parameters that all layers share, so they are frozen and copied with the embeddings."""

    def __init__(self, config: DebertaConfig) -> None:
        super().__init__()
        self.config = config
        width, std, eps = config.embedding_width, config.initializer_range, config.layer_norm_eps
        self.tokens = Embedding(config.vocab_size, width, std=std, zero_row=config.pad_token_id)
        if config.position_biased_input:
            self.positions = Embedding(config.max_position_embeddings, width, std=std)
        if config.type_vocab_size:
            self.types = Embedding(config.type_vocab_size, width, std=std)
        if width != config.hidden_size:
            self.projection = Linear(width, config.hidden_size, bias=False, std=std)
        self.norm = LayerNorm(config.hidden_size, eps=eps)
        if config.relative_attention:
            self.distances = Embedding(2 * config.distance_span, config.hidden_size, std=std)
        if config.norm_rel_ebd == "layer_norm":
            self.distance_norm = LayerNorm(config.hidden_size, eps=eps)
        if config.conv_kernel_size:
            self.convolution = Convolution(config)

    def __call__(self, inputs: Inputs) -> mx.array:
        x = self.tokens(inputs.ids)
        if "positions" in self:
            x = x + self.positions(inputs.layout.positions(0))
        if "types" in self:
            types = inputs.types if self.config.type_vocab_size > 1 else None
            x = x + self.types(mx.zeros(1, mx.int32) if types is None else types)
        if "projection" in self:
            x = self.projection(x).astype(mx.float32)
        return dropout(self.norm(x), Dropout.at(0, self.config.hidden_dropout_prob, inputs.noise))

    def distance_table(self, reach: int) -> mx.array:
        """The table's rows for distances up to ``reach``. For short inputs, the layers then project fewer rows.

        There is no dropout here. transformers draws one mask for a whole batch, which would make a document's
        gradient depend on how its batch is split.
        """
        rows = distance_rows(self.config, reach)
        table = self.distances(mx.arange(int(rows[-1]), int(rows[0]) + 1))
        return self.distance_norm(table) if "distance_norm" in self else table


class Layer(bert.Layer):
    config: DebertaConfig

    def __init__(self, config: DebertaConfig, index: int) -> None:
        super().__init__(config, index)
        if config.relative_attention and not config.share_att_key:
            width, std = config.hidden_size, config.initializer_range
            if "c2p" in config.pos_att_type:
                self.distance_key = Linear(width, width, bias=True, std=std)
            if "p2c" in config.pos_att_type:
                self.distance_query = Linear(width, width, bias=True, std=std)

    def attend(self, projections: list[mx.array], inputs: Inputs, drop: Dropout | None, *table: mx.array) -> mx.array:
        config, layout, selection = self.config, inputs.layout, inputs.selection
        heads, terms = config.num_attention_heads, config.pos_att_type
        scale = (config.hidden_size // heads * (1 + len(terms))) ** -0.5
        if not table:
            return attention(projections, layout, heads=heads, scale=scale, selection=selection, dropout=drop)
        rows = distance_rows(config, layout.max_distance)
        distances = Distances(
            self.get("distance_key", self.key)(*table) if "c2p" in terms else None,
            self.get("distance_query", self.query)(*table) if "p2c" in terms else None,
            mx.array(rows - rows[-1]),
        )
        return disentangled_attention(
            projections, distances, layout, heads=heads, scale=scale, selection=selection, dropout=drop
        )


class Deberta(MaskedLM):
    config: DebertaConfig
    saved_activations = bert.Bert.saved_activations
    caches_keys = False

    def __init__(self, config: DebertaConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.head = bert.Head(config)

    def apply_layer(self, layer: nn.Module, x: mx.array, inputs: Inputs) -> mx.array:
        relative = self.config.relative_attention and self.config.pos_att_type
        table = [self.embeddings.distance_table(inputs.layout.max_distance)] if relative else []
        y = self.call_layer(layer, x, inputs, *table)
        if layer is self.layers[0] and "convolution" in self.embeddings:
            return self.embeddings.convolution(x, y, inputs, self.dtype)
        return y
