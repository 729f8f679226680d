"""Writing by masked diffusion (Nie et al. 2025). A text starts as masks, and is filled in blocks from the left.

Each step predicts every mask of the block, and keeps the predictions that are the likeliest.
"""

import functools
from collections import deque
from collections.abc import Iterator

import mlx.core as mx
import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.labelled.examples import Piece, Row
from mlx_mlm.data.masking.lexicon import ordinary_ids
from mlx_mlm.inference.forward import Forward, finite
from mlx_mlm.inference.generation.choosing import choose
from mlx_mlm.inference.generation.prompts import Output, Prompts
from mlx_mlm.inference.settings import DIFFUSION_BLOCK
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.objectives.pooling import row_inputs
from mlx_mlm.ops.compiling import runs_ahead, start
from mlx_mlm.ops.layout import Selection
from mlx_mlm.ops.linear import linear


class DiffusionWriter:
    def __init__(self, forward: Forward, prompts: Prompts) -> None:
        self.forward, self.prompts, self.tokenizer = forward, prompts, forward.pretrained.tokenizer
        self._vocabulary = forward.vocabulary
        allowed = np.flatnonzero(ordinary_ids(self.tokenizer))
        if not prompts.style.continues:  # Plain text is trained with its end shown, so only pairs teach when to end.
            allowed = np.append(allowed, prompts.ends)
        is_allowed: np.ndarray = np.isin(np.arange(len(self._vocabulary[0])), allowed)
        self._is_allowed = mx.array(is_allowed)
        mx.eval(self._vocabulary)

    def _piece(self, prompt: int, output: Output) -> Piece:
        ids, masks = self.prompts.pieces[prompt].ids, self.prompts.limits[prompt] - len(output.ids)
        whole = np.array([*ids, *output.ids, *[self.tokenizer.mask_id] * masks, *self.tokenizer.suffix], np.int32)
        return Piece(whole, len(ids) * self.prompts.style.target_type)

    def _step(self, inputs: Inputs, slots: mx.array, arrays: tuple[mx.array, mx.array]) -> tuple[mx.array, mx.array]:
        """``slots`` gives each token's index in the block, or -1. Returns the block, and the sum of the logits."""
        (block, seeds), decoding = arrays, self.prompts.decoding
        ids = mx.where(slots < 0, inputs.ids, block.reshape(-1)[mx.maximum(slots, 0)])
        logits = linear(self.forward.model.features(inputs._replace(ids=ids)), *self._vocabulary).astype(mx.float32)
        allowed = mx.where(self._is_allowed, logits, -mx.inf)
        tokens = choose(allowed, decoding, seeds)[:, None]
        confidence = mx.take_along_axis(allowed, tokens, axis=1) - mx.logsumexp(allowed, axis=1, keepdims=True)
        is_masked = block == self.tokenizer.mask_id
        order = mx.argsort(mx.where(is_masked, -confidence.reshape(block.shape), mx.inf), axis=1)
        is_kept = is_masked & (mx.argsort(order, axis=1) < decoding.tokens_per_step)
        return mx.where(is_kept, tokens.reshape(block.shape), block), logits.sum()

    def _read(self, outputs: list[tuple[int, Output]], first: int, block: mx.array, total: mx.array) -> None:
        """Add to each output the tokens that have no mask before them."""
        mx.eval(block, total)
        finite(total, self.forward.pretrained.name, "logits")
        for (prompt, output), row in zip(outputs, np.array(block).tolist(), strict=True):
            for token in row[len(output.ids) - first :]:
                if output.done or token == self.tokenizer.mask_id:
                    break
                output.finished = token in self.prompts.ends
                output.ids += [] if output.finished else [token]
                output.done = bool(output.finished or len(output.ids) == self.prompts.limits[prompt])

    def _write_block(self, outputs: list[tuple[int, Output]], streams: np.ndarray, first: int) -> Iterator[None]:
        """Fill the block that begins with new token number ``first``."""
        prompts, tokenizer, owners = self.prompts, self.tokenizer, [prompt for prompt, _ in outputs]
        row = Row.of([self._piece(*each) for each in outputs], tokenizer.pad_id)
        sizes = np.minimum(prompts.limits[owners] - first, DIFFUSION_BLOCK)[:, None]
        offsets = np.arange(sizes.max())
        is_real = offsets < sizes  # A short block repeats its last place, and holds padding there.
        places = (row.starts + prompts.sizes[owners] + first)[:, None] + np.minimum(offsets, sizes - 1)
        slots = np.full(row.ids.size, -1, np.int32)
        slots[places[is_real]] = np.flatnonzero(is_real)
        cells = mx.array(np.arange(places.size, dtype=np.int32))
        selection = Selection(mx.array(places.reshape(-1).astype(np.int32)), cells[None], cells)
        inputs = row_inputs(self.forward.model, row)._replace(selection=selection)
        step = self.forward.repeated(functools.partial(self._step, inputs, mx.array(slots)))

        block = mx.array(np.where(is_real, tokenizer.mask_id, tokenizer.pad_id).astype(np.int32))
        count = -(-len(offsets) // prompts.decoding.tokens_per_step)
        unread: deque[tuple[mx.array, mx.array]] = deque()
        for number in range(count):
            seeds = mix(first + number, offsets, streams[:, None]).astype(np.uint32).reshape(-1)
            block, total = step((block, mx.array(seeds)))
            start((block, total))
            unread.append((block, total))
            while len(unread) > (runs_ahead() and number + 1 < count):
                self._read(outputs, first, *unread.popleft())
                yield
            if all(output.done for _, output in outputs):
                return

    def write(self) -> Iterator[None]:
        """Fill the prompts' outputs. It yields whenever they may have grown."""
        every = [(prompt, output) for prompt, outputs in enumerate(self.prompts.outputs) for output in outputs]
        for first in range(0, self.prompts.limits.max(), DIFFUSION_BLOCK):
            if active := [index for index, (_, output) in enumerate(every) if not output.done]:
                streams = self.prompts.streams.reshape(-1)[active]
                yield from self._write_block([every[index] for index in active], streams, first)
