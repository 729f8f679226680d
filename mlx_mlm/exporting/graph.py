"""Each encoder and head, described once as calls to a :class:`Builder`. A format that is a graph supplies the builder.

A new family is exported with no change here if it has one of the config classes in ``ENCODERS``.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.exporting.source import Kind, Source, Weights
from mlx_mlm.models.config import (
    BertConfig,
    DebertaConfig,
    EncoderConfig,
    MobileBertConfig,
    ModernBertConfig,
    MPNetConfig,
    RotaryBertConfig,
)
from mlx_mlm.models.deberta import distance_rows
from mlx_mlm.models.layers import LayerNorm
from mlx_mlm.ops.activation import SYNONYMS
from mlx_mlm.pretrained.families import FAMILIES

# A builder's own handle on a vector for each token of each text, or after pooling on a vector for each text.
# Only the builder knows how the axes are laid out.
Value = Any


class Distances(NamedTuple):
    """Terms of attention that depend on a distance, which is the key's position minus the query's.

    ``rows`` (2 * reach + 1,) gives the row of these tables for each distance from -reach to reach. Longer distances
    are clipped.
    """

    rows: np.ndarray
    keys: Weights | None = None  # (rows, width): a query's product with this is added to its score, before scaling
    queries: Weights | None = None  # (rows, width): likewise, a key's product
    bias: Weights | None = None  # (rows, heads): added after scaling


class Attention(NamedTuple):
    """No token attends to padding."""

    heads: int
    size: int  # of a head
    scale: float  # of the scores
    radius: int | None = None  # Only keys at most this far from the query are seen.
    theta: float | None = None  # of rotary positions, which pair number i of a head with number i + size / 2
    distances: Distances | None = None
    rope_factor: float = 1.0  # Every angle of the rotary positions is divided by it.


class Builder(Protocol):
    def tokens(self, table: Weights) -> Value:
        """The row of each token's id."""

    def types(self, table: Weights) -> Value:
        """The row of each token's type. It is called only if the source ``takes_types``."""

    def positions(self, table: Weights) -> Value:
        """Row 0 for each text's first token, row 1 for its second, and so on."""

    def add(self, a: Value, b: Value) -> Value: ...

    def multiply(self, a: Value, b: Value) -> Value: ...

    def linear(self, x: Value, layer: Weights) -> Value: ...

    def norm(self, x: Value, layer: Weights, eps: float) -> Value:
        """Layer normalisation."""

    def rescaled(self, x: Value, layer: Weights) -> Value:
        """Each vector times the layer's weight, number by number, plus its bias."""

    def activation(self, x: Value, name: str) -> Value:
        """``name`` is gelu, gelu_new (the tanh form), relu, silu, tanh or sigmoid."""

    def split(self, x: Value, sizes: Sequence[int]) -> Sequence[Value]:
        """Each vector, cut into parts of these sizes."""

    def concatenate(self, parts: Sequence[Value]) -> Value: ...

    def attention(self, query: Value, key: Value, value: Value, attention: Attention) -> Value: ...

    def shifted(self, x: Value, distance: int) -> Value:
        """For each token, the vector of the token that is ``distance`` later. Zeros if that is outside its text."""

    def pool(self, x: Value, mode: str) -> Value:
        """A vector for each text, from its tokens but not its padding. ``mode`` is one of ``POOLINGS``."""

    def unit(self, x: Value) -> Value:
        """Each vector, scaled to length 1."""


class Output(NamedTuple):
    """Its shape is (batch, length, width), without the length unless it is ``per_token``, or a width that is None."""

    value: Value
    per_token: bool
    width: int | None  # None: the value holds vectors of one number, and that axis is to be dropped.


