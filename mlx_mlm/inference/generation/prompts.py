"""How each kind of model reads a prompt, and a batch of prompts with what has been written for them."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.labelled.examples import MAX_CHARACTERS_PER_TOKEN, Piece, PieceEncoder
from mlx_mlm.inference.generation.decoding import Decoding
from mlx_mlm.inference.settings import length_within
from mlx_mlm.models.config import Ability
from mlx_mlm.pretrained.families import model_types_with, require
from mlx_mlm.pretrained.generation_kind import CAUSAL, DECODER, DIFFUSION, KINDS, UNILM, generation_kind
from mlx_mlm.pretrained.loading import Pretrained


class Style(NamedTuple):
    """``kind`` is DECODER or one of an encoder's. A model ``continues`` its prompt, or else writes a text for it."""

    kind: str
    continues: bool

    @classmethod
    def of(cls, pretrained: Pretrained) -> "Style":
        if Ability.DECODES in pretrained.config.abilities:
            return cls(DECODER, continues=False)
        recorded = generation_kind(pretrained.config_keys, pretrained.name)
        if recorded is None and Ability.SCORES_MASKS not in pretrained.config.abilities:
            require(Ability.DECODES, pretrained.config.model_type, pretrained.name)
        if recorded is None:
            raise MlxMlmError(
                f"{pretrained.name} was not trained to write text. Teach it with `mlx-mlm train --objective "
                f"{'|'.join(KINDS)}`, or choose a model of type {', '.join(model_types_with(Ability.DECODES))}. "
                "To fill a few masks, use `mlx-mlm fill-mask`."
            )
        return cls(recorded.kind, continues=not recorded.pairs)

    @property
    def closes_prompt(self) -> bool:
        """Whether a prompt ends with [SEP]."""
        return self.kind == UNILM or not self.continues

    @property
    def target_type(self) -> int:
        """The token type of what is written."""
        return int(self.closes_prompt and self.kind in (UNILM, DIFFUSION))


class PromptEncoder:
    """A long prompt loses its start if it is to be continued. Otherwise it is cut as any text is.

    Where the new tokens share the model's length with the prompt, up to half of that length is kept for them.
    """

    def __init__(self, pretrained: Pretrained, decoding: Decoding, length: int | None = None) -> None:
        self._style, self._tokenizer, limit = Style.of(pretrained), pretrained.tokenizer, pretrained.config.max_length
        if self._style.kind == DECODER:
            length = length_within(length or pretrained.default_length, limit)
        else:
            room = min(decoding.max_tokens + len(self._tokenizer.suffix), max(2, limit // 2))
            length = min(length_within(length, limit), limit - room)
        self._encode = PieceEncoder(self._tokenizer, length)
        self.warn, self.unknown = self._encode.warn, self._encode.unknown

    def __call__(self, texts: Sequence[str]) -> list[Piece]:
        if not self._style.continues:
            return self._encode([(text,) for text in texts])
        prefix, suffix = self._tokenizer.prefix, self._tokenizer.suffix if self._style.closes_prompt else ()
        kept, pieces = max(1, self._encode.length - len(prefix) - len(suffix)), []
        ends = [text[-MAX_CHARACTERS_PER_TOKEN * kept :] for text in texts]
        for encoding in self._tokenizer.backend.encode_batch_fast(ends, add_special_tokens=False):
            self._encode.cut += len(encoding) > kept
            pieces.append(Piece(np.array([*prefix, *encoding.ids[-kept:], *suffix], np.int32)))
        if not all(len(piece.ids) for piece in pieces):
            raise MlxMlmError("A prompt is empty, and this model has no token to start a text with. Give it a word.")
        self.unknown.add([piece.ids for piece in pieces])
        return pieces


@dataclasses.dataclass
class Output:
    """The tokens of one text so far, without the one that ends it. They only ever grow."""

    ids: list[int] = dataclasses.field(default_factory=list)
    done: bool = False
    finished: bool = False  # The model ended it, and not a limit.


class Prompts:
    """A batch of prompts. Each array has an entry for each prompt."""

    def __init__(self, pretrained: Pretrained, pieces: Sequence[Piece], decoding: Decoding) -> None:
        self.pieces, self.decoding, self.style = pieces, decoding, Style.of(pretrained)
        config, tokenizer, kind = pretrained.config, pretrained.tokenizer, self.style.kind
        # An encoder was trained to end with [SEP], whatever its config says.
        own_end = () if kind == DECODER and decoding.ends else tokenizer.suffix[-1:]
        self.ends = tuple(dict.fromkeys([*decoding.ends, *own_end]))
        self.sizes = np.array([len(piece.ids) for piece in pieces])
        # What the new tokens follow, for the rules about repeats. A source may be copied, so it is left out.
        if kind == DECODER:
            start = config.start_id if decoding.start is None else decoding.start  # type: ignore[attr-defined]
            self.contexts = [np.array([start])] * len(pieces)
        elif self.style.continues:
            self.contexts = [piece.ids[: max(1, len(piece.ids) - (kind == UNILM))] for piece in pieces]
        else:
            self.contexts = [piece.ids[-1:] for piece in pieces]
        known = np.array([len(context) for context in self.contexts])
        self.first_positions = np.ones_like(self.sizes) if kind == DECODER else self.sizes  # of the new tokens
        # A decoder never reads its last token, and diffusion reads [SEP] after it.
        spare = {DECODER: 1, CAUSAL: 0, UNILM: 0, DIFFUSION: -len(tokenizer.suffix)}[kind]
        self.limits = np.minimum(config.max_length + spare - self.first_positions, min(decoding.max_tokens, 2**31))
        if decoding.max_length is not None:
            self.limits = np.minimum(self.limits, np.maximum(1, min(decoding.max_length, 2**31) - known))
        if self.limits.min() < 1:
            raise MlxMlmError(f"A prompt fills all {config.max_length:,} tokens that the model reads. Shorten it.")
        self.minimums = np.maximum(decoding.min_tokens, decoding.min_length - known)
        self.forces_first = (known == 1) & (decoding.forced_first is not None)
        # (prompts, width): the random numbers of a sequence depend on its prompt, and not on the batch.
        hashes = np.array([zlib.crc32(piece.ids.tobytes()) for piece in pieces])
        self.streams = mix(decoding.seed, hashes[:, None], np.arange(decoding.width))
        self.outputs = [[Output() for _ in range(decoding.samples)] for _ in pieces]

    def __len__(self) -> int:
        return len(self.pieces)

    def is_done(self, prompt: int) -> bool:
        return all(output.done for output in self.outputs[prompt])
