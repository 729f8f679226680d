"""ModernBERT: pre-norm, rotary positions, a gated MLP, and sliding windows in most layers."""

import math

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import ModernBertConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, LayerNorm, Linear, MaskedLM, SavedActivations, recomputed, selected
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.dropout import Dropout, dropout


def _norm(config: ModernBertConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, eps=config.norm_eps, bias=config.norm_bias)


def _output_std(config: ModernBertConfig) -> float:
    return config.initializer_range / math.sqrt(2 * config.num_hidden_layers)


class Embeddings(nn.Module):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = Embedding(config.vocab_size, config.hidden_size, std=config.initializer_range)
        self.norm = _norm(config)

    def __call__(self, inputs: Inputs) -> mx.array:
        return dropout(self.norm(self.tokens(inputs.ids)), Dropout.at(0, self.config.embedding_dropout, inputs.noise))


class Layer(nn.Module):
    def __init__(self, config: ModernBertConfig, index: int) -> None:
        super().__init__()
        self.config = config
        self.site = 1 + 3 * index  # the number of the first of this layer's three dropouts
        sliding = config.layer_types[index] == "sliding_attention"
        self.radius = config.local_attention // 2 if sliding else None
        self.theta = config.local_rope_theta if sliding else config.global_rope_theta
        width, inner, std = config.hidden_size, config.intermediate_size, config.initializer_range
        # The embeddings have just been normalised when they reach the first layer.
        self.attention_norm = _norm(config) if index else nn.Identity()
        self.qkv = Linear(width, 3 * width, bias=config.attention_bias, std=std)
        self.attention_out = Linear(width, width, bias=config.attention_bias, std=_output_std(config))
        self.mlp_norm = _norm(config)
        self.mlp_in = Linear(width, 2 * inner, bias=config.mlp_bias, std=std)
        self.mlp_out = Linear(inner, width, bias=config.mlp_bias, std=_output_std(config))

    def projections(self, x: mx.array, inputs: Inputs) -> list[mx.array]:
        """The queries of the selected tokens, and the keys and values of all, side by side where they can be."""
        width = self.config.hidden_size
        if isinstance(self.attention_norm, LayerNorm):
            # The gradient of a selection is summed, which needs float32.
            x = self.attention_norm(x, self.qkv.dtype if inputs.selection is None else mx.float32)
        if inputs.selection is None:
            return [self.qkv(x)]
        return [self.qkv(selected(x, inputs), slice(width)), self.qkv(x, slice(width, None))]

    def __call__(self, x: mx.array, inputs: Inputs) -> mx.array:
        config, noise = self.config, inputs.selected_noise

        def project_up(x: mx.array) -> mx.array:
            return self.mlp_in(self.mlp_norm(x, self.mlp_in.dtype))

        def project_down(wide: mx.array) -> mx.array:
            gated = activate(wide, config.hidden_activation, gated=True)
            return self.mlp_out(dropout(gated, Dropout.at(self.site + 2, config.mlp_dropout, noise)))

        # Norms and gates are cheap to recompute in the backward pass. The products after them are not repeated.
        attended = attention(
            recomputed(lambda x: self.projections(x, inputs), [self.attention_norm, self.qkv], x),
            inputs.layout,
            heads=config.num_attention_heads,
            selection=inputs.selection,
            radius=self.radius,
            theta=self.theta,
            dropout=Dropout.at(self.site, config.attention_dropout, noise),
        )
        y = dropout(self.attention_out(attended), Dropout.at(self.site + 1, config.attention_dropout, noise))
        x = selected(x, inputs) + y
        wide = recomputed(project_up, [self.mlp_norm, self.mlp_in], x)
        return x + recomputed(project_down, [self.mlp_out], wide)


class Head(nn.Module):
    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.activation = config.classifier_activation
        width = config.hidden_size
        self.dense = Linear(width, width, bias=config.classifier_bias, std=_output_std(config))
        self.norm = _norm(config)
        if config.decoder_bias:
            self.bias = mx.zeros((config.vocab_size,))
        if not config.tie_word_embeddings:
            self.decoder = Embedding(config.vocab_size, width, std=_output_std(config))

    def __call__(self, x: mx.array) -> mx.array:
        return self.norm(activate(self.dense(x), self.activation))


class ModernBert(MaskedLM):
    saved_activations = SavedActivations(residual=2, hidden=4, mlp=2)

    def __init__(self, config: ModernBertConfig) -> None:
        super().__init__()
        self.config = config
        self.truncation = config.initializer_cutoff_factor
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.final_norm = _norm(config)
        self.head = Head(config)

    def finish(self, x: mx.array) -> mx.array:
        return self.final_norm(x)
