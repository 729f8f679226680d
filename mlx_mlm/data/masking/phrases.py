"""Finds given phrases among words, and finds a corpus's collocations by n-ary PMI (Levine and others, 2021)."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.documents import Documents, resize
from mlx_mlm.data.given import streamed_texts
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking.lexicon import Lexicon, Words, lexicon_of
from mlx_mlm.data.masking.sampling import changes, choose_evenly, lengths
from mlx_mlm.data.tokenizing import TokenizerLike, as_tokenizer, tokenize
from mlx_mlm.pretrained.tokenizer import Tokenizer

_CHUNK_TOKENS = 2**18


def encoded(tokenizer: Tokenizer, phrases: Sequence[str]) -> list[list[int]]:
    """The token ids of each phrase when it follows a space."""
    spaced = [" " + phrase for phrase in phrases]
    return [encoding.ids for encoding in tokenizer.backend.encode_batch_fast(spaced, add_special_tokens=False)]


def sampled_words(documents: Documents, lexicon: Lexicon, tokens: int) -> Iterator[Words]:
    """The words of the distinct documents, in batches. A corpus of more than ``tokens`` is sampled."""
    documents = documents.select(np.unique(documents.hashes, return_index=True)[1])
    if documents.tokens > tokens:
        documents = resize(documents, tokens)
    ends = np.cumsum(documents.lengths, dtype=np.int64)
    for first in range(0, documents.tokens, _CHUNK_TOKENS):
        places = np.arange(first, min(first + _CHUNK_TOKENS, documents.tokens))
        which = np.searchsorted(ends, places, side="right")
        ids = documents.gather(documents.starts[which] + documents.lengths[which] - ends[which] + places)
        yield lexicon.words(ids, which, lexicon.ordinary[ids])


class Phrases:
    """A set of phrases, given as token ids. A phrase with a special or an unknown token is left out."""

    def __init__(self, lexicon: Lexicon, phrases: Sequence[Sequence[int]]) -> None:
        self._lexicon = lexicon
        phrases = [ids for ids in phrases if len(ids) and lexicon.ordinary.take(ids).all()]
        ids = np.fromiter(itertools.chain.from_iterable(phrases), np.int64)
        numbers = np.repeat(np.arange(len(phrases)), np.array([len(phrase) for phrase in phrases], int))
        words = lexicon.words(ids, numbers, np.ones(len(ids), bool))
        identities, words_left = lexicon.identities(words), words.words_left()
        # For each number of words: the hashes of the phrases' prefixes, sorted, and which are whole phrases.
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []
        starts = np.flatnonzero(words.after_boundary)
        hashes = np.zeros(len(starts), np.uint64)
        while len(starts):
            hashes = mix(hashes, identities[starts + len(self._levels)])
            whole = words_left[starts] == len(self._levels) + 1
            distinct = np.unique(hashes)
            self._levels.append((distinct, np.isin(distinct, hashes[whole])))
            starts, hashes = starts[~whole], hashes[~whole]

    def matches(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """The start and the exclusive end of each match, in words and in order. Nested matches are left out."""
        identities, words_left = self._lexicon.identities(words), words.words_left()
        starts = np.arange(len(words_left))
        hashes, ends = np.zeros(len(words_left), np.uint64), np.zeros(len(words_left), np.int64)
        for size, (known, whole) in enumerate(self._levels, 1):
            hashes = mix(hashes, identities[starts + size - 1])
            at = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
            found = known[at] == hashes
            ended = starts[found & whole[at]]
            ends[ended] = ended + size
            found &= words_left[starts] > size
            starts, hashes = starts[found], hashes[found]
            if not len(starts):
                break
        starts = np.flatnonzero(np.diff(np.maximum.accumulate(ends), prepend=0))
        return starts, ends[starts]


def covered(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """For each of ``count`` words, whether it is inside one of the ranges from ``starts`` to ``ends``."""
    return np.cumsum(np.bincount(starts, minlength=count + 1) - np.bincount(ends, minlength=count + 1))[:count] > 0


def choose_units(
    words: Words, continues: np.ndarray, groups: np.ndarray, noise: np.ndarray, rates: np.ndarray
) -> np.ndarray:
    """Give each token its unit's number, or 0 if not chosen. A word that ``continues`` joins the previous unit."""
    firsts = np.flatnonzero(~continues)
    unit_noise = noise.ravel()[words.places[words.starts[firsts]]]
    chosen = choose_evenly(groups[firsts], np.add.reduceat(words.sizes, firsts), unit_noise, rates[firsts])
    return words.to_tokens(np.repeat(chosen * (firsts + 1), lengths(firsts, len(continues))), noise.shape)


SHARES = {2: 0.5, 3: 0.25, 4: 0.125, 5: 0.125}  # each length's share of the collocations, by number of words
MIN_COUNT = 11
SAMPLE_TOKENS = 8_000_000  # bounds time and memory
# The published list has 800,000, from billions of words. On a small corpus, that would be every frequent n-gram.
WORDS_PER_COLLOCATION = 200


