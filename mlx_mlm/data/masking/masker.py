"""What every masking strategy shares: which tokens may be chosen, and what replaces the chosen ones."""

import abc
import array
import inspect
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix, uniform
from mlx_mlm.data.masking.lexicon import ordinary_ids
from mlx_mlm.data.masking.sampling import CORRUPTION, REPLACEMENT, SUBSET, changes, choose_tokens
from mlx_mlm.data.options import copies_needed, rate_ends
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.data.tokenizing import TokenizerLike, as_tokenizer
from mlx_mlm.pretrained.tokenizer import Tokenizer

IGNORED = -100  # the label that PyTorch's cross-entropy ignores


@dataclass(frozen=True)
class Masked:
    """Corrupted ``ids`` (rows, length) int32, and ``targets`` (rows, length), true where the original is predicted.

    With several copies there are that many times the rows: all of the first copy, then all of the second.
    """

    ids: np.ndarray
    targets: np.ndarray


class Masker(abc.ABC):
    """Corrupts ``rate`` of the ordinary tokens: a number, or a first and a last such as ``(0.3, 0.15)``.

    Of these, ``mask_share`` become the mask token, ``random_share`` a random ordinary token, and the rest stay.
    All are targets, unless ``predict_rate`` is lower. If it is higher, rows are copied with disjoint masks.
    With ``static_masks``, masks repeat after that many epochs.
    ``tokenizer`` is a model's folder or Hub id, or a tokenizer of mlx-mlm or of transformers.
    """

    spread = 1.0
    """A batch seldom has more targets than mean + spread * sqrt(mean)."""

    def __init__(
        self,
        tokenizer: TokenizerLike,
        *,
        rate: float | str | tuple[float, float] = 0.15,
        mask_share: float = 0.8,
        random_share: float = 0.1,
        predict_rate: float | None = None,
        static_masks: int | None = None,
    ) -> None:
        try:
            self.rates = rate_ends(rate)
        except ValueError as error:
            raise MlxMlmError(f"The mask rate cannot be {rate!r}: {error}.") from None
        if not (mask_share >= 0 and random_share >= 0 and mask_share + random_share <= 1 + 1e-9):
            raise MlxMlmError(
                f"The mask share ({mask_share}) and the random share ({random_share}) "
                "must each be 0 or more and add up to at most 1."
            )
        if static_masks is not None and not (isinstance(static_masks, int) and static_masks >= 1):
            raise MlxMlmError(f"The number of static masks must be a whole number from 1, not {static_masks!r}.")
        self.mask_share, self.random_share = mask_share, random_share
        self.predict_rate, self.static_masks = predict_rate, static_masks
        self.copies = copies_needed(self.rates, predict_rate)
        self.tokenizer = as_tokenizer(tokenizer)
        self._is_ordinary = ordinary_ids(self.tokenizer)
        self._ordinary = np.flatnonzero(self._is_ordinary)

    @property
    def target_rates(self) -> tuple[float, float]:
        """The share of a copy's tokens that are targets, at the start of a run and at its end."""
        return (self.predict_rate / self.copies,) * 2 if self.predict_rate else self.rates

    def rate_at(self, progress: float) -> float:
        """The corruption rate at ``progress`` through a run, from 0 to 1."""
        first, last = self.rates
        return last if progress >= 1 else first + (last - first) * max(0.0, progress)

    def __call__(self, rows: Rows, seed: int, epoch: int | np.ndarray = 0, progress: float = 0.0) -> Masked:
        """Mask ``rows``. ``epoch`` is one number, or one for each row. The same arguments give the same result."""
        epochs = np.reshape(epoch, (-1, 1))
        noise = mix(seed, epochs % min(self.static_masks, 2**31 - 1) if self.static_masks else epochs, rows.keys)
        candidates = self._is_ordinary.take(rows.ids) & (rows.documents != PADDING)
        rate = self.rate_at(progress)
        ids = np.tile(rows.ids.astype(np.int32, copy=False), (self.copies, 1, 1))
        targets = np.zeros(ids.shape, bool)
        for copy in range(self.copies if candidates.any() else 0):
            units = self._checked(self.choose(rows, candidates, noise, min(1.0, (copy + 1) * rate)), rows)
            chosen = units.astype(bool, copy=False) & candidates
            if copy:
                chosen &= ~targets.any(axis=0)
            targets[copy] = chosen
            places = np.flatnonzero(chosen)
            unit_noise = noises = noise.take(places)
            if units.dtype != bool:
                is_start = (changes(units * chosen) | changes(rows.documents)).take(places)
                unit_noise = unit_noise[is_start][np.cumsum(is_start) - 1]
            ids[copy].put(places, self._corrupted(rows.ids.take(places), noises, uniform(mix(CORRUPTION, unit_noise))))
        if self.predict_rate and (share := self.predict_rate / (self.copies * rate)) < 1 - 1e-9:
            targets &= choose_tokens(rows.documents, np.logical_or.reduce(targets), mix(SUBSET, noise), share)
        shape = self.copies * len(rows), rows.ids.shape[1]
        return Masked(ids.reshape(shape), targets.reshape(shape))

    def collate(
        self, examples: Any, *, seed: int | None = None, epoch: int = 0, progress: float = 0.0
    ) -> dict[str, np.ndarray]:
        """Pad and mask ``examples``, giving int64 ``input_ids``, ``attention_mask`` and ``labels`` for transformers.

        An example is a text, a sequence of ids, or a mapping with ``input_ids``; a 2-D array has one in each row.
        With a ``seed`` its mask depends on its ids, ``epoch`` and ``progress`` alone. Without one, it is random.
        """
        rows = rows_of_examples(examples, self.tokenizer, len(self._is_ordinary))
        if seed is None:
            masked = self(rows, secrets.randbits(64), np.arange(len(rows)), progress)
        else:
            masked = self(rows, seed, epoch, progress)
        return {
            "input_ids": masked.ids.astype(np.int64),
            "attention_mask": np.tile(rows.documents != PADDING, (self.copies, 1)).astype(np.int64),
            "labels": np.where(masked.targets, np.tile(rows.ids, (self.copies, 1)), IGNORED).astype(np.int64),
        }

    @abc.abstractmethod
    def choose(self, rows: Rows, candidates: np.ndarray, noise: np.ndarray, rate: float) -> np.ndarray:
        """Choose ``rate`` of the ``candidates``, with uint64 ``noise`` as the only randomness.

        Arrays are (rows, length). Return booleans to have each chosen token masked, randomised or kept independently.
        Or return integers: 0 is not chosen, and adjacent tokens with the same number get the same treatment.
        For disjoint copies, a higher rate must choose every token that a lower rate chose.
        """

    def _checked(self, units: Any, rows: Rows) -> np.ndarray:
        units = np.asarray(units)
        if units.shape != rows.ids.shape or units.dtype.kind not in "biu":
            raise MlxMlmError(
                f"{type(self).__name__}.choose must return booleans or integers of shape {rows.ids.shape}, "
                f"not {units.dtype} of shape {units.shape}."
            )
        return units

    def _corrupted(self, ids: np.ndarray, noise: np.ndarray, draws: np.ndarray) -> np.ndarray:
        random = self._ordinary[mix(REPLACEMENT, noise) % np.uint64(len(self._ordinary))]
        unmasked = np.where(draws < self.mask_share + self.random_share, random, ids)
        return np.where(draws < self.mask_share, self.tokenizer.mask_id, unmasked)


