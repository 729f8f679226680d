"""What packing hands to masking."""

from dataclasses import dataclass
from typing import Any, Protocol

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


class RowSource(Protocol):
    """What training draws its batches from: packed rows of text, or labelled examples."""

    length: int  # of a row, in tokens
    fill: float  # the share that is not padding
    usual: float  # the tokens that are computed for an average row, as a share of those for the heaviest

    def __len__(self) -> int: ...

    def order(self, seed: int, epoch: int) -> np.ndarray:
        """A permutation of the rows."""
        ...

    def heaviest(self, count: int) -> np.ndarray:
        """The indices of ``count`` rows that need as much memory as any."""
        ...

    def take(self, indices: np.ndarray) -> Any:
        """The rows at ``indices``, as the objective wants them. Index -1 gives a row of padding."""
        ...