class _Graph:
    """A builder, with shorthands that take the model's modules."""

    def __init__(self, builder: Builder, source: Source, residual_scale: float) -> None:
        self.builder, self.source, self.residual_scale = builder, source, residual_scale

    def linear(self, x: Value, layer: nn.Module) -> Value:
        return self.builder.linear(x, self.source.weights(layer))

    def norm(self, x: Value, layer: nn.Module) -> Value:
        if not isinstance(layer, LayerNorm):
            return self.builder.rescaled(x, self.source.weights(layer))
        return self.builder.norm(x, self.source.weights(layer), layer.eps)

    def activation(self, x: Value, name: str) -> Value:
        return self.builder.activation(x, SYNONYMS.get(name, name))

    def looked_up(self, embeddings: nn.Module, first_position: int = 0, words: Value | None = None) -> Value:
        """The sum of the rows for each token's id, type and position, of those tables that the model has.

        ``words`` replaces the rows for the ids.
        """
        builder, source = self.builder, self.source
        tokens, positions = source.weights(embeddings.tokens), None
        has_one_type = "types" in embeddings and not source.takes_types
        if has_one_type and "positions" not in embeddings and source.kind is not Kind.MASKED_LM:
            # That type's row can be a part of each token's, since no output matrix is tied to them.
            return builder.tokens(tokens._replace(weight=tokens.weight + source.weights(embeddings.types).weight[0]))
        x = builder.tokens(tokens) if words is None else words
        if "positions" in embeddings:
            positions = source.weights(embeddings.positions)
            positions = positions._replace(weight=positions.weight[first_position:])
        if "types" in embeddings:
            types = source.weights(embeddings.types)
            if source.takes_types:
                x = builder.add(x, builder.types(types))
            else:  # Every token has type 0, so that row can be a part of each position's.
                rows = positions.weight if positions else np.zeros((source.config.max_length, 1), np.float32)
                positions = Weights("embeddings.positions", rows + types.weight[0])
        return builder.add(x, builder.positions(positions)) if positions else x

    def attention(self, **options: Any) -> Attention:
        config = self.source.config
        size = config.attention_width // config.num_attention_heads
        return Attention(config.num_attention_heads, size, size**-0.5)._replace(**options)


def _post_norm_layer(graph: _Graph, x: Value, layer: nn.Module, attention: Attention) -> Value:
    query, key, value = (graph.linear(x, each) for each in (layer.query, layer.key, layer.value))
    attended = graph.linear(graph.builder.attention(query, key, value, attention), layer.attention_out)
    x = graph.norm(graph.builder.add(x, attended), layer.attention_norm)
    if "mlp_gate" in layer:
        gate = graph.activation(graph.linear(x, layer.mlp_gate), layer.config.hidden_act)
        wide = graph.builder.multiply(gate, graph.linear(x, layer.mlp_up))
    else:
        wide = graph.activation(graph.linear(x, layer.mlp_in), layer.config.hidden_act)
    return graph.norm(graph.builder.add(x, graph.linear(wide, layer.mlp_out)), layer.mlp_norm)


def _bert(graph: _Graph, model: nn.Module, **attention: Any) -> Value:
    embeddings = model.embeddings
    x = graph.norm(graph.looked_up(embeddings, model.config.first_position), embeddings.norm)
    if "projection" in embeddings:
        x = graph.linear(x, embeddings.projection)
    for layer in model.stack():
        x = _post_norm_layer(graph, x, layer, graph.attention(**attention))
    return x


def _mpnet(graph: _Graph, model: nn.Module) -> Value:
    bias = graph.source.values(model.embeddings.bias(model.config.max_distance).T)
    return _bert(graph, model, distances=Distances(np.arange(len(bias)), bias=Weights("embeddings.distances", bias)))


def _rotary_bert(graph: _Graph, model: nn.Module) -> Value:
    return _bert(graph, model, theta=model.config.rope_theta, rope_factor=model.config.rope_factor)


def _deberta(graph: _Graph, model: nn.Module) -> Value:
    embeddings, config = model.embeddings, model.config
    x = graph.looked_up(embeddings)
    if "projection" in embeddings:
        x = graph.linear(x, embeddings.projection)
    x = embedded = graph.norm(x, embeddings.norm)
    scale = (graph.attention().size * (1 + len(config.pos_att_type))) ** -0.5
    for index, layer in enumerate(model.layers):
        distances = _disentangled(graph.source, index) if config.relative_attention and config.pos_att_type else None
        x = _post_norm_layer(graph, x, layer, graph.attention(scale=scale, distances=distances))
        if index == 0 and "convolution" in embeddings:
            x = graph.norm(graph.builder.add(x, _convolved(graph, embedded)), embeddings.convolution.norm)
    return x


