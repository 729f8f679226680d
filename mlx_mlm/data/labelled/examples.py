"""Tokenized texts and examples, and the packed row that holds a batch of them."""

import functools
import hashlib
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.packing import PADDING, RowSource
from mlx_mlm.data.unknown import UnknownTokens
from mlx_mlm.pretrained.settings import Recipe
from mlx_mlm.pretrained.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


MAX_CHARACTERS_PER_TOKEN = 50  # Real text averages fewer, so a long text can be cut before it is tokenized.
_BATCH_TEXTS = 4096
_SPARE_TOKENS = 32  # A word that is cut may get other tokens.


class Piece(NamedTuple):
    """A text or a pair, with its special tokens. It attends only to itself."""

    ids: np.ndarray
    second: int = 0  # where the tokens of type 1 begin; 0: there are none


class PieceEncoder:
    """Gives the ids that transformers does with ``truncation=True``: the longer text of a pair is cut first.

    ``prompt`` is put before each text, or before the first of a pair.
    """

    def __init__(self, tokenizer: Tokenizer, length: int, prompt: str = "") -> None:
        self.length, self.cut = length, 0
        self.unknown = UnknownTokens(tokenizer)
        self._prompt, self._conventions = prompt, tokenizer.conventions
        self._backend, self._whole = tokenizer.truncating(length), tokenizer.backend

    def __call__(self, texts: Sequence[tuple[str, ...]]) -> list[Piece]:
        """One piece for each text, or pair of texts."""
        max_characters = MAX_CHARACTERS_PER_TOKEN * self.length
        kept = slice(-max_characters, None) if self._conventions.truncation_side == "left" else slice(max_characters)
        pieces = []
        if any(len(each) > 1 for each in texts) and self.length < (
            minimum := self._backend.num_special_tokens_to_add(True) + 2
        ):
            raise MlxMlmError(f"A pair needs at least {minimum} tokens. Raise --max-seq-length.")
        for first in range(0, len(texts), _BATCH_TEXTS):
            prompted = [(self._prompt + each[0], *each[1:]) for each in texts[first : first + _BATCH_TEXTS]]
            batch = [self._shortened(tuple(text[kept] for text in each)) for each in prompted]
            for encoding in self._backend.encode_batch_fast([each if len(each) > 1 else each[0] for each in batch]):
                types = encoding.type_ids if self._conventions.token_types else []
                pieces.append(Piece(np.array(encoding.ids, np.int32), types.index(1) if 1 in types else 0))
                self.cut += bool(encoding.overflowing)
        self.unknown.add([piece.ids for piece in pieces])
        return pieces

    def _shortened(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """A long pair, cut to a few times the length. The longer text stays so, since it gets an odd token.

        The tokenizer also pairs every part that it cuts off one text with every part of the other, which can take GBs.
        """
        if len(texts) == 1 or min(map(len, texts)) < self.length // 2 or sum(map(len, texts)) < 8 * self.length:
            return texts
        encodings = self._whole.encode_batch(list(texts), add_special_tokens=False)
        longer = int(len(encodings[1]) >= len(encodings[0]))
        shortened = []
        for index, (text, encoding) in enumerate(zip(texts, encodings, strict=True)):
            most = (self.length + _SPARE_TOKENS) * (2 if index == longer else 1)
            if len(encoding) > most:
                is_left = self._conventions.truncation_side == "left"
                text = text[encoding.offsets[-most][0] :] if is_left else text[: encoding.offsets[most][0]]
            shortened.append(text)
        return tuple(shortened)

    def warn(self) -> None:
        """Say how many pieces were cut since the last time."""
        if self.cut:
            logger.warning("Cut to %s tokens: %s.", f"{self.length:,}", counted(self.cut, "text"))
        self.cut = 0


class Row(NamedTuple):
    """Pieces end to end, then padding. ``ids``, ``types`` and ``owners`` are (1, length); the rest (pieces,)."""

    ids: np.ndarray
    types: np.ndarray
    owners: np.ndarray  # each token's piece; -1 for padding
    starts: np.ndarray
    lengths: np.ndarray
    longest: int  # an upper bound on the pieces' lengths, equal for rows that share a compiled graph

    @classmethod
    def of(cls, pieces: Sequence[Piece], pad_id: int, length: int | None = None, longest: int | None = None) -> "Row":
        """By default there is no padding."""
        lengths = np.array([len(piece.ids) for piece in pieces], np.int64)
        starts = np.cumsum(lengths) - lengths
        used = int(lengths.sum())
        padding = (length or used) - used
        owners = np.repeat(np.arange(len(pieces)), lengths)
        seconds = starts + np.array([piece.second or len(piece.ids) for piece in pieces], np.int64)
        ids = np.concatenate([*(piece.ids for piece in pieces), np.full(padding, pad_id, np.int32)])
        types = np.concatenate([np.arange(used) >= seconds[owners], np.zeros(padding, np.int32)])
        owners = np.concatenate([owners, np.full(padding, PADDING)])
        return cls(ids[None], types[None], owners[None], starts, lengths, longest or int(lengths.max(initial=1)))

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())


