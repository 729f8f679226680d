"""Texts and pairs as the encoder reads them, and many of them side by side in one row."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.rows import PADDING
from mlx_mlm.pretrained.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_CHARACTERS_A_TOKEN = 50  # No text has more on average, so what lies beyond need not be tokenized to be cut off.
_AT_ONCE = 4096


class Piece(NamedTuple):
    """A text or a pair, with its special tokens. It attends only to itself."""

    ids: np.ndarray
    second: int = 0  # where the tokens of type 1 begin; 0: there are none


class PieceEncoder:
    """Gives the ids that transformers does with ``truncation=True``: the longer text of a pair is cut first."""

    def __init__(self, tokenizer: Tokenizer, length: int) -> None:
        self.length, self.cut = length, 0
        self._backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
        self._backend.enable_truncation(length)

    def __call__(self, texts: Sequence[tuple[str, ...]]) -> list[Piece]:
        """One piece for each text, or pair of texts."""
        most, pieces = _CHARACTERS_A_TOKEN * self.length, []
        if any(len(each) > 1 for each in texts) and self.length < (
            least := self._backend.num_special_tokens_to_add(True) + 2
        ):
            raise MlxMlmError(f"A pair needs at least {least} tokens. Raise --max-seq-length.")
        for first in range(0, len(texts), _AT_ONCE):
            some = [tuple(text[:most] for text in each) for each in texts[first : first + _AT_ONCE]]
            for encoding in self._backend.encode_batch_fast([each if len(each) > 1 else each[0] for each in some]):
                types = encoding.type_ids
                pieces.append(Piece(np.array(encoding.ids, np.int32), types.index(1) if 1 in types else 0))
                self.cut += bool(encoding.overflowing)
        return pieces

    def warn(self) -> None:
        """Say how many pieces were cut since the last time."""
        if self.cut:
            log.warning("Cut to %s tokens: %s.", f"{self.length:,}", counted(self.cut, "text"))
        self.cut = 0


class Row(NamedTuple):
    """Pieces end to end, then padding. ``ids``, ``types`` and ``owners`` are (1, length); the rest (pieces,)."""

    ids: np.ndarray
    types: np.ndarray
    owners: np.ndarray  # each token's piece; -1 for padding
    starts: np.ndarray
    lengths: np.ndarray
    longest: int  # No piece is longer, in this row or in another that is to share its compiled graph.

    @classmethod
    def of(cls, pieces: Sequence[Piece], pad_id: int, length: int | None = None, longest: int | None = None) -> "Row":
        """By default there is no padding."""
        lengths = np.array([len(piece.ids) for piece in pieces], np.int64)
        starts, used = np.cumsum(lengths) - lengths, int(lengths.sum())
        spare = (0, (length or used) - used)
        owners = np.repeat(np.arange(len(pieces)), lengths)
        seconds = starts + np.array([piece.second or len(piece.ids) for piece in pieces], np.int64)
        ids = np.concatenate([*(piece.ids for piece in pieces), np.full(spare[1], pad_id, np.int32)])
        types = np.pad(np.arange(used) >= seconds[owners], spare).astype(np.int32)
        owners = np.pad(owners, spare, constant_values=PADDING)
        return cls(ids[None], types[None], owners[None], starts, lengths, longest or int(lengths.max(initial=1)))

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())