def _disentangled(source: Source, index: int) -> Distances:
    """A DeBERTa layer's keys and queries for distances. They do not depend on the text, so they are computed now."""
    layer = source.model.layers[index]
    reach = layer.config.max_length - 1
    table, rows = source.model.embeddings.distance_table(reach), distance_rows(layer.config, reach)

    def projected(term: str, role: str) -> Weights | None:
        if term not in layer.config.pos_att_type:
            return None
        return Weights(f"layers.{index}.{term}", source.values(layer.get(f"distance_{role}", layer[role])(table)))

    return Distances(rows - rows[-1], projected("c2p", "key"), projected("p2c", "query"))


def _convolved(graph: _Graph, x: Value) -> Value:
    """DeBERTa-v2's convolution, as a linear layer over each token's neighbours."""
    convolution = graph.source.model.embeddings.convolution
    layer, radius = graph.source.weights(convolution), convolution.config.conv_kernel_size // 2
    near = graph.builder.concatenate([graph.builder.shifted(x, distance) for distance in range(-radius, radius + 1)])
    matrix = layer.weight.swapaxes(1, 2).reshape(len(layer.weight), -1)
    return graph.activation(graph.builder.linear(near, layer._replace(weight=matrix)), convolution.config.conv_act)


def _mobilebert(graph: _Graph, model: nn.Module) -> Value:
    builder, embeddings = graph.builder, model.embeddings
    words = builder.tokens(graph.source.weights(embeddings.tokens))
    if model.config.trigram_input:
        words = builder.concatenate([builder.shifted(words, 1), words, builder.shifted(words, -1)])
    wide = graph.norm(graph.looked_up(embeddings, words=graph.linear(words, embeddings.projection)), embeddings.norm)
    for layer in model.layers:
        shared = graph.norm(graph.linear(wide, layer.query_key_in), layer.query_key_norm)
        query, key = graph.linear(shared, layer.query), graph.linear(shared, layer.key)
        attended = builder.attention(query, key, graph.linear(wide, layer.value), graph.attention())
        x = graph.norm(graph.linear(wide, layer.bottleneck_in), layer.bottleneck_in_norm)
        x = graph.norm(builder.add(x, graph.linear(attended, layer.attention_out)), layer.attention_norm)
        for mlp in (*layer.mlps, layer):
            y = graph.linear(graph.activation(graph.linear(x, mlp.mlp_in), mlp.activation), mlp.mlp_out)
            x = graph.norm(builder.add(x, y), mlp.mlp_norm)
        wide = graph.norm(builder.add(wide, graph.linear(x, layer.bottleneck_out)), layer.bottleneck_out_norm)
    return wide


def _modernbert(graph: _Graph, model: nn.Module) -> Value:
    """``x`` is the residual stream times ``residual_scale``. Every layer that reads it undoes that."""
    builder, config, scale = graph.builder, model.config, graph.residual_scale

    def into_stream(module: nn.Module) -> Weights:
        name, weight, bias = graph.source.weights(module)
        return Weights(name, weight * scale, None if bias is None else bias * scale)

    def normalised(x: Value, norm: LayerNorm) -> Value:
        return builder.norm(x, graph.source.weights(norm), norm.eps * scale**2)

    x = builder.norm(graph.looked_up(model.embeddings), into_stream(model.embeddings.norm), model.embeddings.norm.eps)
    for layer in model.layers:
        qkv = graph.source.weights(layer.qkv)
        if isinstance(layer.attention_norm, LayerNorm):
            y = builder.linear(normalised(x, layer.attention_norm), qkv)
        else:
            y = builder.linear(x, qkv._replace(weight=qkv.weight / scale))
        query, key, value = builder.split(y, [config.hidden_size] * 3)
        y = builder.attention(query, key, value, graph.attention(radius=layer.radius, theta=layer.theta))
        x = builder.add(x, builder.linear(y, into_stream(layer.attention_out)))
        wide = graph.linear(normalised(x, layer.mlp_norm), layer.mlp_in)
        y, gate = builder.split(wide, [config.intermediate_size] * 2)
        y = builder.multiply(graph.activation(y, config.hidden_activation), gate)
        x = builder.add(x, builder.linear(y, into_stream(layer.mlp_out)))
    return normalised(x, model.final_norm)


