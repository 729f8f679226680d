"""XLNet: the post-norm encoder, with Transformer-XL's attention over content, relative position and segment.

It has no memory of earlier rows. A token that cannot see itself belongs to the query stream.
"""

import functools
from collections.abc import Iterator

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.models import bert
from mlx_mlm.models.config import XLNetConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Embedding, Linear, MaskedLM, SavedActivations, recomputed
from mlx_mlm.ops.activation import activate
from mlx_mlm.ops.disentangled_attention import Distances, disentangled_attention
from mlx_mlm.ops.dropout import Dropout, dropout

_MLP_SITES = 1 << 18  # added to the number of a layer's first dropout, for the one after its activation
_OUTPUT_SITE = 1 << 19


@functools.lru_cache(maxsize=8)
def sinusoids(reach: int, width: int) -> mx.array:
    """A row for each distance from -reach to reach, where a distance is the query's position minus the key's."""
    frequencies = 1 / np.float32(10_000) ** (np.arange(0, width, 2, dtype=np.float32) / np.float32(width))
    angles = np.arange(-reach, reach + 1, dtype=np.float32)[:, None] * frequencies
    return mx.array(np.concatenate([np.sin(angles), np.cos(angles)], axis=1))


def _widened(by_head: mx.array, *columns: mx.array) -> mx.array:
    """(rows, heads, head size) with ``columns`` after each head's own, as (rows, all columns)."""
    rows, heads, _ = by_head.shape
    extra = [mx.broadcast_to(each.astype(by_head.dtype), (rows, heads, each.shape[-1])) for each in columns]
    return mx.concatenate([by_head, *extra], axis=2).reshape(rows, -1)


class Embeddings(nn.Module):
    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = Embedding(config.vocab_size, config.hidden_size, std=config.initializer_range)
        self.query_start = Embedding(1, config.hidden_size, std=config.initializer_range)

    def __call__(self, inputs: Inputs) -> mx.array:
        x = self.tokens(inputs.ids)
        if (ranks := inputs.layout.ranks) is not None:
            is_query = ranks[1] > ranks[0]
            x = mx.where(is_query[:, None], self.query_start(mx.array([0])), x)
        return dropout(x, Dropout.at(0, self.config.hidden_dropout_prob, inputs.noise))


class Layer(bert.Layer):
    config: XLNetConfig

    def __init__(self, config: XLNetConfig, index: int) -> None:
        super().__init__(config, index)
        for linear in (self.query, self.key, self.value, self.attention_out):
            del linear["bias"]
        width, std = config.hidden_size, config.initializer_range
        self.distance_key = Linear(width, width, bias=False, std=std)
        self.segment_keys = Embedding(2, width, std=std)  # for a key in the query's segment, and in another
        # Each is added to the query, for one term of the score. The names are Transformer-XL's.
        self.r_w_bias = mx.zeros((width,))  # content
        self.r_r_bias = mx.zeros((width,))  # distance
        self.r_s_bias = mx.zeros((width,))  # segment

    def attend(self, projections: list[mx.array], inputs: Inputs, drop: Dropout | None, *_shared: mx.array) -> mx.array:
        """The score is ``(q + r_w) . key + (q + r_r) . distance's key + (q + r_s) . segment's key``.

        DeBERTa's attention has the first two products, for a single query. With ``q + r_w`` as that query, what is
        left depends only on the distance, or on the query and two segments. It goes in further columns of each head.
        """
        config, layout, selection = self.config, inputs.layout, inputs.selection
        heads = config.num_attention_heads
        size = config.hidden_size // heads
        reach = min(layout.max_distance, layout.longest - 1)
        reach = min(reach, config.clamp_len) if config.clamp_len > 0 else reach
        distance_keys = self.distance_key(sinusoids(reach, config.hidden_size))
        q, k, v, r = (array.reshape(-1, heads, size) for array in (*projections, distance_keys))
        r_w, r_r, r_s = (
            bias.astype(mx.float32).reshape(heads, size) for bias in (self.r_w_bias, self.r_r_bias, self.r_s_bias)
        )
        one, zero = mx.ones((1,)), mx.zeros((1,))
        of_queries, of_keys, of_distances = [one], [zero], [(r * (r_r - r_w)).sum(axis=2, keepdims=True)]
        if inputs.types is not None:
            # A softmax ignores what all keys share, so keys of other segments get nothing and the rest the difference.
            same, other = self.segment_keys(mx.arange(2)).reshape(2, heads, size)
            preference = ((q + r_s) * (same - other)).sum(axis=2, keepdims=True)
            segments = (inputs.types[:, None, None] == mx.arange(config.type_vocab_size)).astype(mx.float32)
            of_queries.append(preference * (segments if selection is None else segments[selection.index]))
            of_keys.append(segments)
            of_distances.append(mx.zeros((config.type_vocab_size,)))
        of_values = mx.zeros((sum(each.shape[-1] for each in of_keys),))
        attended = disentangled_attention(
            [_widened((q + r_w).astype(q.dtype), *of_queries), _widened(k, *of_keys), _widened(v, of_values)],
            Distances(_widened(r, *of_distances), None, mx.arange(2 * reach, -1, -1)),
            layout,
            heads=heads,
            scale=size**-0.5,
            selection=selection,
            dropout=drop,
        )
        return attended.reshape(len(q), heads, -1)[:, :, :size].reshape(len(q), -1)

    def feed_forward(self, x: mx.array, noise: mx.array | None) -> mx.array:
        activation = self.config.hidden_act
        drop = Dropout.at(_MLP_SITES + self.site, self.config.hidden_dropout_prob, noise)

        def project_down(wide: mx.array) -> mx.array:
            return self.mlp_out(dropout(activate(wide, activation), drop))

        return recomputed(project_down, [self.mlp_out], self.mlp_in(x))


class Head(nn.Module):
    """The states meet the output matrix as they are."""

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.bias = mx.zeros((config.vocab_size,))
        if not config.tie_word_embeddings:
            self.decoder = Embedding(config.vocab_size, config.hidden_size, std=config.initializer_range)

    def __call__(self, x: mx.array) -> mx.array:
        return x


class XLNet(MaskedLM):
    config: XLNetConfig
    saved_activations = SavedActivations(residual=5, hidden=6, mlp=1)

    def __init__(self, config: XLNetConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = Embeddings(config)
        self.layers = [Layer(config, index) for index in range(config.num_hidden_layers)]
        self.head = Head(config)

    def __call__(self, inputs: Inputs) -> mx.array:
        drop = Dropout.at(_OUTPUT_SITE, self.config.hidden_dropout_prob, inputs.selected_noise)
        return dropout(super().__call__(inputs), drop)

    def states(self, inputs: Inputs) -> Iterator[mx.array]:
        return super().states(inputs._replace(types=self._segments(inputs)))

    def _segments(self, inputs: Inputs) -> mx.array | None:
        """Inputs mark only the second text of a pair. The closing <cls> is a third segment."""
        if self.last_type is None:
            return None
        layout = inputs.layout
        is_last = layout.offsets == layout.offsets[layout.ends - 1]
        return mx.maximum(is_last * self.last_type, 0 if inputs.types is None else inputs.types)
