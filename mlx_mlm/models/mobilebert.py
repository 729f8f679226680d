"""MobileBERT: many thin layers. Each narrows its wide input, attends, applies several MLPs, and widens the result."""

import math

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import MobileBertConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import (
    Embedding,
    LayerNorm,
    Linear,
    MaskedLM,
    MatrixModule,
    SavedActivations,
    recomputed,
    selected,
)
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.dropout import Dropout, dropout
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layout import Layout

_TORCH_EPS = 1e-5  # transformers does not give layer_norm_eps to two of the norms.


class NoNorm(nn.Module):
    """A layer norm's weight and bias, without its statistics."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = mx.ones((width,)), mx.zeros((width,))

    def __call__(self, x: mx.array) -> mx.array:
        return x.astype(mx.float32) * self.weight + self.bias


def _linear(config: MobileBertConfig, inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, bias=True, std=config.initializer_range)


def _norm(config: MobileBertConfig, width: int, eps: float | None = None) -> LayerNorm | NoNorm:
    if config.normalization_type == "no_norm":
        return NoNorm(width)
    return LayerNorm(width, eps=eps or config.layer_norm_eps)


def _trigrams(words: mx.array, layout: Layout) -> mx.array:
    """(tokens, 3 * width): the vectors of the next token, this one and the previous one.

    A neighbour is zero if it is in another document, not at the adjacent position, or hidden by the attention pattern.
    """
    count, width = words.shape
    index = layout.neighbours(mx.arange(count), (1, 0, -1))
    return gather(mx.concatenate([words, mx.zeros((1, width))]), index.reshape(-1)).reshape(count, -1)


class Embeddings(nn.Module):
    def __init__(self, config: MobileBertConfig) -> None:
        super().__init__()
        self.config = config
        width, std = config.hidden_size, config.initializer_range
        self.tokens = Embedding(config.vocab_size, config.embedding_size, std=std, zero_row=config.pad_token_id)
        self.projection = _linear(config, config.embedding_size * (3 if config.trigram_input else 1), width)
        self.positions = Embedding(config.max_position_embeddings, width, std=std)
        self.types = Embedding(config.type_vocab_size, width, std=std)
        self.norm = _norm(config, width, _TORCH_EPS)

    def __call__(self, inputs: Inputs) -> mx.array:
        config, words = self.config, self.tokens(inputs.ids)
        x = self.projection(_trigrams(words, inputs.layout) if config.trigram_input else words)
        types = inputs.types if config.type_vocab_size > 1 else None
        x = x + self.positions(inputs.layout.positions(0)) + self.types(mx.array([0]) if types is None else types)
        return dropout(self.norm(x), Dropout.at(0, config.hidden_dropout_prob, inputs.noise))


class Mlp(nn.Module):
    """An MLP of the bottleneck's width, with its residual connection and its norm."""

    def __init__(self, config: MobileBertConfig, eps: float | None = None) -> None:
        super().__init__()
        self.activation = config.hidden_act
        self.mlp_in = _linear(config, config.intra_bottleneck_size, config.intermediate_size)
        self.mlp_out = _linear(config, config.intermediate_size, config.intra_bottleneck_size)
        self.mlp_norm = _norm(config, config.intra_bottleneck_size, eps)

    def feed_forward(self, x: mx.array) -> mx.array:
        y = recomputed(lambda wide: self.mlp_out(activate(wide, self.activation)), [self.mlp_out], self.mlp_in(x))
        return self.mlp_norm(x + y)


class Layer(Mlp):
    """Its own MLP is the last, as in transformers. ``mlps`` come before it."""

    def __init__(self, config: MobileBertConfig, index: int) -> None:
        super().__init__(config, _TORCH_EPS)
        self.config = config
        self.site = 1 + 2 * index  # the number of the first of this layer's two dropouts
        wide, narrow = config.hidden_size, config.intra_bottleneck_size
        self.bottleneck_in, self.bottleneck_in_norm = _linear(config, wide, narrow), _norm(config, narrow)
        self.query_key_in, self.query_key_norm = _linear(config, wide, narrow), _norm(config, narrow)
        self.query = _linear(config, narrow, narrow)
        self.key = _linear(config, narrow, narrow)
        self.value = _linear(config, wide, narrow)
        self.attention_out, self.attention_norm = _linear(config, narrow, narrow), _norm(config, narrow)
        self.mlps = [Mlp(config) for _ in range(config.num_feedforward_networks - 1)]
        self.bottleneck_out, self.bottleneck_out_norm = _linear(config, narrow, wide), _norm(config, wide)

    def projections(self, x: mx.array, inputs: Inputs) -> list[mx.array]:
        """The queries of the selected tokens, and the keys and values of all."""
        shared = self.query_key_norm(self.query_key_in(x))
        return [self.query(selected(shared, inputs)), self.key(shared), self.value(x)]

    def __call__(self, x: mx.array, inputs: Inputs) -> mx.array:
        config, noise = self.config, inputs.selected_noise
        attended = attention(
            self.projections(x, inputs),
            inputs.layout,
            heads=config.num_attention_heads,
            selection=inputs.selection,
            dropout=Dropout.at(self.site, config.attention_probs_dropout_prob, noise),
        )
        wide = selected(x, inputs)
        x = self.attention_norm(self.bottleneck_in_norm(self.bottleneck_in(wide)) + self.attention_out(attended))
        for mlp in (*self.mlps, self):
            x = mlp.feed_forward(x)
        y = dropout(self.bottleneck_out(x), Dropout.at(self.site + 1, config.hidden_dropout_prob, noise))
        return self.bottleneck_out_norm(wide + y)


class Head(nn.Module):
    """Its result is wider than the table of tokens. The other columns of the output matrix are ``rest``, transposed."""

    def __init__(self, config: MobileBertConfig) -> None:
        super().__init__()
        self.activation = config.hidden_act
        width, std = config.hidden_size, config.initializer_range
        self.dense = _linear(config, width, width)
        self.norm = LayerNorm(width, eps=config.layer_norm_eps)
        self.rest = MatrixModule(width - config.embedding_size, config.vocab_size, std)
        self.bias = mx.zeros((config.vocab_size,))
        if not config.tie_word_embeddings:
            self.decoder = Embedding(config.vocab_size, config.embedding_size, std=std)

    def __call__(self, x: mx.array) -> mx.array:
        return self.norm(activate(self.dense(x), self.activation))


class MobileBert(MaskedLM):
    config: MobileBertConfig
    caches_keys = False  # A token's embedding reads its neighbours.

    def __init__(self, config: MobileBertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.head = Head(config)

    @property
    def saved_activations(self) -> SavedActivations:  # type: ignore[override]
        """The narrow vectors, and the wide ones of all MLPs but one, are counted in units of the model's width."""
        config = self.config
        mlps, width = config.num_feedforward_networks, config.hidden_size
        narrow = config.intra_bottleneck_size / width
        # Each norm keeps its input, and the next layer keeps its output.
        residual = 2 + (5 + 2 * mlps) * narrow
        hidden = 4 * narrow + (mlps - 1) * config.intermediate_size / width
        return SavedActivations(math.ceil(residual), math.ceil(hidden), mlp=1)
