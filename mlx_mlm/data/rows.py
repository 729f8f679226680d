"""What packing hands to masking."""

from dataclasses import dataclass

import numpy as np

PADDING = -1


@dataclass(frozen=True)
class Rows:
    """Rows of tokens. Every array is (rows, length)."""

    ids: np.ndarray
    """int32."""
    documents: np.ndarray
    """int32. A run of equal numbers is one piece, which attends only to itself; -1 is padding."""
    keys: np.ndarray
    """uint64. A well-mixed identity of each token in the corpus, the same in whichever batch it comes."""

    def __len__(self) -> int:
        return len(self.ids)