# By the exact class of the config.
ENCODERS: dict[type, Callable[[_Graph, Any], Value]] = {
    BertConfig: _bert,
    DebertaConfig: _deberta,
    MobileBertConfig: _mobilebert,
    ModernBertConfig: _modernbert,
    MPNetConfig: _mpnet,
    RotaryBertConfig: _rotary_bert,
}


def _token_logits(graph: _Graph, x: Value) -> Value:
    source, head = graph.source, graph.source.model.head
    x = graph.norm(graph.activation(graph.linear(x, head.dense), head.activation), head.norm)
    bias = source.values(head.bias) if "bias" in head else None
    decoder = source.weights(source.model.decoder)._replace(bias=bias)
    if "rest" not in head:
        return graph.builder.linear(x, decoder)
    rest = source.weights(head.rest)
    x, others = graph.builder.split(x, [decoder.weight.shape[1], len(rest.weight)])
    logits = graph.builder.linear(others, rest._replace(weight=rest.weight.T))
    return graph.builder.add(graph.builder.linear(x, decoder), logits)


def _class_logits(graph: _Graph, x: Value) -> Value:
    classifier = graph.source.model.classifier
    if "dense" in classifier:
        x = graph.activation(graph.linear(x, classifier.dense), classifier.config.activation)
    if "norm" in classifier:
        x = graph.norm(x, classifier.norm)
    return graph.linear(x, classifier.out)


def _dense(graph: _Graph, x: Value, module: nn.Module) -> Value:
    y = graph.linear(x, module.linear)
    if module.config.activation != "identity":
        y = graph.activation(y, module.config.activation)
    if module.config.use_residual:
        return graph.builder.add(y, graph.linear(x, module.residual) if "residual" in module else x)
    return y


def _embedding(graph: _Graph, states: Value) -> Output:
    builder, recipe = graph.builder, graph.source.recipe
    pooled = [builder.pool(states, mode) for mode in recipe.pooling]
    x = builder.concatenate(pooled) if len(pooled) > 1 else pooled[0]
    whole = graph.source.config.hidden_size * len(pooled)
    for module in graph.source.model.dense if recipe.dense else ():
        x, whole = _dense(graph, x, module), module.config.out_features
    if recipe.normalize:
        x = builder.unit(x)
    width = recipe.width(graph.source.config.hidden_size)
    return Output(builder.split(x, [width, whole - width])[0] if width < whole else x, False, width)


def require_description(config: EncoderConfig, name: str) -> None:
    """Refuse an architecture that is not described here. No format takes it."""
    if type(config) not in ENCODERS:
        able = ", ".join(model_type for model_type, family in FAMILIES.items() if family.config in ENCODERS)
        raise MlxMlmError(f"{name} is of type {config.model_type}, which cannot be exported. Choose one of {able}.")


def describe(builder: Builder, source: Source, *, residual_scale: float = 1.0) -> dict[str, Output]:
    """Build the whole model. Its outputs have the names that transformers and sentence-transformers give them.

    A pre-norm encoder's residual stream is kept at ``residual_scale`` times its size, which changes no output.
    """
    graph, config = _Graph(builder, source, residual_scale), source.config
    states = ENCODERS[type(config)](graph, source.model)
    match source.kind:
        case Kind.MASKED_LM:
            return {"logits": Output(_token_logits(graph, states), True, config.vocab_size)}
        case Kind.TAGGER:
            return {"logits": Output(_class_logits(graph, states), True, len(source.pretrained.labels))}
        case Kind.CLASSIFIER | Kind.RERANKER:
            pooled = builder.pool(states, source.model.classifier.config.pooling)
            return {"logits": Output(_class_logits(graph, pooled), False, len(source.pretrained.labels))}
        case Kind.QA:
            start, end = builder.split(_class_logits(graph, states), [1, 1])
            return {"start_logits": Output(start, True, None), "end_logits": Output(end, True, None)}
        case Kind.EMBEDDER:
            outputs = {"last_hidden_state": Output(states, True, config.hidden_size)}
            return outputs | {"sentence_embedding": _embedding(graph, states)} if source.pools else outputs