class Collocation(NamedTuple):
    text: str
    ids: tuple[int, ...]
    occurrences: int
    pmi: float


def find_collocations(
    tokenizer: TokenizerLike, texts: Iterable[str] | Documents, *, size: int | None = None, min_count: int = MIN_COUNT
) -> list[Collocation]:
    """Up to ``size`` sequences of 2 to 5 words with positive PMI, by length and then best first.

    The default size is one for every 200 words. Copies of a document count once. Only 8 million tokens are read:
    the first of ``texts``, or a sample of tokenized documents.
    """
    if isinstance(texts, str) or min_count < 1 or (size is not None and size < 1):
        raise MlxMlmError("find_collocations needs a list of texts, and a size and a min_count of at least 1.")
    tokenizer = as_tokenizer(tokenizer)
    documents = texts if isinstance(texts, Documents) else _tokenized(streamed_texts(texts), tokenizer)
    if not len(documents):
        return []
    ids, bounds, identities, words_left = _words(documents, tokenizer)
    size = size or max(8, len(words_left) // WORDS_PER_COLLOCATION)

    # counts[n][i]: how often the n words from word i occur, or 0 if that is known to be below min_count.
    counts = {1: _counted(identities)[0]}
    totals = {n: max(1, int(np.count_nonzero(words_left >= n))) for n in range(1, max(SHARES) + 1)}
    places, hashes, found = np.arange(len(words_left), dtype=np.int32), identities, []
    for n, share in SHARES.items():
        possible = (words_left[places] >= n) & (counts[n - 1][places] >= min_count)
        possible &= counts[n - 1].take(places + 1, mode="clip") >= min_count
        places = places[possible]
        hashes = mix(hashes[possible], identities[places + n - 1])
        counts[n] = np.zeros(len(words_left), np.int32)
        counts[n][places], firsts = _counted(hashes)
        at = places[firsts]
        at = at[counts[n][at] >= min_count]
        scores = _pmi(at, n, counts, totals)
        best = np.argsort(-scores, kind="stable")[: min(math.ceil(share * size), np.count_nonzero(scores > 0))]
        for word, score in zip(at[best].tolist(), scores[best].tolist(), strict=True):
            phrase = ids[bounds[word] : bounds[word + n]].tolist()
            found.append(
                Collocation(tokenizer.backend.decode(phrase).strip(), tuple(phrase), int(counts[n][word]), score)
            )
    return found[:size]


def _words(documents: Documents, tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """Token ids; where each word starts in them and the last ends; each word's hash; and the words left, up to 5."""
    lexicon, parts, tokens = lexicon_of(tokenizer), [], 0
    for words in sampled_words(documents, lexicon, SAMPLE_TOKENS):
        words_left = np.minimum(words.words_left(), max(SHARES)).astype(np.int8)
        parts.append((words.ids, (words.starts + tokens).astype(np.int32), lexicon.identities(words), words_left))
        tokens += len(words.ids)
    ids, starts, identities, words_left = map(np.concatenate, zip(*parts, strict=True))
    return ids, np.append(starts, np.int32(tokens)), identities, words_left


def _counted(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How often each hash occurs, and the first place of each distinct one."""
    order = np.argsort(hashes)
    firsts = np.flatnonzero(changes(hashes[order]))
    sizes = lengths(firsts, len(hashes)).astype(np.int32)
    counts = np.empty(len(hashes), np.int32)
    counts[order] = np.repeat(sizes, sizes)
    return counts, np.minimum.reduceat(order, firsts)


def _pmi(at: np.ndarray, n: int, counts: dict[int, np.ndarray], totals: dict[int, int]) -> np.ndarray:
    """The minimum, over every way to cut ``n`` words into parts, of log p(whole) - the sum of log p(part)."""

    def log_p(start: int, end: int) -> np.ndarray:
        return np.log(counts[end - start][at + start] / totals[end - start])

    # likeliest[k]: the highest log probability of the first k words, over all ways to cut them.
    likeliest = {0: np.zeros(len(at))}
    for end in range(1, n + 1):
        likeliest[end] = np.max([likeliest[start] + log_p(start, end) for start in range(end == n, end)], axis=0)
    return log_p(0, n) - likeliest[n]


def _tokenized(texts: Iterable[str], tokenizer: Tokenizer) -> Documents:
    batches, ends, tokens = [np.zeros(0, np.int32)], [np.zeros(1, np.int64)], 0
    for ids, batch_ends in tokenize(texts, tokenizer):
        batches.append(ids)
        ends.append(batch_ends + tokens)
        tokens += len(ids)
        if tokens >= SAMPLE_TOKENS:
            break
    ids = np.concatenate(batches)[:SAMPLE_TOKENS]
    bounds = np.unique(np.minimum(np.concatenate([*ends, [tokens]]), len(ids)))
    hashes = [mix(np.arange(end - start) << 32 | ids[start:end]).sum() for start, end in itertools.pairwise(bounds)]
    return Documents((ids,), bounds[:-1], np.diff(bounds), np.array(hashes, np.uint64), np.zeros(len(hashes), int))
