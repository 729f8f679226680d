"""One step of each kind of model that writes from left to right: a token goes in, and the next one's features come out.

Every prompt has ``width`` sequences, its beams or its samples. All shapes stay the same from step to step.
"""

import abc
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_mlm.data.labelled.examples import Row
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.generation.prompts import Prompts
from mlx_mlm.inference.inputs import rows_of
from mlx_mlm.models.encoder_decoder import EncoderDecoder
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.pooling import row_inputs
from mlx_mlm.ops.cached_attention import KeyCache, KeyRecorder, empty_slots, in_slots, slot_mask
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.layout import Layout, Selection
from mlx_mlm.pretrained.generation_kind import CAUSAL, DECODER, UNILM

Arrays = list[mx.array]
HIDDEN = 2**30  # as the position of a slot that a sequence must not see


def _int32(values: np.ndarray) -> mx.array:
    return mx.array(values.astype(np.int32))


class Decoder(abc.ABC):
    """The state of the sequences is a list of arrays, which only the caller holds, so that they can change in place."""

    def __init__(self, forward: Forward, prompts: Prompts) -> None:
        self.forward, self.model, self.prompts = forward, forward.model, prompts
        self.width, self.steps = prompts.decoding.width, int(prompts.limits.max())
        self.masks_next = prompts.style.kind == UNILM  # It predicts a token in place, from a mask.
        self.mask_id = forward.pretrained.tokenizer.mask_id

    @abc.abstractmethod
    def start(self) -> Arrays:
        """Read the prompts, and give the first state."""

    def inputs(self, step: int, active: np.ndarray) -> Any:
        """The arrays that tell :meth:`features` where it is, for the ``active`` prompts."""
        return _int32(self._positions(step, active))

    def _positions(self, step: int, active: np.ndarray) -> np.ndarray:
        """Of the tokens that go in. A prompt that has reached its limit stays there until it is dropped."""
        return self.prompts.first_positions[active] - 1 + np.minimum(step, self.prompts.limits[active] - 1)

    @abc.abstractmethod
    def features(self, state: Arrays, tokens: mx.array, inputs: Any) -> tuple[mx.array, Arrays]:
        """Features (prompts * width, hidden size) from ``tokens`` (prompts, width), and the next state."""

    @abc.abstractmethod
    def follow(self, state: Arrays, parents: mx.array, inputs: Any) -> Arrays:
        """The state in which each beam continues the one that ``parents`` (prompts, width) names."""

    @abc.abstractmethod
    def keep(self, state: Arrays, kept: mx.array) -> Arrays:
        """Drop all prompts but those of these indices."""


class _Cached(Decoder):
    """The state is the keys and values of each layer, and last the position of each slot for each sequence.

    Those positions are (prompts, width, slots), and are HIDDEN for the slots of other sequences. The prompt's slots
    come first, and then ``width`` slots for each step.
    """

    prompt_slots = 0

    def _slot_positions(self) -> np.ndarray:
        prompts, width = self.prompts, self.width
        steps, owners = np.divmod(np.arange((self.steps + self.masks_next) * width), width)
        is_own = owners == np.arange(width)[:, None]
        if self.prompt_slots:  # The first step reads the prompt's last token again, but that has a slot already.
            is_own &= steps > 0
        new = np.where(is_own, prompts.first_positions[:, None, None] - 1 + steps, HIDDEN)
        places = np.arange(self.prompt_slots)
        old = np.where(places < prompts.sizes[:, None, None], places, HIDDEN)
        return np.concatenate([old.repeat(width, axis=1), new], axis=2)

    def inputs(self, step: int, active: np.ndarray) -> tuple[mx.array, mx.array]:
        """The position of each token, (prompts, 1 or 2, width), and the slots that a prompt's tokens are written to."""
        ahead = np.arange(1 + self.masks_next)[:, None].repeat(self.width, axis=1)
        places = self.prompt_slots + step * self.width + np.arange(ahead.size)
        return _int32(self._positions(step, active)[:, None, None] + ahead), _int32(places)

    def _cache(self, state: Arrays, inputs: Any) -> tuple[KeyCache, Layout]:
        (*arrays, slots), (positions, places) = state, inputs
        cache = KeyCache(arrays, places, (slots[:, None] - positions[..., None]).flatten(1, 2))
        return cache, cache.layout(positions.reshape(-1), int(self.prompts.first_positions.max()) + self.steps)

    def follow(self, state: Arrays, parents: mx.array, inputs: Any) -> Arrays:
        *arrays, slots = state
        is_written = mx.arange(slots.shape[2]) <= inputs[1][self.width - 1 : self.width]
        return [*arrays, mx.where(is_written, mx.take_along_axis(slots, parents[..., None], axis=1), slots)]

    def keep(self, state: Arrays, kept: mx.array) -> Arrays:
        return [*(_of_prompts(each, kept) for each in state[:-1]), state[-1][kept]]

    def _read(self, function: Any, slots: int) -> Arrays:
        """Each array that ``function`` gives for the prompts' tokens, in ``slots``. The spare ones repeat a token."""
        found, starts, tokens = [], [], 0
        for row in rows_of(self.prompts.pieces, self.forward.pretrained.tokenizer.pad_id):
            found.append(self.forward(function, self._prompt_inputs(row)))
            mx.eval(found[-1])
            starts += (tokens + row.starts).tolist()
            tokens += row.ids.size
        index = np.array(starts) + np.minimum(np.arange(slots)[:, None], self.prompts.sizes - 1)
        return [in_slots(mx.concatenate(list(parts)), index) for parts in zip(*found, strict=True)]

    def _prompt_inputs(self, row: Row) -> Inputs:
        inputs = row_inputs(self.model, row)
        if self.prompts.style.kind != CAUSAL:
            return inputs
        places = np.arange(row.ids.size)[None]
        return inputs._replace(layout=inputs.layout.with_ranks(places, places))