_EXAMPLES_HINT = "Give a list of texts, of sequences of token ids, or of mappings with input_ids."


def rows_of_examples(examples: Any, tokenizer: Tokenizer, size: int) -> Rows:
    """One padded row for each example, whose ids are below ``size``. Its keys depend on its own tokens alone."""
    ids = _padded(examples, tokenizer)
    if ids.min() < 0 or ids.max() >= size:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise MlxMlmError(f"The examples have the id {wrong}, and this tokenizer's ids go from 0 to {size - 1}.")
    real = ids != tokenizer.pad_id
    places = np.cumsum(real, axis=1)
    identities = mix(places << 32 | ids).sum(axis=1, keepdims=True, where=real)
    return Rows(ids.astype(np.int32), real.astype(np.int32) + PADDING, mix(identities + places.astype(np.uint64)))


def _padded(examples: Any, tokenizer: Tokenizer) -> np.ndarray:
    examples = _ids_of(examples)
    if getattr(examples, "ndim", 0) == 2:
        return _integers(examples, 2).astype(np.int64)
    items: list[Any] = [examples] if isinstance(examples, str) else [_ids_of(example) for example in examples]
    if texts := [item for item in items if isinstance(item, str)]:
        encoded = iter(tokenizer.backend.encode_batch_fast(texts))
        items = [next(encoded).ids if isinstance(item, str) else item for item in items]
    if not items:
        raise MlxMlmError(f"There are no examples to mask. {_EXAMPLES_HINT}")
    # The standard library reads a list of integers several times as fast as NumPy does.
    flat, sizes = array.array("q"), []
    for item in items:
        before = len(flat)
        try:
            flat.fromlist(item)
        except (TypeError, OverflowError):
            flat.frombytes(_integers(item, 1).astype(np.int64).tobytes())
        sizes.append(len(flat) - before)
    ids = np.full((len(sizes), max(1, *sizes)), tokenizer.pad_id, np.int64)
    ids[np.arange(ids.shape[1]) < np.array(sizes)[:, None]] = flat
    return ids


def _ids_of(example: Any) -> Any:
    if not isinstance(example, Mapping):
        return example
    if "input_ids" not in example:
        raise MlxMlmError(f"An example has the keys {', '.join(map(repr, example))}. {_EXAMPLES_HINT}")
    return example["input_ids"]


def _integers(values: Any, dimensions: int) -> np.ndarray:
    found = np.asarray(values)
    if found.ndim != dimensions or found.dtype.kind not in "iu" or not found.size:
        raise MlxMlmError(f"An example is {found.dtype} of shape {found.shape}. {_EXAMPLES_HINT}")
    return found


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
        # Pass copies: the masker may change them in place, and the labels are read from ``rows`` afterwards.
        copies = Rows(rows.ids.copy(), rows.documents.copy(), rows.keys.copy())
        result = self._masker(copies, seed, epochs.copy(), **self._extra(progress))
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
