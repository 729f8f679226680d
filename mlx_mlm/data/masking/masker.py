"""What every masking strategy shares: which tokens may be chosen, and what becomes of the chosen."""

import abc
from dataclasses import dataclass

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.rows import PADDING, Rows
from mlx_mlm.pretrained.tokenizer import Tokenizer

# Each use of a token's noise hashes it with its own number, so that the draws are independent.
QUOTA, _FATE, _REPLACEMENT = range(3)


@dataclass(frozen=True)
class Masked:
    """Corrupted ``ids`` (rows, length) int32, and ``targets`` (rows, length), true where the original is predicted."""

    ids: np.ndarray
    targets: np.ndarray


class Masker(abc.ABC):
    """Chooses ``rate`` of the ordinary tokens as targets.

    Of these, ``mask_share`` become the mask token, ``random_share`` a random ordinary token, and the rest stay.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, rate: float = 0.15, mask_share: float = 0.8, random_share: float = 0.1
    ) -> None:
        if not 0 <= rate <= 1:
            raise MlxMlmError(f"The mask rate must be between 0 and 1, not {rate}.")
        if not (mask_share >= 0 and random_share >= 0 and mask_share + random_share <= 1 + 1e-9):
            raise MlxMlmError(
                f"The mask share ({mask_share}) and the random share ({random_share}) "
                "must each be 0 or more and add up to at most 1."
            )
        self.rate, self.mask_share, self.random_share = rate, mask_share, random_share
        self._mask_id = tokenizer.mask_id
        self._is_ordinary = np.ones(max(tokenizer.size, max(tokenizer.special_ids) + 1), bool)
        self._is_ordinary[list(tokenizer.special_ids)] = False
        self._ordinary = np.flatnonzero(self._is_ordinary)

    def __call__(self, rows: Rows, seed: int, epoch: int | np.ndarray = 0) -> Masked:
        """Mask ``rows``. ``epoch`` is one number, or one for each row. The same arguments give the same result."""
        noise = mix(seed, np.reshape(epoch, (-1, 1)), rows.keys)
        targets = self.choose(rows, self._is_ordinary[rows.ids] & (rows.documents != PADDING), noise)
        noise = noise[targets]
        fate = uniform(mix(_FATE, noise))
        random = self._ordinary[mix(_REPLACEMENT, noise) % np.uint64(len(self._ordinary))]
        unmasked = np.where(fate < self.mask_share + self.random_share, random, rows.ids[targets])
        ids = rows.ids.astype(np.int32)
        ids[targets] = np.where(fate < self.mask_share, self._mask_id, unmasked)
        return Masked(ids, targets)

    @abc.abstractmethod
    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """The targets among ``candidates``, with uint64 ``noise`` as the only randomness. All are (rows, length)."""
