"""BART: an encoder and a decoder, both post-norm, with learned positions."""

import functools
from collections.abc import Iterator, Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import BartConfig
from mlx_mlm.models.encoder_decoder import EncoderDecoder, Pairs
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, LayerNorm, Linear, SavedActivations, each_of, recomputed, selected
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.attention import attention, cross_attention
from mlx_mlm.ops.dropout import Dropout, dropout
from mlx_mlm.ops.layout import CrossLayout

FIRST_POSITION = 2  # The tables of positions begin with two rows that are never read.
_SITES = 6  # dropouts in a layer. Numbers 0 and 1 follow the embeddings of the encoder and of the decoder.


def _linear(config: BartConfig, inputs: int, outputs: int) -> Linear:
    return Linear(inputs, outputs, bias=True, std=config.initializer_range)


def _norm(config: BartConfig) -> LayerNorm:
    return LayerNorm(config.hidden_size, eps=1e-5)


def _attention_layers(config: BartConfig) -> list[Linear]:
    """Query, key, value and output."""
    return [_linear(config, config.hidden_size, config.hidden_size) for _ in range(4)]


class Embeddings(nn.Module):
    def __init__(self, config: BartConfig) -> None:
        super().__init__()
        self.config = config
        width, std, rows = config.hidden_size, config.initializer_range, FIRST_POSITION + config.max_length
        self.tokens = Embedding(config.vocab_size, width, std=std, zero_row=config.pad_token_id)
        self.positions, self.decoder_positions = Embedding(rows, width, std=std), Embedding(rows, width, std=std)
        self.norm, self.decoder_norm = _norm(config), _norm(config)

    def _tokens(self, ids: mx.array) -> mx.array:
        return self.tokens(ids) * self.config.hidden_size**0.5 if self.config.scale_embedding else self.tokens(ids)

    def __call__(self, inputs: Inputs) -> mx.array:
        x = self._tokens(inputs.ids) + self.positions(inputs.layout.positions(FIRST_POSITION))
        return dropout(self.norm(x), Dropout.at(0, self.config.dropout, inputs.noise))

    def for_decoder(self, ids: mx.array, positions: mx.array, noise: mx.array | None = None) -> mx.array:
        x = self._tokens(ids) + self.decoder_positions(positions + FIRST_POSITION)
        return dropout(self.decoder_norm(x), Dropout.at(1, self.config.dropout, noise))

    def bias(self, length: int, *, causal: bool) -> None:
        """Unlike T5, BART adds nothing to its attention scores."""


class Layer(nn.Module):
    """An encoder layer. ``index`` counts through the encoder and then the decoder."""

    causal = False

    def __init__(self, config: BartConfig, index: int) -> None:
        super().__init__()
        self.config, self.site = config, 2 + _SITES * index
        self.query, self.key, self.value, self.attention_out = _attention_layers(config)
        self.attention_norm, self.mlp_norm = _norm(config), _norm(config)
        self.mlp_in = _linear(config, config.hidden_size, config.intermediate_size)
        self.mlp_out = _linear(config, config.intermediate_size, config.hidden_size)

    def _dropout(self, number: int, rate: float, noise: mx.array | None) -> Dropout | None:
        return Dropout.at(self.site + number, rate, noise)

    def project(self, x: mx.array) -> list[mx.array]:
        """Queries, keys and values."""
        return each_of([self.query, self.key, self.value], x)

    def attend(self, x: mx.array, projections: Sequence[mx.array], bias: mx.array | None, inputs: Inputs) -> mx.array:
        """With a selection, ``x`` and the queries are those of the selected tokens alone."""
        config, noise = self.config, inputs.selected_noise
        attended = attention(
            projections,
            inputs.layout,
            heads=config.num_attention_heads,
            selection=inputs.selection,
            dropout=self._dropout(0, config.attention_dropout, noise),
            causal=self.causal,
            bias=bias,
        )
        return self.attention_norm(x + dropout(self.attention_out(attended), self._dropout(1, config.dropout, noise)))

    def feed_forward(self, x: mx.array, noise: mx.array | None) -> mx.array:
        config = self.config

        def project_down(wide: mx.array) -> mx.array:
            active = activate(wide, config.activation_function)
            return self.mlp_out(dropout(active, self._dropout(2, config.activation_dropout, noise)))

        # The activation is the widest array of the layer, and is cheap to recompute.
        y = recomputed(project_down, [self.mlp_out], self.mlp_in(x))
        return self.mlp_norm(x + dropout(y, self._dropout(3, config.dropout, noise)))

    def encode(self, inputs: Inputs, x: mx.array) -> mx.array:
        return self.feed_forward(self.attend(x, self.project(x), None, inputs), inputs.noise)


