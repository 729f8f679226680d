"""Nomic BERT and GTE: the post-norm encoder, with rotary positions and a gated MLP."""

import mlx.core as mx

from mlx_mlm.models import bert
from mlx_mlm.models.config import RotaryBertConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Linear, MaskedLM, SavedActivations, each_of, recomputed
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention
from mlx_mlm.ops.dropout import Dropout, dropout
from mlx_mlm.ops.rotary import Scaled

_GATE_SITES = 1 << 18  # added to the number of a layer's first dropout, for the one after its gate


class Layer(bert.Layer):
    config: RotaryBertConfig

    def __init__(self, config: RotaryBertConfig, index: int) -> None:
        super().__init__(config, index)
        del self["mlp_in"]
        self.mlp_gate = Linear(config.hidden_size, config.intermediate_size, bias=False, std=config.initializer_range)
        self.mlp_up = Linear(config.hidden_size, config.intermediate_size, bias=False, std=config.initializer_range)
        if not config.layer_bias:
            for linear in (self.query, self.key, self.value, self.attention_out, self.mlp_out):
                del linear["bias"]

    def attend(self, projections: list[mx.array], inputs: Inputs, drop: Dropout | None, *_shared: mx.array) -> mx.array:
        config = self.config
        return attention(
            projections,
            inputs.layout,
            heads=config.num_attention_heads,
            selection=inputs.selection,
            theta=Scaled(config.rope_theta, config.rope_factor),
            dropout=drop,
        )

    def feed_forward(self, x: mx.array, noise: mx.array | None) -> mx.array:
        config = self.config
        drop = Dropout.at(_GATE_SITES + self.site, config.hidden_dropout_prob if config.drop_gate else 0.0, noise)

        def project_down(gate: mx.array, up: mx.array) -> mx.array:
            return self.mlp_out(dropout(activate(gate, config.hidden_act) * up, drop))

        return recomputed(project_down, [self.mlp_out], *each_of([self.mlp_gate, self.mlp_up], x))


class RotaryBert(MaskedLM):
    saved_activations = SavedActivations(residual=4, hidden=4, mlp=2)

    def __init__(self, config: RotaryBertConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = bert.Embeddings(config)
        del self.embeddings["positions"]
        self.layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.head = bert.Head(config)
