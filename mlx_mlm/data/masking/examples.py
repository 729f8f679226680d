"""Texts and plain arrays of ids as rows, for masking outside the trainer."""

import array
from collections.abc import Mapping
from typing import Any

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.hashing import mix
from mlx_mlm.data.rows import PADDING, Rows
from mlx_mlm.pretrained.tokenizer import Tokenizer

_WANTED = "Give a list of texts, of sequences of token ids, or of mappings with input_ids."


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
        raise MlxMlmError(f"There are no examples to mask. {_WANTED}")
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
        raise MlxMlmError(f"An example has the keys {', '.join(map(repr, example))}. {_WANTED}")
    return example["input_ids"]


def _integers(values: Any, dimensions: int) -> np.ndarray:
    found = np.asarray(values)
    if found.ndim != dimensions or found.dtype.kind not in "iu" or not found.size:
        raise MlxMlmError(f"An example is {found.dtype} of shape {found.shape}. {_WANTED}")
    return found
