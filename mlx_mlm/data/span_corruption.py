"""T5's span corruption: sentinels replace spans of a text, and the target lists each sentinel with its span."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.packing import PADDING, Rows

RATE, MEAN_SPAN = 0.15, 3.0
_SPANS = 0x7370616E  # a random stream distinct from dropout's


class Tokens(NamedTuple):
    """Documents laid end to end. Every array is (tokens,)."""

    ids: np.ndarray
    rows: np.ndarray
    documents: np.ndarray
    keys: np.ndarray

    def longest_row(self) -> int:
        return int(np.bincount(self.rows, minlength=1).max())

    def in_rows(self, count: int, length: int, pad_id: int) -> Rows:
        real = np.arange(length) < np.bincount(self.rows, minlength=count)[:, None]
        ids, documents = (np.full(real.shape, fill, np.int32) for fill in (pad_id, PADDING))
        keys = np.zeros(real.shape, np.uint64)
        ids[real], documents[real], keys[real] = self.ids, self.documents, self.keys
        return Rows(ids, documents, keys)


def noise_counts(lengths: np.ndarray | int, rate: float, mean_span: float) -> tuple[np.ndarray, np.ndarray]:
    """How many tokens are removed from texts of these ``lengths``, which are 2 or more, and in how many spans."""
    noise = np.clip(np.rint(np.multiply(lengths, rate)), 1, np.subtract(lengths, 1)).astype(int)
    # A clean token goes before each span, which at high rates leaves room for fewer.
    return noise, np.clip(np.rint(noise / mean_span), 1, lengths - noise).astype(int)


def corrupted_lengths(length: int, rate: float, mean_span: float) -> tuple[int, int]:
    """The lengths of the source and the target for a text of ``length`` tokens. Both include the end token."""
    noise, spans = map(int, noise_counts(length, rate, mean_span))
    return length - noise + spans + 1, noise + spans + 1


def _span_numbers(lengths: np.ndarray, noise: np.ndarray, spans: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """For each token of texts laid end to end, the number of its span, or -1 if it is clean.

    A text's clean tokens and its noise tokens are each cut into ``spans`` parts, at the tokens with the lowest
    ``draws``. That makes every split equally likely. The parts then alternate, clean first.
    """
    sizes = np.stack([lengths - noise, noise], axis=1).reshape(-1)
    groups = np.repeat(np.arange(len(sizes)), sizes)
    firsts = (np.cumsum(sizes) - sizes)[groups]
    places = np.arange(len(groups)) - firsts
    opens = np.empty(len(groups), bool)
    opens[np.lexsort((draws, places > 0, groups))] = places < spans[groups // 2]
    opened = np.cumsum(opens)
    parts = opened - opened[firsts]
    return np.where(groups % 2, parts, -1)[np.lexsort((groups, parts, groups // 2))]


def corrupt(
    rows: Rows,
    sentinels: Sequence[int],
    seed: int,
    epochs: int | np.ndarray = 0,
    *,
    rate: float = RATE,
    mean_span: float = MEAN_SPAN,
) -> tuple[Tokens, Tokens]:
    """The source and the target of each document of ``rows``, each of which ends in one special token.

    ``epochs`` is one number or (rows, 1). A document of one token is left out, since it has no span to remove.
    A document never has more spans than there are sentinels.
    """
    row, column = np.nonzero(rows.documents != PADDING)
    is_start = (column == 0) | (rows.documents[row, column] != rows.documents[row, column - 1])
    sizes = np.diff(np.flatnonzero(is_start), append=len(row))
    usable = np.repeat(sizes > 2, sizes)
    at, sizes = (row[usable], column[usable]), sizes[sizes > 2]
    is_text = np.ones(usable.sum(), bool)
    is_text[np.cumsum(sizes) - 1] = False

    noise, spans = noise_counts(sizes - 1, rate, mean_span)
    draws = mix(_SPANS, seed, epochs, rows.keys)[at][is_text]
    numbers = np.full(len(is_text), -1)
    numbers[is_text] = _span_numbers(sizes - 1, noise, np.minimum(spans, len(sentinels)), draws)
    hidden = numbers >= 0
    first = hidden & ~np.roll(hidden, 1)
    sentinel_ids = np.asarray(sentinels, np.int32)[numbers[first]]

    whole = Tokens(rows.ids[at], at[0], rows.documents[at], rows.keys[at])
    kept = ~hidden | first
    source = Tokens(*(array[kept] for array in whole))
    source.ids[first[kept]] = sentinel_ids
    copies = (hidden | ~is_text) + first.astype(int)  # A span's first token is repeated, to make room for the sentinel.
    target = Tokens(*(np.repeat(array, copies) for array in whole))
    sentinel_places = (np.cumsum(copies) - copies)[first]
    target.ids[sentinel_places], target.keys[sentinel_places] = sentinel_ids, mix(target.keys[sentinel_places])
    return source, target
