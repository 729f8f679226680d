"""Says when much of a model's input is unknown to its vocabulary."""

import logging
from collections.abc import Sequence

import numpy as np

from mlx_mlm.pretrained.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

UNKNOWN_SHARE_TO_WARN = 0.05


class UnknownTokens:
    """Counts the unknown tokens in texts. Other special tokens count as neither known nor unknown."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._unknown_id = tokenizer.unk_id
        self._others = np.array(sorted(tokenizer.special_ids - {tokenizer.unk_id}), int)
        self.unknown = self.tokens = 0

    def add(self, texts: Sequence[Sequence[int] | np.ndarray]) -> None:
        """``texts`` are the ids of each."""
        if texts and self._unknown_id is not None:
            ids = np.concatenate(texts)
            self.unknown += int((ids == self._unknown_id).sum())
            self.tokens += int((self._others.searchsorted(ids) == self._others.searchsorted(ids, "right")).sum())

    def warn(self) -> None:
        if self.unknown > UNKNOWN_SHARE_TO_WARN * self.tokens:
            logger.warning(
                f"Much of this text is outside the model's vocabulary: it reads {self.unknown:,} of {self.tokens:,} "
                "tokens as unknown. A model for its language would do better."
            )
