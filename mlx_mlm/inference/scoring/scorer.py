"""A model and a method, ready to score texts."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mlx_mlm.common.progress import progress
from mlx_mlm.inference.evaluation_settings import length_within
from mlx_mlm.inference.forward import Forward
from mlx_mlm.inference.scoring.copies import UNMASKED, Copier, Text
from mlx_mlm.inference.scoring.packed import token_scores
from mlx_mlm.inference.scoring.settings import PSEUDO_LIKELIHOODS, ScoreSettings
from mlx_mlm.models.config import Ability
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.loading import Pretrained, load

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenScore:
    """A token, as the vocabulary spells it, and its term of a text's score."""

    token: str
    token_id: int
    score: float


@dataclass(frozen=True)
class ScoredText:
    """``tokens`` counts those that were scored. Only the two ``pll`` methods have a ``pseudo_perplexity``."""

    text: str
    score: float
    tokens: int
    pseudo_perplexity: float | None = None
    token_scores: list[TokenScore] | None = None


def pseudo_perplexity(total: float, tokens: int) -> float:
    return math.exp(min(-total / tokens, 700))  # beyond this it is no float


class Scorer:
    def __init__(self, settings: ScoreSettings, loaded: Pretrained | None) -> None:
        self.settings = settings
        pretrained = loaded or load(settings.model)
        self.tokenizer = pretrained.tokenizer
        require(Ability.SCORES_MASKS, pretrained.config.model_type, pretrained.name)
        length = length_within(settings.max_seq_length, pretrained.config.max_length)
        self.forward = Forward(pretrained, settings.dtype)
        self.copier = Copier(settings.method, self.tokenizer, length)

    def survey(self, texts: Iterable[Text]) -> int:
        """Tell the user what may surprise them in ``texts``, and return the cost of scoring them."""
        cost = long = unknown = 0
        for text in texts:
            cost += self.copier.cost(text)
            long += len(text.ids) > self.copier.room
            unknown += self.tokenizer.unk_id in text.ids
        if long:
            how = "in parts" if self.settings.method in UNMASKED else "through a window around each token"
            log.info("Texts longer than %d tokens, which are scored %s: %s.", self.copier.length, how, f"{long:,}")
        if unknown:
            log.warning("Texts with characters that the model reads, and scores, as unknown: %s.", f"{unknown:,}")
        return cost

    def __call__(self, texts: Iterable[Text], cost: int) -> Iterator[ScoredText]:
        with progress("Scoring", cost) as advance:
            for text, terms in token_scores(self.forward, self.copier, texts, advance):
                yield self._result(text, terms)

    def _result(self, text: Text, terms: np.ndarray) -> ScoredText:
        method, total = self.settings.method, float(terms.sum())
        score = total / len(terms) if method in UNMASKED else round(total, 3) if method == "crows" else total
        perplexity = pseudo_perplexity(total, len(terms)) if method in PSEUDO_LIKELIHOODS else None
        tokens = None
        if self.settings.per_token:
            pairs = zip(text.ids[text.scored].tolist(), terms.tolist(), strict=True)
            tokens = [TokenScore(self.tokenizer.backend.id_to_token(i) or "", i, term) for i, term in pairs]
        return ScoredText(text.text, score, len(terms), perplexity, tokens)