def _of_prompts(slots: mx.array, kept: mx.array) -> mx.array:
    count, groups, width = slots.shape
    index = (groups * mx.arange(count)[:, None] + kept).reshape(-1)
    return gather(slots.reshape(-1, width), index).reshape(count, -1, width)


def _source_keys(inputs: Inputs, model: EncoderDecoder) -> Arrays:
    encoded = model(inputs)
    return [array for layer in model.decoder_layers for array in layer.cross_keys_values(encoded)]


class CachedDecoder(_Cached):
    """T5 and BART."""

    model: EncoderDecoder

    def start(self) -> Arrays:
        sizes, heads = self.prompts.sizes, self.model.config.num_attention_heads
        self._source = self._read(_source_keys, int(sizes.max()))
        seen: np.ndarray = (np.arange(sizes.max()) < sizes[:, None, None]).repeat(self.width, axis=1)
        self._source_mask = slot_mask(mx.array(seen), self._source[0], heads)
        self._bias = self.model.embeddings.bias(self.steps, causal=True)
        mx.eval(self._source, self._source_mask, self._bias)
        slots = self._slot_positions()
        return [*(empty_slots(slots.shape[2], each) for each in self._source), _int32(slots)]

    def features(self, state: Arrays, tokens: mx.array, inputs: Any) -> tuple[mx.array, Arrays]:
        (cache, layout), model = self._cache(state, inputs), self.model
        new = Inputs(tokens.reshape(-1), layout)
        x = model.decoder_input(new.ids, layout.offsets)
        for layer, keys, values in zip(model.decoder_layers, self._source[::2], self._source[1::2], strict=True):
            x = layer.attend(x, layer.project(x), self._bias, new)
            x = layer.feed_forward(layer.cross_attend(x, (keys, values), self._source_mask, None), None)
        return model.head(x).astype(model.dtype), [*cache.arrays, state[-1]]

    def keep(self, state: Arrays, kept: mx.array) -> Arrays:
        self._source, self._source_mask = [_of_prompts(each, kept) for each in self._source], self._source_mask[kept]
        mx.eval(self._source, self._source_mask)
        return super().keep(state, kept)


def _prompt_keys(inputs: Inputs, model: MaskedLM) -> Arrays:
    recorder = KeyRecorder()
    model(inputs._replace(layout=inputs.layout._replace(cache=recorder)))
    return recorder.arrays


class CachedEncoder(_Cached):
    """Causal and UniLM. A step of UniLM also reads a mask after the token, whose slot the next step writes again."""

    def start(self) -> Arrays:
        self.prompt_slots = int(self.prompts.sizes.max())
        slots = self._slot_positions()
        return [*self._read(_prompt_keys, slots.shape[2]), _int32(slots)]

    def features(self, state: Arrays, tokens: mx.array, inputs: Any) -> tuple[mx.array, Arrays]:
        (cache, layout), model = self._cache(state, inputs), self.model
        ids = mx.where(mx.array([[True], [False]]), tokens[:, None], self.mask_id) if self.masks_next else tokens
        types = mx.array([self.prompts.style.target_type])
        x = model(Inputs(ids.reshape(-1), layout, types=types))
        if self.masks_next:
            x = gather(x, _int32(np.arange(len(x)).reshape(-1, 2, self.width)[:, 1].reshape(-1)))
        return model.head(x).astype(model.dtype), [*cache.arrays, state[-1]]


class UncachedEncoder(Decoder):
    """For an encoder whose attention has no cache: every step reads the whole text again.

    The state is the ids, (prompts, width, length). The places that are not yet written hold masks.
    """

    def start(self) -> Arrays:
        self._sizes, self._length = self.prompts.sizes, int((self.prompts.sizes + self.prompts.limits).max())
        ids = np.full((len(self.prompts), self.width, self._length), self.mask_id)
        for rows, piece in zip(ids, self.prompts.pieces, strict=True):
            rows[:, : len(piece.ids)] = piece.ids
        return [_int32(ids)]

    def features(self, state: Arrays, tokens: mx.array, inputs: Any) -> tuple[mx.array, Arrays]:
        places, style, count = np.arange(self._length), self.prompts.style, tokens.size
        is_new: np.ndarray = np.broadcast_to(places >= self._sizes[:, None, None], state[0].shape)
        ids = mx.where((_int32(places) == inputs[:, None, None]) & mx.array(is_new), tokens[..., None], state[0])
        ranks = (places * (is_new | (style.kind == CAUSAL))).reshape(count, -1)
        layout = Layout.of(np.zeros_like(ranks)).with_ranks(ranks, ranks)
        slots = mx.arange(count)
        index = slots * self._length + mx.repeat(inputs, self.width) + int(self.masks_next)
        types = _int32(style.target_type * is_new.reshape(-1))
        whole = Inputs(ids.reshape(-1), layout, Selection(index, slots[:, None], slots), types=types)
        return self.model.features(whole), [ids]

    def follow(self, state: Arrays, parents: mx.array, inputs: Any) -> Arrays:
        return [mx.take_along_axis(state[0], parents[..., None], axis=1)]

    def keep(self, state: Arrays, kept: mx.array) -> Arrays:
        self._sizes = self._sizes[np.array(kept)]
        return [state[0][kept]]


def decoder_for(forward: Forward, prompts: Prompts) -> Decoder:
    if prompts.style.kind == DECODER:
        return CachedDecoder(forward, prompts)
    return (CachedEncoder if forward.model.caches_keys else UncachedEncoder)(forward, prompts)
