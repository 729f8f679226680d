"""PMI masking: collocations are masked whole."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.masking.collocations import Collocation
from mlx_mlm.data.masking.phrases import Phrases, choose_units, covered, encoded
from mlx_mlm.data.masking.sampling import OVERLAP
from mlx_mlm.data.masking.words import WordMasker
from mlx_mlm.data.rows import Rows
from mlx_mlm.data.tokenizer_sources import TokenizerLike


def _settled(starts: np.ndarray, ends: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """The matches that are kept when each, by rank, is taken unless it overlaps one taken before."""
    pairs = [np.zeros((2, 0), np.int64)]
    while len(left := np.flatnonzero(starts[len(pairs) :] < ends[: -len(pairs)])):
        pairs.append(np.stack([left, left + len(pairs)]))
    left, right = np.concatenate(pairs, axis=1)
    better, worse = np.where(ranks[left] <= ranks[right], (left, right), (right, left))
    kept = np.ones(len(starts), bool)
    while len(worse):
        threatened = np.zeros(len(starts), bool)
        threatened[worse] = True
        kept[worse[~threatened[better]]] = False
        undecided = kept[better] & kept[worse]
        better, worse = better[undecided], worse[undecided]
    return kept


class PmiMasker(WordMasker):
    """Chooses units evenly: ``collocations`` where they occur, and words elsewhere. A unit has one fate.

    ``collocations`` come from :func:`find_collocations`, or are texts. One that contains another wins, and other
    overlaps are settled at random. The other options are those of :class:`Masker`.
    """

    def __init__(self, tokenizer: TokenizerLike, collocations: Iterable[Collocation | str], **options: Any) -> None:
        super().__init__(tokenizer, **options)
        if isinstance(collocations, str):
            raise MlxMlmError("The collocations must be a list, of texts or from find_collocations, not one text.")
        listed = list(collocations)
        written = encoded(self.tokenizer, [item for item in listed if isinstance(item, str)])
        self._phrases = Phrases(self.lexicon, [*written, *(item.ids for item in listed if not isinstance(item, str))])

    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        words = self.lexicon.words(rows.ids, rows.documents, candidates)
        starts, ends = self._phrases.matches(words)
        kept = _settled(starts, ends, mix(OVERLAP, noise.ravel()[words.places[words.starts[starts]]]))
        goes_on = covered(starts[kept] + 1, ends[kept], len(words.sizes))
        return choose_units(words, goes_on, words.pieces, noise, np.full(len(goes_on), rate))
