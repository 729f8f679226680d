"""Mining a corpus for collocations, by the n-ary pointwise mutual information of Levine and others (2021)."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking.lexicon import lexicon_of
from mlx_mlm.data.masking.phrases import sampled_words
from mlx_mlm.data.masking.sampling import changes, lengths
from mlx_mlm.data.tokenizer_sources import TokenizerLike, as_tokenizer
from mlx_mlm.data.tokenizing import tokenize
from mlx_mlm.pretrained.tokenizer import Tokenizer

SHARES = {2: 0.5, 3: 0.25, 4: 0.125, 5: 0.125}  # of the list, by number of words
MIN_COUNT = 11
SAMPLE_TOKENS = 8_000_000  # bounds time and memory
# The published list has 800,000, from billions of words. On a small corpus so many would admit every frequent n-gram.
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
    documents = texts if isinstance(texts, Documents) else _tokenized(texts, tokenizer)
    if not len(documents):
        return []
    ids, bounds, identities, room = _words(documents, tokenizer)
    size = size or max(8, len(room) // WORDS_PER_COLLOCATION)

    # counts[n][i]: how often the n words from word i occur, if that can be often enough to matter.
    counts = {1: _counted(identities)[0]}
    totals = {n: max(1, int(np.count_nonzero(room >= n))) for n in range(1, max(SHARES) + 1)}
    places, hashes, found = np.arange(len(room), dtype=np.int32), identities, []
    for n, share in SHARES.items():
        possible = (room[places] >= n) & (counts[n - 1][places] >= min_count)
        possible &= counts[n - 1].take(places + 1, mode="clip") >= min_count
        places = places[possible]
        hashes = mix(hashes[possible], identities[places + n - 1])
        counts[n] = np.zeros(len(room), np.int32)
        counts[n][places], firsts = _counted(hashes)
        at = places[firsts]
        at = at[counts[n][at] >= min_count]
        scores = _pmi(at, n, counts, totals)
        best = np.argsort(-scores, kind="stable")[: min(math.ceil(share * size), np.count_nonzero(scores > 0))]
        for word, score in zip(at[best].tolist(), scores[best].tolist(), strict=True):
            own = ids[bounds[word] : bounds[word + n]].tolist()
            found.append(Collocation(tokenizer.backend.decode(own).strip(), tuple(own), int(counts[n][word]), score))
    return found[:size]


def _words(documents: Documents, tokenizer: Tokenizer) -> tuple[np.ndarray, ...]:
    """Token ids; where each word starts in them and the last ends; each word's identity; and its room, up to 5."""
    lexicon, parts, tokens = lexicon_of(tokenizer), [], 0
    for words in sampled_words(documents, lexicon, SAMPLE_TOKENS):
        room = np.minimum(words.room(), max(SHARES)).astype(np.int8)
        parts.append((words.ids, (words.starts + tokens).astype(np.int32), lexicon.identities(words), room))
        tokens += len(words.ids)
    ids, starts, identities, room = map(np.concatenate, zip(*parts, strict=True))
    return ids, np.append(starts, np.int32(tokens)), identities, room


def _counted(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How often each hash occurs, and the first place of each distinct one."""
    order = np.argsort(hashes)
    firsts = np.flatnonzero(changes(hashes[order]))
    sizes = lengths(firsts, len(hashes)).astype(np.int32)
    counts = np.empty(len(hashes), np.int32)
    counts[order] = np.repeat(sizes, sizes)
    return counts, np.minimum.reduceat(order, firsts)


def _pmi(at: np.ndarray, n: int, counts: dict[int, np.ndarray], totals: dict[int, int]) -> np.ndarray:
    """The least, over every way to cut ``n`` words into parts, of log p(whole) - the sum of log p(part)."""

    def log_p(start: int, end: int) -> np.ndarray:
        return np.log(counts[end - start][at + start] / totals[end - start])

    # The likeliest way to make the first so many words, whole or in parts.
    likeliest = {0: np.zeros(len(at))}
    for end in range(1, n + 1):
        likeliest[end] = np.max([likeliest[start] + log_p(start, end) for start in range(end == n, end)], axis=0)
    return log_p(0, n) - likeliest[n]


def _tokenized(texts: Iterable[str], tokenizer: Tokenizer) -> Documents:
    batches, ends, tokens = [np.zeros(0, np.int32)], [np.zeros(1, np.int64)], 0
    for ids, own in tokenize(texts, tokenizer):
        batches.append(ids)
        ends.append(own + tokens)
        tokens += len(ids)
        if tokens >= SAMPLE_TOKENS:
            break
    ids = np.concatenate(batches)[:SAMPLE_TOKENS]
    bounds = np.unique(np.minimum(np.concatenate([*ends, [tokens]]), len(ids)))
    hashes = [mix(np.arange(end - start) << 32 | ids[start:end]).sum() for start, end in itertools.pairwise(bounds)]
    return Documents((ids,), bounds[:-1], np.diff(bounds), np.array(hashes, np.uint64), np.zeros(len(hashes), int))
