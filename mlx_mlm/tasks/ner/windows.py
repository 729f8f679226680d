"""Tokens to overlapping windows that a model can read."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tokenizers

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.pretrained.tokenizer import Tokenizer

_OVERLAP = 0.25  # the minimum, as a share of a window


class Encoded(NamedTuple):
    """A text's token ids without special tokens, and the index of each word's first token."""

    ids: np.ndarray
    firsts: np.ndarray


class Window(NamedTuple):
    """A part of a text. It tags the ``words`` of that text, which begin at ``places`` in the piece."""

    piece: Piece
    words: slice
    places: np.ndarray


@functools.lru_cache(1)  # The copy takes longer to make than a short text takes to tag.
def with_leading_space(tokenizer: Tokenizer) -> Tokenizer:
    """Make a byte-level tokenizer add a space before each text. Other tokenizers are returned unchanged."""

    def spaced(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: key == "add_prefix_space" or spaced(value) for key, value in part.items()}
        return list(map(spaced, part)) if isinstance(part, list) else part

    stages = repr(tokenizer.backend.pre_tokenizer), repr(tokenizer.backend.post_processor)
    if "ByteLevel" not in stages[0] or "add_prefix_space=False" not in "".join(stages):
        return tokenizer
    described = json.loads(tokenizer.backend.to_str())
    described |= {stage: spaced(described[stage]) for stage in ("pre_tokenizer", "post_processor")}
    return tokenizer.with_backend(tokenizers.Tokenizer.from_str(json.dumps(described)))


def windows(tokenizer: Tokenizer, text: Encoded, length: int) -> Iterator[Window]:
    """Evenly spaced pieces of at most ``length`` tokens. A word belongs to the one whose middle is nearest."""
    prefix = np.array(tokenizer.prefix, np.int32)
    suffix = np.array(tokenizer.suffix, np.int32)
    if (room := length - len(prefix) - len(suffix)) < 1:
        raise MlxMlmError(f"{length} tokens leave no room for a word. Raise --max-seq-length.")
    beyond = max(0, len(text.ids) - room)
    steps = math.ceil(beyond / (room - int(_OVERLAP * room)))
    starts = [beyond * step // max(1, steps) for step in range(steps + 1)]
    cuts = [0, *((one + room + other) // 2 for one, other in itertools.pairwise(starts)), len(text.ids)]
    for start, (first, last) in zip(starts, itertools.pairwise(text.firsts.searchsorted(cuts)), strict=True):
        if first < last:
            piece = Piece(np.concatenate([prefix, text.ids[start : start + room], suffix]))
            yield Window(piece, slice(int(first), int(last)), text.firsts[first:last] - start + len(prefix))
