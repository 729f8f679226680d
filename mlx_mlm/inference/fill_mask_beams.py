"""What the searches for fills are made of."""

import bisect
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.fill_mask_settings import MAX_BEAMS, FillMaskSettings
from mlx_mlm.inference.forward import NotFiniteError
from mlx_mlm.inference.masked_text import MaskedText, Word, excerpt
from mlx_mlm.pretrained.tokenizer import Tokenizer

MAX_MASKS = 32  # that are filled together
MAX_WORK = 2_000_000  # tokens that the search of one text may put through the model


class Row(NamedTuple):
    """Tokens without the template's, and the places in them to predict, in order."""

    ids: list[int]
    places: list[int]


class Beam(NamedTuple):
    """A log-probability, the words of the masks that are filled, and the tokens so far of the next one."""

    score: float
    words: dict[int, Word]
    pieces: tuple[int, ...] = ()


class Best:
    """The ``size`` likeliest of the beams that it is offered, best first. Of those with one key, it keeps one."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.beams: list[Beam] = []
        self._keys: list[Hashable] = []

    @property
    def floor(self) -> float:
        """A beam at or below this is of no use, since further tokens only lower its score."""
        return self.beams[-1].score if len(self.beams) == self.size else -math.inf

    def offer(self, beam: Beam, key: Hashable = None) -> None:
        if key is not None and key in self._keys:
            twin = self._keys.index(key)
            if self.beams[twin].score >= beam.score:
                return
            del self.beams[twin], self._keys[twin]
        place = bisect.bisect_right(self.beams, -beam.score, key=lambda kept: -kept.score)
        self.beams.insert(place, beam)
        self._keys.insert(place, key)
        del self.beams[self.size :], self._keys[self.size :]


def candidates(beam: Beam, scores: np.ndarray, allowed: np.ndarray, *rivals: Best) -> Iterator[Beam]:
    """``beam`` with each of the ``allowed`` ids, best first, for as long as every one of ``rivals`` has use for it."""
    totals = beam.score + scores[allowed].astype(np.float64)
    left, chunk = np.arange(len(allowed)), 256
    # Few are ever wanted, so the vocabulary is put in order a chunk at a time.
    while len(left := left[totals[left] > max(best.floor for best in rivals)]):
        order = left[np.argpartition(-totals[left], min(chunk, len(left) - 1))]
        top, left, chunk = order[:chunk], order[chunk:], chunk * 4
        for index in top[np.lexsort((top, -totals[top]))]:
            if totals[index] <= max(best.floor for best in rivals):
                return
            yield Beam(float(totals[index]), beam.words, (*beam.pieces, int(allowed[index])))


def ordinary_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """What a search may write, in the order of the ids."""
    tokens = {index: token for token, index in tokenizer.backend.get_vocab().items()}
    return {index: tokens[index] for index in sorted(tokens.keys() - tokenizer.special_ids)}


def shifted(logits: np.ndarray, model: str) -> np.ndarray:
    """Rows of logits, each less its largest."""
    top = logits.max(axis=1, keepdims=True)
    if not np.isfinite(top).all():
        raise NotFiniteError(f"{model} gives NaN or infinite scores, so its weights are damaged.")
    return logits - top


def normalized(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities, from :func:`shifted` logits."""
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def check_search(
    item: MaskedText, settings: FillMaskSettings, *, together: int, work: int, limit: int = MAX_WORK
) -> None:
    """``together`` masks are filled at once, and at most ``work`` tokens go through the model."""
    if settings.top_k > MAX_BEAMS:
        raise MlxMlmError(f"A search gives at most {MAX_BEAMS:,} fills, and --top-k is {settings.top_k:,}. Lower it.")
    if together > MAX_MASKS:
        raise MlxMlmError(
            f"The text {excerpt(item.text)} has {together:,} masks, and at most {MAX_MASKS} are filled together. "
            "Split it."
        )
    if work > limit:
        remedy = "give fewer targets" if settings.target else "lower --max-pieces"
        raise MlxMlmError(
            f"The search for {excerpt(item.text)} could put {work:,} tokens through the model, and the limit is "
            f"{limit:,}. Shorten the text, {remedy}, or lower --beams and --top-k."
        )
