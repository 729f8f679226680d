"""What T5 and BART share, so that one loss and one cached decoder serve both."""

import functools
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import BartConfig, T5Config
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM, SavedActivations, recomputed
from mlx_mlm.ops.layout import CrossLayout


class Pairs(NamedTuple):
    """What the encoder reads, what the decoder reads, and which documents of the two belong together."""

    source: Inputs
    target: Inputs
    cross: CrossLayout


class EncoderDecoder(MaskedLM):
    """``model(inputs)`` gives the encoder's states. :meth:`decoded` gives the input of the output matrix.

    To decode step by step, start from :meth:`decoder_input`. Call each decoder layer's ``project``, ``attend`` (with
    ``embeddings.bias``), ``cross_attend`` (with its ``cross_keys_values``) and ``feed_forward``, and then ``head``.
    """

    config: T5Config | BartConfig
    decoder_layers: list[Any]

    @property
    def decoder_activations(self) -> SavedActivations:
        """As ``saved_activations``, for a layer of the decoder."""
        raise NotImplementedError

    def decoder_input(self, ids: mx.array, positions: mx.array) -> mx.array:
        """The first decoder layer's input, without dropout. ``positions`` count from 0, at the start token."""
        raise NotImplementedError

    def decoded(self, pairs: Pairs) -> mx.array:
        """The input of the output matrix: (decoder tokens or selected tokens, width)."""
        raise NotImplementedError

    def _apply(self, layer: nn.Module, function: functools.partial[mx.array], *arrays: mx.array) -> mx.array:
        return recomputed(function, [layer], *arrays) if self.checkpointing else function(*arrays)
