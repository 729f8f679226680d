"""The post-norm encoder of BERT, DistilBERT, RoBERTa, XLM-R, CamemBERT, ALBERT and ELECTRA."""

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import BertConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import (
    Embedding,
    LayerNorm,
    Linear,
    MaskedLM,
    SavedActivations,
    each_of,
    recomputed,
    selected,
)
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.dropout import Dropout, dropout


def _linear(config: BertConfig, inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, bias=True, std=config.initializer_range)


def _norm(config: BertConfig, width: int) -> LayerNorm:
    return LayerNorm(width, eps=config.layer_norm_eps)


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        width, std, pad = config.embedding_width, config.initializer_range, config.pad_token_id
        self.tokens = Embedding(config.vocab_size, width, std=std, zero_row=pad)
        self.positions = Embedding(
            config.max_position_embeddings, width, std=std, zero_row=pad if config.positions_follow_padding else None
        )
        if config.type_vocab_size:
            self.types = Embedding(config.type_vocab_size, width, std=std)
        self.norm = _norm(config, width)
        if config.always_project or width != config.hidden_size:
            self.projection = _linear(config, width, config.hidden_size)

    def __call__(self, inputs: Inputs) -> mx.array:
        x = self.tokens(inputs.ids)
        if self.config.type_vocab_size:
            # All tokens use the same row, so its gradient is a sum and not a scatter.
            types = inputs.types if self.config.type_vocab_size > 1 else None
            x = x + self.types(mx.array([0]) if types is None else types)
        if "positions" in self:
            x = x + self.positions(inputs.layout.positions(self.config.first_position))
        x = dropout(self.norm(x), Dropout.at(0, self.config.hidden_dropout_prob, inputs.noise))
        return self.projection(x).astype(mx.float32) if "projection" in self else x


class Layer(nn.Module):
    def __init__(self, config: BertConfig, index: int) -> None:
        super().__init__()
        self.config = config
        self.site = 1 + 3 * index  # the number of the first of this layer's three dropouts
        width = config.hidden_size
        self.query = _linear(config, width, width)
        self.key = _linear(config, width, width)
        self.value = _linear(config, width, width)
        self.attention_out = _linear(config, width, width)
        self.attention_norm = _norm(config, width)
        self.mlp_in = _linear(config, width, config.intermediate_size)
        self.mlp_out = _linear(config, config.intermediate_size, width)
        self.mlp_norm = _norm(config, width)

    def attend(self, projections: list[mx.array], inputs: Inputs, drop: Dropout | None, *_shared: mx.array) -> mx.array:
        heads = self.config.num_attention_heads
        return attention(projections, inputs.layout, heads=heads, selection=inputs.selection, dropout=drop)

    def feed_forward(self, x: mx.array, _noise: mx.array | None, /) -> mx.array:
        # The activation is the widest array of the layer, and is cheap to recompute.
        activation = self.config.hidden_act
        return recomputed(lambda wide: self.mlp_out(activate(wide, activation)), [self.mlp_out], self.mlp_in(x))

    def projections(self, x: mx.array, inputs: Inputs) -> list[mx.array]:
        """The queries of the selected tokens, and the keys and values of all."""
        return self._projections(x, selected(x, inputs))

    def _projections(self, x: mx.array, chosen: mx.array) -> list[mx.array]:
        if chosen is x:
            return each_of([self.query, self.key, self.value], x)
        return [self.query(chosen), *each_of([self.key, self.value], x)]

    def __call__(self, x: mx.array, inputs: Inputs, *shared: mx.array) -> mx.array:
        """``shared`` holds any further inputs of an architecture's attention."""
        config, noise = self.config, inputs.selected_noise
        residual = selected(x, inputs)
        projections = self._projections(x, residual)
        drop = Dropout.at(self.site, config.attention_probs_dropout_prob, noise)
        attended = self.attend(projections, inputs, drop, *shared)
        rate = config.hidden_dropout_prob if config.drop_attention_output else 0.0
        y = dropout(self.attention_out(attended), Dropout.at(self.site + 1, rate, noise))
        x = self.attention_norm(residual + y)
        y = self.feed_forward(x, noise)
        rate = config.hidden_dropout_prob if config.drop_mlp_output else 0.0
        return self.mlp_norm(x + dropout(y, Dropout.at(self.site + 2, rate, noise)))


class Head(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.activation = config.head_act
        self.dense = _linear(config, config.hidden_size, config.embedding_width)
        self.norm = _norm(config, config.embedding_width)
        self.bias = mx.zeros((config.vocab_size,))
        if not config.tie_word_embeddings:
            self.decoder = Embedding(config.vocab_size, config.embedding_width, std=config.initializer_range)

    def __call__(self, x: mx.array) -> mx.array:
        return self.norm(activate(self.dense(x), self.activation))


class Bert(MaskedLM):
    saved_activations = SavedActivations(residual=4, hidden=4, mlp=1)

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(config.num_hidden_groups or config.num_hidden_layers)]
        self.head = Head(config)

    def stack(self) -> list[nn.Module]:
        depth = self.config.num_hidden_layers
        return (
            [self.layers[int(index / (depth / len(self.layers)))] for index in range(depth)]
            if len(self.layers) < depth
            else self.layers
        )
