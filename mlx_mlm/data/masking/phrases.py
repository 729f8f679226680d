"""Finding listed phrases among words."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mlx_mlm.data.documents import Documents
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking.lexicon import Lexicon, Words
from mlx_mlm.data.masking.sampling import choose_evenly, lengths
from mlx_mlm.data.splitting import resize
from mlx_mlm.pretrained.tokenizer import Tokenizer

_TOKENS_AT_ONCE = 2**18


def encoded(tokenizer: Tokenizer, phrases: Sequence[str]) -> list[list[int]]:
    """The ids of each phrase as it stands in running text."""
    spaced = [" " + phrase for phrase in phrases]
    return [encoding.ids for encoding in tokenizer.backend.encode_batch_fast(spaced, add_special_tokens=False)]


def sampled_words(documents: Documents, lexicon: Lexicon, tokens: int) -> Iterator[Words]:
    """The words of the distinct documents, a stretch at a time; beyond ``tokens``, of a sample that content decides."""
    documents = documents.select(np.unique(documents.hashes, return_index=True)[1])
    if documents.tokens > tokens:
        documents = resize(documents, tokens)
    ends = np.cumsum(documents.lengths, dtype=np.int64)
    for first in range(0, documents.tokens, _TOKENS_AT_ONCE):
        places = np.arange(first, min(first + _TOKENS_AT_ONCE, documents.tokens))
        which = np.searchsorted(ends, places, side="right")
        ids = documents.gather(documents.starts[which] + documents.lengths[which] - ends[which] + places)
        yield lexicon.words(ids, which, lexicon.ordinary[ids])


class Phrases:
    """A set of sequences of words, from their ids. One with a special or an unknown token is left out."""

    def __init__(self, lexicon: Lexicon, phrases: Sequence[Sequence[int]]) -> None:
        self._lexicon = lexicon
        phrases = [ids for ids in phrases if len(ids) and lexicon.ordinary.take(ids).all()]
        ids = np.fromiter(itertools.chain.from_iterable(phrases), np.int64)
        numbers = np.repeat(np.arange(len(phrases)), np.array([len(phrase) for phrase in phrases], int))
        words = lexicon.words(ids, numbers, np.ones(len(ids), bool))
        identities, room = lexicon.identities(words), words.room()
        # For each number of words: the hashes of the phrases' beginnings, sorted, and which are whole phrases.
        self._levels: list[tuple[np.ndarray, np.ndarray]] = []
        starts = np.flatnonzero(words.fresh)
        hashes = np.zeros(len(starts), np.uint64)
        while len(starts):
            hashes = mix(hashes, identities[starts + len(self._levels)])
            whole = room[starts] == len(self._levels) + 1
            distinct = np.unique(hashes)
            self._levels.append((distinct, np.isin(distinct, hashes[whole])))
            starts, hashes = starts[~whole], hashes[~whole]

    def matches(self, words: Words) -> tuple[np.ndarray, np.ndarray]:
        """The first word of each match and the one after its last, both rising. A match inside another is none."""
        identities, room = self._lexicon.identities(words), words.room()
        starts = np.arange(len(room))
        hashes, ends = np.zeros(len(room), np.uint64), np.zeros(len(room), np.int64)
        for size, (known, whole) in enumerate(self._levels, 1):
            hashes = mix(hashes, identities[starts + size - 1])
            at = np.minimum(np.searchsorted(known, hashes), len(known) - 1)
            found = known[at] == hashes
            ended = starts[found & whole[at]]
            ends[ended] = ended + size
            found &= room[starts] > size
            starts, hashes = starts[found], hashes[found]
            if not len(starts):
                break
        starts = np.flatnonzero(np.diff(np.maximum.accumulate(ends), prepend=0))
        return starts, ends[starts]


def covered(starts: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
    """For each of ``count`` words, whether it lies from a start up to its end."""
    return np.cumsum(np.bincount(starts, minlength=count + 1) - np.bincount(ends, minlength=count + 1))[:count] > 0


def choose_units(
    words: Words, goes_on: np.ndarray, groups: np.ndarray, noise: np.ndarray, rates: np.ndarray
) -> np.ndarray:
    """Number the chosen units over the tokens. A word that ``goes_on`` is of one unit with the word before it."""
    firsts = np.flatnonzero(~goes_on)
    own = noise.ravel()[words.places[words.starts[firsts]]]
    chosen = choose_evenly(groups[firsts], np.add.reduceat(words.sizes, firsts), own, rates[firsts])
    return words.over_tokens(np.repeat(chosen * (firsts + 1), lengths(firsts, len(goes_on))), noise.shape)
