"""Masking: chooses the tokens to predict, and corrupts them."""

from mlx_mlm.data.masking.masker import Masked, Masker
from mlx_mlm.data.masking.strategies import (
    MASKERS,
    NgramMasker,
    PmiMasker,
    SpanMasker,
    TermMasker,
    TokenMasker,
    WordMasker,
)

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
