"""A user's own masker, with its output checked: MLX does not check indices, so a wrong id would train on garbage."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.masking.masker import Masked
from mlx_mlm.data.rows import PADDING, Rows


class CheckedMasker:
    """Calls ``masker(rows, seed, epochs)``, with ``progress`` too if it has a parameter of that name."""

    def __init__(self, masker: Any, vocabulary_size: int) -> None:
        self._name = getattr(masker, "__name__", type(masker).__name__)
        try:
            signature = inspect.signature(masker)
            self._wants_progress = "progress" in signature.parameters
            signature.bind(None, 0, 0, **self._extra(0.0))
        except (TypeError, ValueError):
            raise MlxMlmError(
                f"masker must be a Masker, or a function of (rows, seed, epochs), and {masker!r:.80} is neither. "
                "To name a strategy, use masking=."
            ) from None
        self._masker: Callable[..., Any] = masker
        self._size = vocabulary_size

    def _extra(self, progress: float) -> dict[str, float]:
        return {"progress": progress} if self._wants_progress else {}

    def __call__(self, rows: Rows, seed: int, epochs: np.ndarray, progress: float = 0.0) -> Masked:
        # Copies, since the labels are read from ``rows`` afterwards, and masking in place is a natural thing to write.
        own = Rows(rows.ids.copy(), rows.documents.copy(), rows.keys.copy())
        result = self._masker(own, seed, epochs.copy(), **self._extra(progress))
        pair = (result.ids, result.targets) if isinstance(result, Masked) else result
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise self._error(f"a {type(result).__name__}", "Return Masked(ids, targets)")
        ids, targets = map(np.asarray, pair)
        count, length = rows.ids.shape
        if ids.shape != targets.shape or ids.shape[1:] != (length,) or not len(ids) or len(ids) % count:
            raise self._error(
                f"ids of shape {ids.shape} and targets of shape {targets.shape}",
                f"Give both the shape of the rows, {rows.ids.shape}, or of several copies of them",
            )
        if ids.dtype.kind not in "iu" or targets.dtype != bool:
            raise self._error(f"{ids.dtype} ids and {targets.dtype} targets", "Make them integers and booleans")
        if ids.min() < 0 or ids.max() >= self._size:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise self._error(f"the id {wrong}", f"This tokenizer's ids go from 0 to {self._size - 1}")
        if (targets.reshape(-1, count, length) & (rows.documents == PADDING)).any():
            raise self._error("targets on padding", "Leave out the places where rows.documents is -1")
        return Masked(ids.astype(np.int32), targets)

    def _error(self, what: str, advice: str) -> MlxMlmError:
        return MlxMlmError(f"The masker {self._name} returned {what}. {advice}.")
