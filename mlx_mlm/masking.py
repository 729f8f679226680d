"""The maskers, for any trainer. They need NumPy and a tokenizer, and import neither MLX nor PyTorch."""

from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking import Masked, Masker, NgramMasker, PmiMasker, SpanMasker, TermMasker, TokenMasker, WordMasker
from mlx_mlm.data.masking.phrases import Collocation, find_collocations
from mlx_mlm.data.packing import Rows

__all__ = [
    "Collocation",
    "Masked",
    "Masker",
    "NgramMasker",
    "PmiMasker",
    "Rows",
    "SpanMasker",
    "TermMasker",
    "TokenMasker",
    "WordMasker",
    "find_collocations",
    "mix",
    "uniform",
]
