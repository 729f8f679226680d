"""T5, versions 1.0 and 1.1: an encoder and a decoder, both pre-norm, with a learned bias for each distance."""

import functools
import math
from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.config import T5Config
from mlx_mlm.models.encoder_decoder import EncoderDecoder, Pairs
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, Linear, SavedActivations, recomputed, selected
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention, cross_attention
from mlx_mlm.ops.dropout import Dropout, dropout
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layer_norm import rms_norm
from mlx_mlm.ops.layout import CrossLayout

_SITES = 6  # dropouts in a layer. Numbers 0 and 1 are those before and after a stack.


class RMSNorm(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.eps = config.layer_norm_epsilon
        self.weight = mx.ones((config.hidden_size,))

    def __call__(self, x: mx.array) -> mx.array:
        return rms_norm(x, self.weight, self.eps)


def buckets(reach: int, count: int, max_distance: int, *, causal: bool) -> np.ndarray:
    """The bucket of each key, from ``reach`` positions before its query to ``reach`` after it.

    Half of a direction's buckets hold one distance each. The others grow geometrically, up to ``max_distance``.
    """
    offsets = np.arange(-reach, reach + 1)
    count, distances = (count, np.maximum(-offsets, 0)) if causal else (count // 2, np.abs(offsets))
    exact = count // 2
    # In float32, as when the checkpoints were trained: some distances lie exactly on a boundary.
    logs = np.log((np.maximum(distances, exact) / exact).astype(np.float32).astype(float)).astype(np.float32)
    wide = exact + (logs / np.float32(math.log(max_distance / exact)) * np.float32(count - exact)).astype(int)
    own = np.where(distances < exact, distances, np.minimum(wide, count - 1))
    return (own if causal else own + count * (offsets > 0)).astype(np.int32)


class Embeddings(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = Embedding(config.vocab_size, config.hidden_size, std=config.initializer_factor)
        shape, std = (config.relative_attention_num_buckets, config.num_attention_heads), _std(config)
        self.distances, self.decoder_distances = Embedding(*shape, std=std), Embedding(*shape, std=std)

    def __call__(self, inputs: Inputs) -> mx.array:
        return dropout(self.tokens(inputs.ids), Dropout.at(0, self.config.dropout_rate, inputs.noise))

    def bias(self, length: int, *, causal: bool) -> mx.array:
        """(heads, 2 * reach + 1), which every layer of the encoder shares, or if ``causal`` of the decoder."""
        count, max_distance = self.config.relative_attention_num_buckets, self.config.relative_attention_max_distance
        table = self.decoder_distances if causal else self.distances
        return table(mx.array(buckets(min(max_distance, length), count, max_distance, causal=causal))).T


def _std(config: T5Config, inputs: int | None = None) -> float:
    return config.initializer_factor / math.sqrt(inputs or config.hidden_size)


def _linear(config: T5Config, inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, bias=False, std=_std(config, inputs))


def _attention_layers(config: T5Config) -> list[Linear]:
    """Query, key, value and output."""
    width, inner = config.hidden_size, config.attention_width
    # Scores are not divided by sqrt(head size). The queries start smaller instead.
    query = Linear(width, inner, bias=False, std=_std(config, width * config.d_kv))
    return [query, _linear(config, width, inner), _linear(config, width, inner), _linear(config, inner, width)]


class Layer(nn.Module):
    """An encoder layer. The backward pass recomputes norms and activations, but not the matrix products."""

    causal = False

    def __init__(self, config: T5Config, index: int) -> None:
        super().__init__()
        self.config, self.site = config, 2 + _SITES * index
        width, inner = config.hidden_size, config.intermediate_size
        self.attention_norm, self.mlp_norm = RMSNorm(config), RMSNorm(config)
        self.query, self.key, self.value, self.attention_out = _attention_layers(config)
        for name in self._mlp_inputs:
            self[name] = _linear(config, width, inner)
        self.mlp_out = _linear(config, inner, width)

    @property
    def _mlp_inputs(self) -> tuple[str, ...]:
        return ("mlp_gate", "mlp_up") if self.config.is_gated_act else ("mlp_in",)

    def _dropout(self, number: int, noise: mx.array | None) -> Dropout | None:
        return Dropout.at(self.site + number, self.config.dropout_rate, noise)

    def _normed(self, x: mx.array, norm: RMSNorm, layers: Sequence[Linear]) -> list[mx.array]:
        def project(x: mx.array) -> list[mx.array]:
            normed = norm(x)
            return [layer(normed) for layer in layers]

        return list(recomputed(project, [norm, *layers], x))

    def project(self, x: mx.array) -> list[mx.array]:
        """Queries, keys and values."""
        return self._normed(x, self.attention_norm, [self.query, self.key, self.value])

    def attend(self, x: mx.array, projections: Sequence[mx.array], bias: mx.array, inputs: Inputs) -> mx.array:
        """With a selection, ``x`` and the queries are those of the selected tokens alone."""
        attended = attention(
            projections,
            inputs.layout,
            heads=self.config.num_attention_heads,
            selection=inputs.selection,
            dropout=self._dropout(0, inputs.noise),
            scale=1.0,
            causal=self.causal,
            bias=bias,
        )
        return x + dropout(self.attention_out(attended), self._dropout(1, inputs.noise))

    def feed_forward(self, x: mx.array, noise: mx.array | None) -> mx.array:
        def project_down(first: mx.array, *second: mx.array) -> mx.array:
            active = activate(first, self.config.dense_act_fn)
            return self.mlp_out(dropout(active * second[0] if second else active, self._dropout(2, noise)))

        wide = self._normed(x, self.mlp_norm, [self[name] for name in self._mlp_inputs])
        return x + dropout(recomputed(project_down, [self.mlp_out], *wide), self._dropout(3, noise))

    def encode(self, inputs: Inputs, x: mx.array, bias: mx.array) -> mx.array:
        return self.feed_forward(self.attend(x, self.project(x), bias, inputs), inputs.noise)


class DecoderLayer(Layer):
    causal = True

    def __init__(self, config: T5Config, index: int) -> None:
        super().__init__(config, index)
        self.cross_norm = RMSNorm(config)
        self.cross_query, self.cross_key, self.cross_value, self.cross_out = _attention_layers(config)

    def cross_keys_values(self, encoded: mx.array) -> tuple[mx.array, mx.array]:
        """The keys and values of the encoder's states."""
        return self.cross_key(encoded), self.cross_value(encoded)

    def cross_attend(
        self, x: mx.array, memory: tuple[mx.array, mx.array], cross: CrossLayout, noise: mx.array | None
    ) -> mx.array:
        (queries,), heads = self._normed(x, self.cross_norm, [self.cross_query]), self.config.num_attention_heads
        attended = cross_attention(queries, *memory, cross, heads=heads, scale=1.0, dropout=self._dropout(4, noise))
        return x + dropout(self.cross_out(attended), self._dropout(5, noise))

    def decode(self, pairs: Pairs, x: mx.array, bias: mx.array, encoded: mx.array) -> mx.array:
        x, noise = self.attend(x, self.project(x), bias, pairs.target.whole()), pairs.target.noise
        return self.feed_forward(self.cross_attend(x, self.cross_keys_values(encoded), pairs.cross, noise), noise)


class Head(nn.Module):
    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.norm = RMSNorm(config)
        if not config.tie_word_embeddings:
            std = config.initializer_factor if config.scale_decoder_outputs else _std(config)
            self.decoder = Embedding(config.vocab_size, config.hidden_size, std=std)

    def __call__(self, x: mx.array, noise: mx.array | None = None) -> mx.array:
        x = dropout(self.norm(x), Dropout.at(1, self.config.dropout_rate, noise))
        return x * self.config.hidden_size**-0.5 if self.config.scale_decoder_outputs else x


class T5(EncoderDecoder):
    config: T5Config

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.final_norm = RMSNorm(config)
        self.decoder_layers = [DecoderLayer(config, index) for index in range(config.num_decoder_layers)]
        self.head = Head(config)

    @property
    def saved_activations(self) -> SavedActivations:  # type: ignore[override]
        hidden = math.ceil(4 * self.config.attention_width / self.config.hidden_size)
        return SavedActivations(residual=2, hidden=hidden, mlp=2 if self.config.is_gated_act else 1)

    @property
    def decoder_activations(self) -> SavedActivations:
        residual, hidden, mlp = self.saved_activations
        return SavedActivations(residual + 1, math.ceil(1.5 * hidden), mlp)

    def states(self, inputs: Inputs) -> Iterator[mx.array]:
        x, bias = self.embeddings(inputs), self.embeddings.bias(inputs.layout.length, causal=False)
        for layer in self.layers:
            yield x
            x = self._apply(layer, functools.partial(layer.encode, inputs.whole()), x, bias)
        yield selected(x, inputs)

    def finish(self, x: mx.array) -> mx.array:
        return self.final_norm(x)

    def features(self, inputs: Inputs) -> mx.array:
        raise MlxMlmError("A T5 model cannot score a masked token. Choose an encoder, such as BERT.")

    def decoder_input(self, ids: mx.array, positions: mx.array) -> mx.array:
        return self.embeddings.tokens(ids)

    def decoded(self, pairs: Pairs) -> mx.array:
        source, target = pairs.source, pairs.target
        encoded = dropout(self(source), Dropout.at(1, self.config.dropout_rate, source.noise))
        x, bias = self.embeddings(target), self.embeddings.bias(target.layout.length, causal=True)
        for layer in self.decoder_layers:
            x = self._apply(layer, functools.partial(layer.decode, pairs), x, bias, encoded)
        return self.head(selected(x, target), target.selected_noise).astype(self.dtype)


class CachedDecoder:
    """Decodes token by token, with a cache of keys and values. ``encoded`` holds the encoder's states."""

    def __init__(self, model: T5, encoded: mx.array) -> None:
        self.model, self._source = model, np.zeros((1, len(encoded)), int)
        self._memories = [layer.cross_keys_values(encoded) for layer in model.decoder_layers]
        self._starts: dict[tuple[int, ...], int] = {}  # where each prefix of the last call begins in the cache
        self._cache = [mx.zeros((0, 2 * model.config.attention_width), model.dtype)] * len(model.decoder_layers)

    def features(self, prefixes: Sequence[tuple[int, ...]]) -> mx.array:
        """(prefixes, width): the features that predict the next token. The last call's prefixes are cached."""
        model, sizes = self.model, np.array([len(prefix) + 1 for prefix in prefixes])
        positions = np.arange(sizes.max())
        real = positions < sizes[:, None]
        ids = np.zeros(real.shape, int)
        ids[real] = [token for prefix in prefixes for token in (model.config.start_id, *prefix)]
        starts = np.array([self._starts.get(prefix[:-1], -1) if prefix else -1 for prefix in prefixes])
        known = (starts[:, None] >= 0) & (positions < sizes[:, None] - 1)
        new = real & ~known
        numbers = new.cumsum().reshape(new.shape) - 1
        # The index of each token's key and value in [cached, new]. Padding points to an arbitrary token.
        origins = np.where(known, starts[:, None] + positions, len(self._cache[0]) + np.maximum(numbers, 0))
        index = mx.array(origins.reshape(-1).astype(np.int32))
        inputs = Inputs.of(ids, real.astype(int) - 1, new)
        cross = CrossLayout.of(np.zeros((1, new.sum()), int), self._source)

        x = model.embeddings.tokens(mx.array(ids[new].astype(np.int32)))
        bias = model.embeddings.bias(len(positions), causal=True)
        for depth, layer in enumerate(model.decoder_layers):
            queries, *pair = layer.project(x)
            self._cache[depth] = gather(mx.concatenate([self._cache[depth], mx.concatenate(pair, axis=1)]), index)
            x = layer.attend(x, [queries, self._cache[depth]], bias, inputs)
            x = layer.feed_forward(layer.cross_attend(x, self._memories[depth], cross, None), None)
        self._starts = {prefix: row * len(positions) for row, prefix in enumerate(prefixes)}
        last = numbers[np.arange(len(prefixes)), sizes - 1]
        return model.head(gather(x, mx.array(last.astype(np.int32)))).astype(model.dtype)