class PromptedEncoder:
    def __init__(self, tokenizer: Tokenizer, recipe: Recipe) -> None:
        assert recipe.max_seq_length
        if recipe.lower_case:
            tokenizer = tokenizer.lower_casing()
        self._tokenizer, self._recipe = tokenizer, recipe
        self._encode = PieceEncoder(tokenizer, recipe.max_seq_length)
        self.warn, self.unknown = self._encode.warn, self._encode.unknown

    def __call__(self, texts: Sequence[str], prompt: str) -> list[Piece]:
        return self._encode([(prompt + text,) for text in texts])

    def skipped(self, prompt: str) -> int:
        """How many tokens at the start of a piece the pooling leaves out."""
        if not prompt:
            return 0
        size = len(self([""], prompt)[0].ids)
        if size >= self._encode.length:
            raise MlxMlmError(
                f"The prompt fills all {self._encode.length} tokens that are read. "
                "Shorten it, or raise --max-seq-length."
            )
        return size - bool(self._tokenizer.suffix) if not self._recipe.include_prompt else 0


# Rows are padded to a few lengths, so that few graphs are compiled. These are in standard deviations from a batch's
# mean number of tokens. Each further length is _GROWTH times the one before.
_TIERS = (-0.7, 0.0, 0.6, 1.3, 2.3)
_GROWTH = 1.25
_MIN_PIECE_BOUND = 64  # Bounds on the length of a batch's pieces are powers of two, from this one.


class Sizes(NamedTuple):
    """How many tokens an example has."""

    mean: float
    deviation: float
    most: int

    @classmethod
    def of(cls, sizes: np.ndarray) -> "Sizes":
        return cls(float(sizes.mean()), float(sizes.std()), int(sizes.max()))

    def capacities(self, count: int) -> Iterator[int]:
        """The padded lengths for a batch of ``count`` examples, from the shortest. The longest repeats without end."""
        most = count * self.most
        tiers = [count * self.mean + tier * self.deviation * math.sqrt(count) for tier in _TIERS]
        while tiers[-1] < most:
            tiers.append(_GROWTH * tiers[-1])
        lengths = [8 * math.ceil(min(max(1, tier), most) / 8) for tier in tiers]
        return itertools.chain(lengths, itertools.repeat(lengths[-1]))


class Lesson(NamedTuple):
    """What a teacher makes of an example. ``targets`` has a row for each decision, such as a text's or a word's."""

    targets: np.ndarray
    weight: float  # the teacher's share of the example's loss
    temperature: float


class Example(NamedTuple):
    """``target`` may hold only numbers, strings, lists and tuples, because the fingerprint hashes its ``repr``."""

    pieces: tuple[Piece, ...]
    target: Any = None
    lesson: Lesson | None = None


class Taken(NamedTuple):
    """The examples of a batch of up to ``size``. ``places`` and ``keys`` have an entry for each token of ``row``."""

    examples: list[Example]
    size: int
    row: Row  # all their pieces, in order
    places: np.ndarray  # the index of a token's example in the batch
    keys: np.ndarray  # uint64: a hash that identifies a token in the data, independent of the batch


class Examples(RowSource):
    """A ``RowSource`` whose rows are examples."""

    fill = 1.0

    def __init__(self, examples: Sequence[Example], tokenizer: Tokenizer) -> None:
        self.examples, self._tokenizer = examples, tokenizer
        self._sizes = np.array([sum(len(piece.ids) for piece in each.pieces) for each in examples])
        self._longest = max(len(piece.ids) for each in examples for piece in each.pieces)
        self._spread = Sizes.of(self._sizes)
        self.length = self._spread.most
        self.mean_to_peak_tokens = self._spread.mean / self.length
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

    def heaviest(self, count: int) -> np.ndarray:
        return np.full(count, self._sizes.argmax())

    def capacity(self, count: int, tokens: int) -> int:
        """The padded length of the row for a batch of ``count`` examples with ``tokens`` tokens in total."""
        return next(length for length in self._spread.capacities(count) if length >= tokens)

    def _bound(self, pieces: Sequence[Piece]) -> int:
        """An upper bound on the lengths of ``pieces``. The smaller it is, the fewer keys attention reads."""
        longest = max([_MIN_PIECE_BOUND, *(len(piece.ids) for piece in pieces)])
        return min(self._longest, 2 ** math.ceil(math.log2(longest)))

    def take(self, indices: np.ndarray) -> Taken:
        """Index -1, for padding, may only follow all others."""
        real = indices[indices >= 0]
        examples = [self.examples[index] for index in real]
        sizes = self._sizes[real]
        length = self.capacity(len(indices), int(sizes.sum()))
        pieces = [piece for each in examples for piece in each.pieces]
        row = Row.of(pieces, self._tokenizer.pad_id, length, self._bound(pieces))
        places = np.repeat(np.arange(len(real)), sizes)
        padding = (0, length - row.tokens)
        keys = mix(real[places], np.arange(row.tokens) - (np.cumsum(sizes) - sizes)[places])
        return Taken(examples, len(indices), row, np.pad(places, padding), np.pad(keys, padding))


@dataclass(frozen=True)
class Labelled:
    """The examples for training and validation. ``labels`` are the names of the classes in their targets."""

    train: Examples
    valid: Examples | None
    labels: tuple[str, ...] = ()

    @property
    def fingerprint(self) -> str:
        parts = [self.train.fingerprint, self.valid and self.valid.fingerprint, self.labels]
        return hashlib.sha256(ascii(parts).encode()).hexdigest()
