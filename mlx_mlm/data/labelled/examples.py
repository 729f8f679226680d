"""Tokenized examples as the training loop draws them. A batch is packed into one row, of one of a few lengths."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.labelled.pieces import Piece, Row
from mlx_mlm.pretrained.tokenizer import Tokenizer

# A row's lengths, in standard deviations from the mean of a batch's tokens. Beyond them, each is a quarter longer.
_TIERS = (-0.7, 0.0, 0.6, 1.3, 2.3)
_GROWTH = 1.25
_LEAST_BOUND = 64  # on a batch's pieces. Each further bound is twice as high, so that there are few.


class Example(NamedTuple):
    """``target`` is made of numbers, strings, lists and tuples."""

    pieces: tuple[Piece, ...]
    target: Any = None


class Taken(NamedTuple):
    """Examples for a batch with room for ``size``. The arrays have an entry for each token of the ``row``."""

    examples: list[Example]
    size: int
    row: Row  # of all their pieces, in order
    places: np.ndarray  # of a token's example in the batch
    keys: np.ndarray  # uint64: a token's identity in the data, the same in whichever batch it comes


class Examples:
    """What the loop calls a row is here an example."""

    fill = 1.0

    def __init__(self, examples: Sequence[Example], tokenizer: Tokenizer) -> None:
        self.examples, self._tokenizer = examples, tokenizer
        self._sizes = np.array([sum(len(piece.ids) for piece in each.pieces) for each in examples])
        self._longest = max(len(piece.ids) for each in examples for piece in each.pieces)
        self.length = int(self._sizes.max())
        self._mean, self._deviation = float(self._sizes.mean()), float(self._sizes.std())
        self.usual = self._mean / self.length
        ids = np.concatenate([piece.ids for each in examples for piece in each.pieces])
        self.unknown = int((ids == tokenizer.unk_id).sum())
        self.tokens = max(1, int((~np.isin(ids, [*tokenizer.special_ids - {tokenizer.unk_id}])).sum()))

    def __len__(self) -> int:
        return len(self.examples)

    @functools.cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for example in self.examples:
            digest.update(ascii([[(len(ids), second) for ids, second in example.pieces], example.target]).encode())
            for piece in example.pieces:
                digest.update(piece.ids.tobytes())
        return digest.hexdigest()

    def order(self, seed: int, epoch: int) -> np.ndarray:
        return np.argsort(mix(seed, epoch, np.arange(len(self))))

    def heaviest(self, count: int) -> np.ndarray:
        return np.full(count, self._sizes.argmax())

    def capacity(self, count: int, tokens: int) -> int:
        """The length of a row for ``count`` examples, of which those at hand have so many ``tokens``."""
        tiers = [count * self._mean + tier * self._deviation * math.sqrt(count) for tier in _TIERS]
        while tiers[-1] < tokens:
            tiers.append(_GROWTH * tiers[-1])
        return 8 * math.ceil(min(next(tier for tier in tiers if tier >= max(1, tokens)), count * self.length) / 8)

    def _bound(self, pieces: Sequence[Piece]) -> int:
        """A length that none of ``pieces`` exceeds. Attention reads fewer keys under a lower one."""
        longest = max([_LEAST_BOUND, *(len(piece.ids) for piece in pieces)])
        return min(self._longest, 2 ** math.ceil(math.log2(longest)))

    def take(self, indices: np.ndarray) -> Taken:
        """Index -1, for padding, may only follow all others."""
        real = indices[indices >= 0]
        examples, sizes = [self.examples[index] for index in real], self._sizes[real]
        length = self.capacity(len(indices), int(sizes.sum()))
        pieces = [piece for each in examples for piece in each.pieces]
        row = Row.of(pieces, self._tokenizer.pad_id, length, self._bound(pieces))
        places, spare = np.repeat(np.arange(len(real)), sizes), (0, length - row.tokens)
        keys = mix(real[places], np.arange(row.tokens) - (np.cumsum(sizes) - sizes)[places])
        return Taken(examples, len(indices), row, np.pad(places, spare), np.pad(keys, spare))


@dataclass(frozen=True)
class Labelled:
    """``labels`` give the targets their meaning."""

    train: Examples
    valid: Examples | None
    labels: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        parts = [self.train.fingerprint, self.valid and self.valid.fingerprint, self.labels]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()
