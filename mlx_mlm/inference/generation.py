"""Text that a T5 writes for a batch of inputs, token by token: the likeliest token, or a sampled one."""

import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.labelled.examples import Piece, PieceEncoder, Row
from mlx_mlm.inference.forward import Forward, NotFiniteError, encoder_states
from mlx_mlm.inference.inputs import chunks, rows_of
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.t5 import T5
from mlx_mlm.objectives.pooling import row_inputs
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layout import CrossLayout
from mlx_mlm.ops.linear import linear
from mlx_mlm.ops.sampling import sample_rows

MAX_SEQUENCES = 256  # that are decoded at once, unless one input has more samples


class Decoding(NamedTuple):
    """A ``temperature`` of 0 takes the likeliest token. ``top_k`` limits sampling to that many; None does not."""

    max_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    samples: int = 1  # outputs for each input
    seed: int = 0


def generate(forward: Forward, texts: Sequence[str], decoding: Decoding) -> Iterator[list[str]]:
    """The outputs for each text. They depend on the text and the seed, not on the other texts."""
    tokenizer = forward.pretrained.tokenizer
    encode = PieceEncoder(tokenizer, forward.pretrained.default_length)
    for batch in chunks(texts, max(1, MAX_SEQUENCES // decoding.samples)):
        for outputs in generate_ids(forward, encode([(text,) for text in batch]), decoding):
            yield [text.strip() for text in tokenizer.backend.decode_batch(outputs, skip_special_tokens=True)]
    encode.warn()


def generate_ids(forward: Forward, pieces: Sequence[Piece], decoding: Decoding) -> list[list[list[int]]]:
    """For each piece, the ids of each sample, without the end-of-sequence token."""
    rows = rows_of(pieces, forward.pretrained.tokenizer.pad_id)
    outputs = [ids for row in rows for ids in forward.without_overflow(_decode, forward, row, decoding)]
    return list(chunks(outputs, decoding.samples))


def _decode(forward: Forward, row: Row, decoding: Decoding) -> list[list[int]]:
    (end,) = forward.pretrained.tokenizer.suffix
    decoder = _Decoder(forward, row, decoding.samples)
    hashes = [zlib.crc32(ids.tobytes()) for ids in np.split(row.ids[0, : row.tokens], row.starts[1:])]
    streams = mix(decoding.seed, np.array(hashes)[:, None], np.arange(decoding.samples)).reshape(-1)
    outputs: list[list[int]] = [[] for _ in streams]
    active = np.arange(len(streams))
    tokens = np.full(len(streams), decoder.model.config.start_id)
    for step in range(decoding.max_tokens):
        logits = linear(decoder.step(tokens), *forward.vocabulary).astype(mx.float32)
        chosen = _choose(logits, decoding, mix(step, streams[active]))
        total = logits.sum()
        mx.eval(chosen, total)
        if not np.isfinite(total.item()):
            raise NotFiniteError(f"{forward.pretrained.name} gives NaN or infinite logits, so its weights are damaged.")
        unfinished = np.flatnonzero(np.array(chosen) != end)
        if not len(unfinished):
            break
        active, tokens = active[unfinished], np.array(chosen)[unfinished]
        decoder.keep(unfinished)
        for number, token in zip(active, tokens.tolist(), strict=True):
            outputs[number].append(token)
    return outputs


def _choose(logits: mx.array, decoding: Decoding, seeds: np.ndarray) -> mx.array:
    if not decoding.temperature:
        return logits.argmax(axis=1)
    if decoding.top_k and decoding.top_k < logits.shape[1]:
        lowest = mx.topk(logits, decoding.top_k, axis=1).min(axis=1, keepdims=True)
        logits = mx.where(logits >= lowest, logits, -mx.inf)
    return sample_rows(logits / decoding.temperature, mx.array(seeds.astype(np.uint32)))


class _Decoder:
    """Sequences of equal length, with their keys and values. The ``samples`` of a piece share the encoder's states."""

    def __init__(self, forward: Forward, row: Row, samples: int) -> None:
        assert isinstance(forward.model, T5)
        self.model = model = forward.model
        encoded = forward(encoder_states, row_inputs(model, row))
        self._memories = [layer.cross_keys_values(encoded) for layer in model.decoder_layers]
        self._sources = np.repeat([row.starts, row.starts + row.lengths], samples, axis=1).astype(np.int32)
        empty = mx.zeros((self._sources.shape[1], 0, 2 * model.config.attention_width), model.dtype)
        self._caches = [empty] * len(model.decoder_layers)  # (sequences, tokens, keys and values)

    def step(self, tokens: np.ndarray) -> mx.array:
        """Add a token to each sequence. Returns (sequences, width): the features that predict the next ones."""
        model, count, length = self.model, len(tokens), self._caches[0].shape[1] + 1
        is_last = np.tile(np.arange(length) == length - 1, (count, 1))
        inputs = Inputs.of(np.zeros((count, length), int), selected=is_last)
        cross = CrossLayout(mx.array(self._sources), mx.arange(1, count + 1), rows=1)
        x = model.embeddings.tokens(mx.array(tokens.astype(np.int32)))
        bias = model.embeddings.bias(length, causal=True)
        for depth, layer in enumerate(model.decoder_layers):
            queries, *pair = layer.project(x)
            self._caches[depth] = mx.concatenate([self._caches[depth], mx.concatenate(pair, axis=1)[:, None]], axis=1)
            x = layer.attend(x, [queries, self._caches[depth].flatten(0, 1)], bias, inputs)
            x = layer.feed_forward(layer.cross_attend(x, self._memories[depth], cross, None), None)
        return model.head(x).astype(model.dtype)

    def keep(self, sequences: np.ndarray) -> None:
        """Drop all other sequences."""
        if len(sequences) < self._sources.shape[1]:
            self._sources = np.ascontiguousarray(self._sources[:, sequences])
            index = mx.array(sequences.astype(np.int32))
            self._caches = [gather(each.flatten(1), index).reshape(-1, *each.shape[1:]) for each in self._caches]
