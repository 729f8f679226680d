"""Masking strategies. A new one is a subclass of :class:`Masker` in a file of its own, and a line in ``MASKERS``."""

from mlx_mlm.data.masking.masker import Masked, Masker
from mlx_mlm.data.masking.tokens import TokenMasker

MASKERS: dict[str, type[Masker]] = {
    "token": TokenMasker,
}

__all__ = ["MASKERS", "Masked", "Masker", "TokenMasker"]
