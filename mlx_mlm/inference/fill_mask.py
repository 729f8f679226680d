"""Predict the tokens behind the masks of a text."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.fill_mask_settings import FillMaskSettings
from mlx_mlm.inference.masked_text import MaskedText, check_text, excerpt, windows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.ops.linear import linear
from mlx_mlm.pretrained.loading import Pretrained, load_briefly

log = logging.getLogger(__name__)

BATCH_TOKENS = 2048
LOGIT_ROWS = 128  # masks whose logits exist at once
MAX_RESULT = 500_000_000  # characters in all the sequences of one text, each of which repeats it


@dataclass(frozen=True)
class Fill:
    """A token for one mask. ``score`` is its probability, and ``sequence`` the text with it in that mask's place."""

    token: str
    token_id: int
    score: float
    sequence: str


@dataclass(frozen=True)
class FilledText:
    """``masks`` holds the fills of each mask in the order of the text, the likeliest first."""

    text: str
    masks: list[list[Fill]]


class _Row(NamedTuple):
    """A text, or a window of one."""

    text: int
    start: int
    length: int
    masks: list[int]


def fill_mask(
    texts: str | Iterable[str],
    *,
    model: str | os.PathLike[str] | Pretrained = FillMaskSettings.model,
    top_k: int = FillMaskSettings.top_k,
    targets: str | Iterable[str] = FillMaskSettings.target,
) -> list[FilledText]:
    """One result for each text, in which ``[MASK]`` or ``<mask>`` marks each token to predict.

    Each mask gets its ``top_k`` likeliest tokens, or else all of ``targets``, while the other masks stay masked.
    A text that is too long for the model is cut to a window around each mask.
    """
    settings = FillMaskSettings(top_k=top_k, target=(targets,) if isinstance(targets, str) else tuple(targets))
    texts = [texts] if isinstance(texts, str | bytes) else list(texts)
    for text in (*texts, *settings.target):
        check_text(text)
    pretrained = model if isinstance(model, Pretrained) else load_briefly(model)
    masked = [MaskedText(text, pretrained.tokenizer) for text in texts]
    count = len(settings.target) or min(settings.top_k, pretrained.tokenizer.size)
    for item in masked:
        if len(item.text) * len(item.places) * count > MAX_RESULT:
            raise MlxMlmError(
                f"The fills of {excerpt(item.text)} would take over {MAX_RESULT:,} characters, since each repeats "
                "the text. Split it, or lower --top-k."
            )
    wanted = {
        (number, mask): list(dict.fromkeys(item.target_id(mask, target) for target in settings.target))
        for number, item in enumerate(masked)
        for mask in range(len(item.places))
    }

    results = [FilledText(item.text, [[] for _ in item.places]) for item in masked]
    for (number, mask), scores in _probabilities(pretrained, masked):
        ids = wanted[number, mask] or _likeliest(scores, count, pretrained)
        for token_id in sorted(ids, key=lambda token_id: (-scores[token_id], token_id)):
            token, sequence = masked[number].filled(mask, token_id)
            results[number].masks[mask].append(Fill(token, token_id, float(scores[token_id]), sequence))
    return results


def _likeliest(scores: np.ndarray, count: int, pretrained: Pretrained) -> list[int]:
    """A table is often padded to a round size, and its spare rows are no tokens."""
    asked = min(len(scores), count + len(scores) - pretrained.tokenizer.size)
    best = np.argpartition(-scores, asked - 1)[:asked]
    ordered = best[np.lexsort((best, -scores[best]))].tolist()
    return [token_id for token_id in ordered if pretrained.tokenizer.backend.id_to_token(token_id) is not None][:count]


def _batches(pretrained: Pretrained, masked: list[MaskedText]) -> Iterator[list[_Row]]:
    """Rows of like length, the longest first."""
    limit = pretrained.config.max_length
    room = limit - len(pretrained.tokenizer.prefix) - len(pretrained.tokenizer.suffix)
    if cut := sum(len(item.ids) > room for item in masked):
        which = "One text is" if cut == 1 else f"{cut} texts are"
        log.info("%s longer than the model's %d tokens, so each mask sees a window around it.", which, limit)
    rows = [
        _Row(number, start, min(len(item.ids), room), masks)
        for number, item in enumerate(masked)
        for start, masks in windows(item.ids, item.places, room).items()
    ]
    batch: list[_Row] = []
    for row in sorted(rows, key=lambda row: -row.length):
        if batch and (len(batch) + 1) * (batch[0].length + limit - room) > BATCH_TOKENS:
            yield batch
            batch = []
        batch.append(row)
    if batch:
        yield batch


def _probabilities(pretrained: Pretrained, masked: list[MaskedText]) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """For each mask, in any order: the numbers of its text and of itself, and a probability for every id."""
    model, tokenizer = pretrained.model, pretrained.tokenizer
    prefix, suffix = tokenizer.prefix, tokenizer.suffix
    for batch in _batches(pretrained, masked):
        shape = (len(batch), len(prefix) + batch[0].length + len(suffix))
        ids, documents, selected = np.full(shape, tokenizer.pad_id), np.full(shape, -1), np.zeros(shape, bool)
        for index, row in enumerate(batch):
            item = masked[row.text]
            tokens = [*prefix, *item.ids[row.start : row.start + row.length], *suffix]
            ids[index, : len(tokens)], documents[index, : len(tokens)] = tokens, 0
            selected[index, [len(prefix) + item.places[mask] - row.start for mask in row.masks]] = True
        masks = [(row.text, mask) for row in batch for mask in row.masks]
        features = model.features(Inputs.of(ids, documents, selected))
        for first in range(0, len(masks), LOGIT_ROWS):
            logits = np.array(linear(features[first : first + LOGIT_ROWS], *model.vocabulary()).astype(mx.float32))
            top = logits.max(axis=1, keepdims=True)
            if not np.isfinite(top).all():
                raise MlxMlmError(f"{pretrained.name} gives NaN or infinite scores, so its weights are damaged.")
            scores = np.exp(logits - top)
            scores /= scores.sum(axis=1, keepdims=True)
            yield from zip(masks[first : first + LOGIT_ROWS], scores, strict=True)