class DecoderLayer(Layer):
    causal = True

    def __init__(self, config: BartConfig, index: int) -> None:
        super().__init__(config, index)
        self.cross_query, self.cross_key, self.cross_value, self.cross_out = _attention_layers(config)
        self.cross_norm = _norm(config)

    def cross_keys_values(self, encoded: mx.array) -> tuple[mx.array, mx.array]:
        """The keys and values of the encoder's states."""
        keys, values = each_of([self.cross_key, self.cross_value], encoded)
        return keys, values

    def cross_attend(
        self, x: mx.array, memory: tuple[mx.array, mx.array], cross: CrossLayout, noise: mx.array | None
    ) -> mx.array:
        heads, drop = self.config.num_attention_heads, self._dropout(4, self.config.attention_dropout, noise)
        attended = cross_attention(self.cross_query(x), *memory, cross, heads=heads, dropout=drop)
        return self._add_attended(x, attended, noise)

    def _add_attended(self, x: mx.array, attended: mx.array, noise: mx.array | None) -> mx.array:
        return self.cross_norm(x + dropout(self.cross_out(attended), self._dropout(5, self.config.dropout, noise)))

    def decode(self, pairs: Pairs, x: mx.array, encoded: mx.array) -> mx.array:
        x, noise = self.attend(x, self.project(x), None, pairs.target.whole()), pairs.target.noise
        return self.feed_forward(self.cross_attend(x, self.cross_keys_values(encoded), pairs.cross, noise), noise)

    def reread(self, inputs: Inputs, x: mx.array, encoded: mx.array) -> mx.array:
        """:meth:`decode` where both sides have one layout. Self-attention's op then does the cross-attention too."""
        config, noise, own = self.config, inputs.selected_noise, selected(x, inputs)
        projections = self.project(x) if own is x else [self.query(own), *each_of([self.key, self.value], x)]
        x = self.attend(own, projections, None, inputs)
        attended = attention(
            [self.cross_query(x), *self.cross_keys_values(encoded)],
            inputs.layout,
            heads=config.num_attention_heads,
            selection=inputs.selection,
            dropout=self._dropout(4, config.attention_dropout, noise),
        )
        return self.feed_forward(self._add_attended(x, attended, noise), noise)


class Head(nn.Module):
    """Only the bias of the logits. It is one row, and is never trained, as in transformers."""

    def __init__(self, config: BartConfig) -> None:
        super().__init__()
        self.bias = mx.zeros((1, config.vocab_size))
        self.freeze()

    def __call__(self, x: mx.array) -> mx.array:
        return x


class Bart(EncoderDecoder):
    config: BartConfig
    saved_activations = SavedActivations(residual=4, hidden=4, mlp=1)

    def __init__(self, config: BartConfig) -> None:
        super().__init__()
        self.config = config
        depth = config.num_hidden_layers
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(depth)]
        self.decoder_layers = [DecoderLayer(config, depth + index) for index in range(config.num_decoder_layers)]
        self.head = Head(config)

    @property
    def decoder_activations(self) -> SavedActivations:
        return SavedActivations(residual=6, hidden=6, mlp=1)

    def states(self, inputs: Inputs) -> Iterator[mx.array]:
        x = self.embeddings(inputs)
        for layer in self.layers:
            yield x
            x = self._apply(layer, functools.partial(layer.encode, inputs.whole()), x)
        yield selected(x, inputs)

    def vocabulary(self) -> tuple[mx.array, mx.array | None]:
        return super().vocabulary()[0], self.head.bias.reshape(-1)

    def decoder_input(self, ids: mx.array, positions: mx.array) -> mx.array:
        return self.embeddings.for_decoder(ids, positions)

    def decoded(self, pairs: Pairs) -> mx.array:
        encoded, target = self(pairs.source), pairs.target
        x = self.embeddings.for_decoder(target.ids, target.layout.offsets, target.noise)
        for layer in self.decoder_layers:
            x = self._apply(layer, functools.partial(layer.decode, pairs), x, encoded)
        return selected(x, target).astype(self.dtype)

    def reread(self, inputs: Inputs) -> mx.array:
        """The decoder's states when it reads the encoder's own input, one token late. A classifier reads these."""
        encoded, offsets = self(inputs.whole()), inputs.layout.offsets
        ids = mx.where(offsets == 0, self.config.start_id, mx.roll(inputs.ids, 1))
        x = self.embeddings.for_decoder(ids, offsets, inputs.noise)
        for layer in self.decoder_layers:
            own = inputs if layer is self.decoder_layers[-1] else inputs.whole()
            x = self._apply(layer, functools.partial(layer.reread, own), x, encoded)
        return x

    def features(self, inputs: Inputs) -> mx.array:
        """At a mask, these predict the first token of the span that it stands for."""
        return self.reread(inputs).astype(self.dtype)
