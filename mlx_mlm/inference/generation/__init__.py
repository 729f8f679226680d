"""Text that a model writes for many prompts. An output depends on its prompt and the seed, not on other prompts."""

from collections import deque
from collections.abc import Iterator, Sequence

import mlx.core as mx

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.generation.decoding import Decoding, checkpoint_decoding
from mlx_mlm.inference.generation.diffusion import DiffusionWriter
from mlx_mlm.inference.generation.left_to_right import Writer
from mlx_mlm.inference.generation.prompts import PromptEncoder, Prompts, Style
from mlx_mlm.inference.inputs import chunks
from mlx_mlm.inference.settings import DIFFUSION_BLOCK
from mlx_mlm.ops import device
from mlx_mlm.pretrained.generation_kind import DECODER, DIFFUSION

__all__ = ["Decoding", "checkpoint_decoding", "generate", "generate_ids", "write"]

MAX_SEQUENCES = 256  # that are written at once, unless one prompt has more
MAX_CACHE = 2**30  # bytes, unless one prompt needs more


def generate(forward: Forward, texts: Sequence[str], decoding: Decoding) -> Iterator[list[str]]:
    """The outputs for each text."""
    backend, encode = forward.pretrained.tokenizer.backend, PromptEncoder(forward.pretrained, decoding)
    for batch in chunks(texts, max(1, MAX_SEQUENCES // decoding.width)):
        for outputs in generate_ids(forward, encode(batch), decoding):
            yield [text.strip() for text in backend.decode_batch(outputs, skip_special_tokens=True)]
    encode.warn()


def generate_ids(forward: Forward, pieces: Sequence[Piece], decoding: Decoding) -> list[list[list[int]]]:
    """For each piece, the ids of each sample, without the token that ends it."""
    batches = (
        forward.without_overflow(_written, forward, batch, decoding) for batch in _batches(forward, pieces, decoding)
    )
    return [[output.ids for output in outputs] for prompts in batches for outputs in prompts.outputs]


def write(forward: Forward, pieces: Sequence[Piece], decoding: Decoding) -> Iterator[Prompts]:
    """Write for one batch of the pieces after another. A batch is yielded whenever its outputs may have grown."""
    for batch in _batches(forward, pieces, decoding):
        if forward.model.dtype == mx.float16:  # It may overflow and start again, so its tokens are not yet final.
            yield forward.without_overflow(_written, forward, batch, decoding)
        else:
            yield from _writing(forward, batch, decoding)


def _writing(forward: Forward, pieces: Sequence[Piece], decoding: Decoding) -> Iterator[Prompts]:
    prompts = Prompts(forward.pretrained, pieces, decoding)
    for _ in (DiffusionWriter if prompts.style.kind == DIFFUSION else Writer)(forward, prompts).write():
        yield prompts


def _written(forward: Forward, pieces: Sequence[Piece], decoding: Decoding) -> Prompts:
    return deque(_writing(forward, pieces, decoding), maxlen=1).pop()


def _batches(forward: Forward, pieces: Sequence[Piece], decoding: Decoding) -> Iterator[list[Piece]]:
    """In order, as many pieces at a time as the limits on sequences and on memory allow."""
    batch: list[Piece] = []
    longest = 0
    for piece in pieces:
        longest = max(longest, len(piece.ids))
        if batch and len(batch) >= _batch_size(forward, longest, decoding):
            yield batch
            batch, longest = [], len(piece.ids)
        if not batch:
            _batch_size(forward, longest, decoding)  # It refuses what cannot fit.
        batch.append(piece)
    if batch:
        yield batch


def _batch_size(forward: Forward, longest: int, decoding: Decoding) -> int:
    """For prompts of up to ``longest`` tokens."""
    config, kind, width = forward.model.config, Style.of(forward.pretrained).kind, decoding.width
    steps = min(decoding.max_tokens, config.max_length)
    if kind == DIFFUSION or not forward.model.caches_keys:  # Each step is a whole pass.
        length = min(longest + steps, config.max_length)
        # A few arrays of attention scores and of a layer's states exist at once.
        per_token = 16 * (config.num_attention_heads * length + 4 * config.hidden_size)
        if width > 1:
            _check_fits(width * length * per_token, steps, width)
        sequences = min(device.inference_tokens() // (longest + steps), 4 * MAX_SEQUENCES // DIFFUSION_BLOCK)
        return sequences // width
    layers = len(forward.model.decoder_layers if kind == DECODER else forward.model.stack())
    keys = 2 * layers * getattr(config, "attention_width", config.hidden_size)
    masks = 4 * width * config.num_attention_heads
    needed = 4 * (longest + (steps + 1) * width) * (keys + masks)
    _check_fits(needed, steps, width)
    return min(MAX_SEQUENCES // width, MAX_CACHE // needed)


def _check_fits(needed: int, steps: int, width: int) -> None:
    if needed > MAX_CACHE and needed > device.usable_memory():
        raise MlxMlmError(
            f"Writing {steps:,} tokens for {width:,} sequences would take {needed / 1e9:,.0f} GB. "
            "Lower --max-tokens or --beams."
        )
