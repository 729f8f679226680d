"""Pairs of segments for next-sentence and sentence-order prediction, cut where sentences begin."""

import re
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.packing import PADDING, Rows, RowSource, fill_bins
from mlx_mlm.pretrained.tokenizer import Tokenizer

_SPLIT, _LABEL, _OTHER_DOCUMENT, _KEY = range(0x70616972, 0x70616972 + 4)  # a random stream for each use
_CHOICES, _TRIES = 32, 8  # candidates and attempts, when a second segment is sampled from another document


class Pairs(NamedTuple):
    """``types`` and ``labels`` have the shape of the rows. A pair's label is at its first token, and -1 at all others.

    As in BERT and ALBERT, 0 means the original text. 1 means a second segment from another document, or swapped order.
    """

    rows: Rows
    types: np.ndarray
    labels: np.ndarray


class DeferredPairs(NamedTuple):
    """Rows whose pairs are sampled later, when the seed and the epoch are known."""

    source: "PairedRows"
    indices: np.ndarray

    def drawn(self, seed: int, epochs: np.ndarray | int) -> Pairs:
        return self.source.draw(self.indices, seed, np.broadcast_to(np.ravel(epochs), self.indices.shape))


class PairedRows(RowSource):
    """Rows of segment pairs. ``task`` is "nsp" or "sop".

    ``pieces`` counts the pieces, and ``pairs`` those that are split in two. The others are single sentences.
    """

    mean_to_peak_tokens = 1.0
    _pieces: np.ndarray  # row by row
    _rows: np.ndarray  # where each row starts in _pieces

    def __init__(self, documents: Documents, tokenizer: Tokenizer, limit: int, task: str, *, share: bool) -> None:
        self._documents, self._tokenizer, self._task = documents, tokenizer, task
        self._middle, self._second_type = _pair_template(tokenizer)
        single = len(tokenizer.prefix) + len(tokenizer.suffix)
        room = limit - single - len(self._middle)
        if room < 2 * SHORTEST:
            raise MlxMlmError(f"--max-seq-length {limit} leaves no room for a pair of sentences. Raise it.")
        self._bounds = document_bounds(documents)
        sentences = sentence_starts(documents, tokenizer)
        self._cuts = cut_at_sentences(self._bounds, sentences, room)
        self._splits = np.setdiff1d(sentences, self._cuts, assume_unique=True)
        self._other = np.argmax(documents.hashes != documents.hashes[0])
        if task == "nsp" and not self._other:
            self._splits = self._splits[:0]
        self._first_split = np.searchsorted(self._splits, self._cuts)
        owners = self._document_indices(self._cuts[:-1])
        self._identities = mix(self._cuts[:-1] - self._bounds[owners], documents.identities()[owners])
        # All possible second segments, sorted by length.
        choices = np.diff(self._first_split)
        tails = np.repeat(self._cuts[1:], choices) - self._splits
        by_length = np.argsort(tails, kind="stable")
        self._tails, self._tail_starts = tails[by_length], self._splits[by_length]

        sizes = np.diff(self._cuts) + single + len(self._middle) * (choices > 0)
        alone = np.arange(len(sizes) + 1)
        self._pieces, self._rows = fill_bins(sizes, limit) if share else (alone[:-1], alone)
        used = np.add.reduceat(sizes[self._pieces], self._rows[:-1])
        self.length = min(limit, -(-int(used.max()) // 8) * 8)
        self.fill = int(used.sum()) / (len(used) * self.length)
        self.pieces, self.pairs = len(sizes), int((choices > 0).sum())
        self.max_pairs_per_row = int(np.add.reduceat(choices[self._pieces] > 0, self._rows[:-1], dtype=np.int64).max())

    def __len__(self) -> int:
        return len(self._rows) - 1

    def take(self, indices: np.ndarray) -> DeferredPairs:
        return DeferredPairs(self, np.asarray(indices))

    def draw(self, indices: np.ndarray, seed: int, epochs: np.ndarray) -> Pairs:
        """The rows at ``indices``, where -1 is padding. A pair depends on ``seed``, its row's epoch and its text."""
        shape, prefix, suffix = (len(indices), self.length), self._tokenizer.prefix, self._tokenizer.suffix
        ids, types = np.full(shape, self._tokenizer.pad_id, np.int32), np.zeros(shape, np.int32)
        documents, labels = np.full((2, *shape), PADDING, np.int32)
        counters = np.zeros(shape, np.uint64)
        real = np.flatnonzero(indices >= 0)
        members = [self._pieces[self._rows[index] : self._rows[index + 1]] for index in indices[real]]
        pieces, rows = np.concatenate([self._pieces[:0], *members]), np.repeat(real, [len(each) for each in members])
        pieces = pieces.astype(np.int64)
        drawn = self._segments(pieces, mix(seed, epochs[rows], self._identities[pieces]))
        used = [0] * len(indices)
        for piece, row, (a, a_end, b, b_end, label) in zip(pieces, rows, drawn.tolist(), strict=True):
            second = [] if label < 0 else [np.array(self._middle), self._documents.gather(np.arange(b, b_end))]
            tokens = np.concatenate([prefix, self._documents.gather(np.arange(a, a_end)), *second, suffix])
            first = used[row]
            used[row] = end = first + len(tokens)
            ids[row, first:end], documents[row, first:end], labels[row, first] = tokens, first, label
            counters[row, first:end] = self._identities[piece] + np.arange(len(tokens), dtype=np.uint64)
            if second:
                types[row, end - len(suffix) - (b_end - b) : end] = self._second_type
        return Pairs(Rows(ids, documents, mix(_KEY, counters)), types, labels)

    def _document_indices(self, places: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._bounds, places, side="right") - 1

    def _segments(self, pieces: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """(pieces, 5): the bounds of the first segment and of the second in the token store, and the label."""
        start, end, first = self._cuts[pieces], self._cuts[pieces + 1], self._first_split[pieces]
        choices = self._first_split[pieces + 1] - first
        paired, split = choices > 0, end.copy()
        split[paired] = self._splits[first[paired] + _random_below(choices[paired], mix(_SPLIT, noise[paired]))]
        labels = np.where(paired, _random_below(2, mix(_LABEL, noise)), -1)
        segments, negative = np.stack([start, split, split, end], axis=1), labels == 1
        if self._task == "sop":
            segments[negative] = np.roll(segments[negative], 2, axis=1)
        elif negative.any():
            segments[negative, 2:] = self._segments_from_other_documents(
                start[negative], (end - split)[negative], noise[negative]
            )
        owners = self._document_indices(np.minimum(segments[:, ::2], self._bounds[-1] - 1))
        shifts = np.repeat(self._documents.starts[owners] - self._bounds[owners], 2, axis=1)
        return np.column_stack([segments + shifts, labels])

    def _segments_from_other_documents(self, places: np.ndarray, sizes: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The bounds of a second segment from another document: of the same size, or if those are few, a bit less."""
        hashes = self._documents.hashes
        own = hashes[self._document_indices(places)]
        # The fallback for a corpus too small to have such a segment.
        other = np.where(own == hashes[0], self._other, 0)
        starts, lengths = self._bounds[other], np.minimum(sizes, self._documents.lengths[other])
        high = np.searchsorted(self._tails, sizes, side="right")
        low = np.clip(high - _CHOICES, 0, np.searchsorted(self._tails, sizes))
        for attempt in range(_TRIES):
            chosen = low + _random_below(high - low, mix(_OTHER_DOCUMENT, attempt, noise))
            from_other = hashes[self._document_indices(self._tail_starts[chosen])] != own
            starts[from_other], lengths[from_other] = (
                self._tail_starts[chosen[from_other]],
                self._tails[chosen[from_other]],
            )
        return np.stack([starts, starts + lengths], axis=1)


def _random_below(limits: np.ndarray | int, noise: np.ndarray) -> np.ndarray:
    return (noise >> np.uint64(1)).astype(np.int64) % limits


def _pair_template(tokenizer: Tokenizer) -> tuple[list[int], int]:
    """The special tokens between the segments, and the token type of the second segment."""
    first, *_, second = (place for place, token in enumerate(tokenizer.pair_ids) if token == tokenizer.mask_id)
    middle = tokenizer.pair_ids[first + 1 : second]
    if not (tokenizer.prefix and middle):
        raise MlxMlmError(
            "--sentence-task needs a tokenizer that puts special tokens before and between the texts of a pair, as in "
            "[CLS] A [SEP] B [SEP], and this one does not. Choose another model, or leave the flag out."
        )
    return middle, min(1, tokenizer.pair_types[second])


SHORTEST = 4  # tokens in a sentence; fewer are an abbreviation or the number of an item
_SPACED_END = re.compile(r"""[.!?…؟।][\"'”’»)\]]*\s*$""")
_UNSPACED_END = re.compile(r"[。！？][”』」]*\s*$")
_SENTENCE_START = re.compile(r"\s+($|[^.,;:!?)\]”’»])")
_CHUNK_TOKENS = 2**22


class SentenceBreaks:
    """Finds the ends of sentences in the ids of one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        backend, vocabulary = tokenizer.backend, range(max(tokenizer.backend.get_vocab().values()) + 1)
        # A decoder shows a token's leading space only if another token comes before it.
        lead = backend.decode([tokenizer.mask_id], skip_special_tokens=False)
        texts = backend.decode_batch([[tokenizer.mask_id, token] for token in vocabulary], skip_special_tokens=False)
        texts = [text.removeprefix(lead) for text in texts]
        self._stop = np.array([bool(_SPACED_END.search(text)) for text in texts])
        self._unspaced = np.array([bool(_UNSPACED_END.search(text)) for text in texts])
        self._opening = np.array([bool(_SENTENCE_START.match(text)) for text in texts])
        self._number = np.array([text.strip().isdigit() for text in texts])

    def find(self, ids: np.ndarray) -> np.ndarray:
        """The indices of the tokens that follow the end of a sentence. The first two tokens are never among them."""
        earlier, last, following = ids[:-2], ids[1:-1], ids[2:]
        # WordPiece gives the same tokens for "3.5" and "3. 5".
        in_number = self._number[earlier] & self._number[following]
        return 2 + np.flatnonzero((self._stop[last] & self._opening[following] & ~in_number) | self._unspaced[last])


def without_short_sentences(starts: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """The ``starts`` of sentences that are not too near the one before, or to the ``bounds`` of their documents."""
    owners = np.searchsorted(bounds, starts, side="right") - 1
    starts = starts[(starts - bounds[owners] >= SHORTEST) & (bounds[owners + 1] - starts >= SHORTEST)]
    return starts[np.diff(starts, prepend=-SHORTEST) >= SHORTEST]


def sentence_starts(documents: Documents, tokenizer: Tokenizer) -> np.ndarray:
    """Where each sentence starts in the concatenated documents. A document's first sentence is left out."""
    breaks, bounds, found = SentenceBreaks(tokenizer), document_bounds(documents), []
    for first in range(0, documents.tokens, _CHUNK_TOKENS):
        places = np.arange(max(0, first - 2), min(first + _CHUNK_TOKENS, documents.tokens))
        owners = np.searchsorted(bounds, places, side="right") - 1
        found.append(places[breaks.find(documents.gather(documents.starts[owners] + places - bounds[owners]))])
    return without_short_sentences(np.concatenate(found), bounds)


def document_bounds(documents: Documents) -> np.ndarray:
    """Where each document starts in the concatenated documents, followed by the total number of tokens."""
    return np.concatenate([[0], np.cumsum(documents.lengths, dtype=np.int64)])


def cut_at_sentences(documents: np.ndarray, sentences: np.ndarray, room: int) -> np.ndarray:
    """The bounds of pieces that each hold as many whole sentences as fit in ``room``. A longer sentence is cut.

    ``documents`` are as :func:`document_bounds` gives them, and ``sentences`` as :func:`sentence_starts` does.
    """
    cuts, places, ends = [documents], documents[:-1], documents[1:]
    sentences = np.concatenate([[0], sentences])
    while (too_long := ends - places > room).any():
        places, ends = places[too_long], ends[too_long]
        last = sentences[np.searchsorted(sentences, places + room, side="right") - 1]
        places = np.where(last > places, last, places + room)
        cuts.append(places)
    return np.sort(np.concatenate(cuts))
