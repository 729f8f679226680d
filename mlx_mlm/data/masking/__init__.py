"""Masking strategies. A new one is a subclass of :class:`Masker`, a line in ``MASKERS`` and a name in STRATEGIES."""

from mlx_mlm.data.masking.masker import Masked, Masker
from mlx_mlm.data.masking.strategies import NgramMasker, PmiMasker, SpanMasker, TermMasker, TokenMasker, WordMasker

MASKERS: dict[str, type[Masker]] = {
    "token": TokenMasker,
    "word": WordMasker,
    "span": SpanMasker,
    "ngram": NgramMasker,
    "pmi": PmiMasker,
    "terms": TermMasker,
}

__all__ = [
    "MASKERS",
    "Masked",
    "Masker",
    "NgramMasker",
    "PmiMasker",
    "SpanMasker",
    "TermMasker",
    "TokenMasker",
    "WordMasker",
]
