"""Predict the masked tokens of a text."""

import functools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.given import listed_texts
from mlx_mlm.data.unknown import UnknownTokens
from mlx_mlm.inference.beam_search import Beam, Row, log_softmax, search_words, shifted
from mlx_mlm.inference.forward import Forward, features, in_numpy, packed
from mlx_mlm.inference.masked_text import MaskedText, Word, check_text, excerpt, windows
from mlx_mlm.inference.settings import FillMaskSettings
from mlx_mlm.inference.span_search import LOGIT_ROWS, GapSearch
from mlx_mlm.models.config import Ability
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, as_masked_lm
from mlx_mlm.pretrained.model_names import located
from mlx_mlm.pretrained.tokenizer import SENTINEL_PATTERN, check_sentinels

log = logging.getLogger(__name__)

MAX_RESULT = 500_000_000  # characters in all the sequences of one text, each of which repeats it


@dataclass(frozen=True)
class Fill:
    """A token for one mask. ``score`` is its probability, and ``sequence`` the text with it in that mask's place."""

    token: str
    token_id: int
    score: float
    sequence: str


@dataclass(frozen=True)
class SearchedFill(Fill):
    """A fill that may be several tokens, of which ``token_id`` is the first.

    Where masks are filled together, ``score`` and ``sequence`` are those of the whole sentence.
    """

    token_ids: list[int] = field(hash=False)


@dataclass(frozen=True)
class FilledText:
    """``masks`` holds the fills of each mask in the order of the text, the likeliest first."""

    text: str
    masks: list[list[Fill]]


def fill_mask(
    texts: str | Iterable[str],
    *,
    model: PathLike | Pretrained = FillMaskSettings.model,
    top_k: int = FillMaskSettings.top_k,
    targets: str | Iterable[str] = FillMaskSettings.target,
    joint: bool = FillMaskSettings.joint,
    max_pieces: int | None = FillMaskSettings.max_pieces,
    beams: int = FillMaskSettings.beams,
    dtype: str = FillMaskSettings.dtype,
    quantize: int | None = FillMaskSettings.quantize,
    revision: str | None = None,
    subfolder: str | None = None,
) -> list[FilledText]:
    """One result for each text, in which ``[MASK]`` or ``<mask>`` marks each token to predict.

    Each mask gets its ``top_k`` likeliest ordinary tokens, or else all ``targets``, while the others stay masked.
    ``max_pieces`` lets a mask become a whole word of several tokens. With ``joint``, a search that keeps ``beams``
    candidates fills the masks from left to right, and the k-th fill of every mask belongs to the k-th best sentence.
    A text that is too long for the model is cut to a window around each mask. ``dtype`` is for matrix products,
    and ``quantize=8`` runs the layers in 8 bits.

    A T5 model fills each mask with any text of up to ``max_pieces`` tokens, and always jointly.
    A BART gives the first token of the text that each mask stands for.
    """
    target = (targets,) if isinstance(targets, str) else tuple(targets)
    settings = FillMaskSettings(
        top_k=top_k, target=target, joint=joint, max_pieces=max_pieces, beams=beams, dtype=dtype, quantize=quantize
    )
    texts = listed_texts(texts)
    for text in (*texts, *settings.target):
        check_text(text)
    pretrained = as_masked_lm(located(model, revision, subfolder), mapped=True)
    refuse_causal(pretrained.config_keys, pretrained.name, "fill masks")
    fills_spans = Ability.FILLS_SPANS in pretrained.config.abilities
    if fills_spans:
        check_sentinels(pretrained.tokenizer, pretrained.name)
    elif not pretrained.fills_masks:
        require(Ability.SCORES_MASKS, pretrained.config.model_type, pretrained.name)
    masked = [MaskedText(text, pretrained.tokenizer, SENTINEL_PATTERN if fills_spans else None) for text in texts]
    _check_sizes(masked, settings, pretrained, _window(pretrained))
    wanted = [[item.targets(mask, settings.target) for mask in range(len(item.positions))] for item in masked]
    unknown = UnknownTokens(pretrained.tokenizer)
    unknown.add([item.ids for item in masked])
    unknown.warn()
    forward = Forward(pretrained, settings.dtype, settings.quantize)
    if fills_spans:
        return _results(masked, _gaps(GapSearch(forward, settings, _window(pretrained)), masked, wanted))
    longest = max((len(word.ids) for masks in wanted for words in masks for word in words), default=settings.max_pieces)
    if (longest or 1) > 1 and Ability.RESTORES_TEXT in pretrained.config.abilities:
        # The search would give each token a mask, and such a model has never seen two masks in a row.
        raise MlxMlmError(
            f"{pretrained.name} scores only the first token of what a mask stands for, so --max-pieces must be 1 and "
            "each --target one token. For fills of any length, use `mlx-mlm generate`."
        )
    if not settings.joint and (longest or 1) == 1:
        return _single_tokens(forward, masked, wanted, settings.top_k)
    predict = functools.partial(_log_probabilities, forward)
    return _results(masked, search_words(masked, wanted, settings, _window(pretrained), predict))


def _gaps(search: GapSearch, masked: list[MaskedText], wanted: list[list[list[Word]]]) -> Iterator[tuple[int, Beam]]:
    """The best fills, each with the number of its text. All texts are checked before any search starts."""
    sources = [search.source(item, targets) for item, targets in zip(masked, wanted, strict=True)]
    for number, job in enumerate(zip(masked, wanted, sources, strict=True)):
        yield from ((number, beam) for beam in search.forward.without_overflow(search.best, *job))


def _window(pretrained: Pretrained) -> int:
    """How many tokens of a text the model sees at once."""
    return pretrained.config.max_length - len(pretrained.tokenizer.prefix) - len(pretrained.tokenizer.suffix)


def _check_sizes(masked: list[MaskedText], settings: FillMaskSettings, pretrained: Pretrained, window: int) -> None:
    count = len(settings.target)
    if settings.joint or not count:
        count = max(count, min(settings.top_k, pretrained.tokenizer.size))
    for item in masked:
        if len(item.text) * len(item.positions) * count > MAX_RESULT:
            raise MlxMlmError(
                f"The fills of {excerpt(item.text)} would take over {MAX_RESULT:,} characters, since each repeats "
                "the text. Split it, or lower --top-k."
            )
    if cut := sum(len(item.ids) > window for item in masked):
        which, limit = "One text is" if cut == 1 else f"{cut} texts are", pretrained.config.max_length
        log.info("%s longer than the model's %d tokens, so each mask sees a window around it.", which, limit)


def _results(masked: list[MaskedText], found: Iterable[tuple[int, Beam]]) -> list[FilledText]:
    """Build the results from beams that come best first, each with the number of its text."""
    results = [FilledText(item.text, [[] for _ in item.positions]) for item in masked]
    for number, beam in found:
        score, sequence = math.exp(beam.score), masked[number].filled(beam.words)
        for mask, word in beam.words.items():
            results[number].masks[mask].append(SearchedFill(word.token, word.ids[0], score, sequence, list(word.ids)))
    return results


def _single_tokens(
    forward: Forward, masked: list[MaskedText], wanted: list[list[list[Word]]], top_k: int
) -> list[FilledText]:
    """Fill each mask with one token. This needs no search: one pass predicts all the masks of a window."""
    pretrained = forward.pretrained
    window, count = _window(pretrained), min(top_k, pretrained.tokenizer.size)
    rows, owners = [], []
    for number, item in enumerate(masked):
        for start, masks in windows(item.ids, item.positions, window).items():
            rows.append(Row(item.ids[start : start + window], [item.positions[mask] - start for mask in masks]))
            owners.append((number, masks))
    results = [FilledText(item.text, [[] for _ in item.positions]) for item in masked]
    for row, position, logits in _logits(forward, rows):
        number, masks = owners[row]
        item, mask, scores = masked[number], masks[position], np.exp(logits)
        scores /= scores.sum()
        words = wanted[number][mask] or [item.word((token_id,)) for token_id in _likeliest(scores, count, pretrained)]
        for word in sorted(words, key=lambda word: (-scores[word.ids[0]], word.ids)):
            fill = Fill(word.token, word.ids[0], float(scores[word.ids[0]]), item.filled({mask: word}))
            results[number].masks[mask].append(fill)
    return results


def _likeliest(scores: np.ndarray, count: int, pretrained: Pretrained) -> list[int]:
    """The ids of the likeliest tokens that are not special. A table is often padded with rows that are not tokens."""
    tokenizer = pretrained.tokenizer
    asked = min(len(scores), count + len(scores) - tokenizer.size + len(tokenizer.special_ids))
    best = np.argpartition(-scores, asked - 1)[:asked]
    ordered = [
        index for index in best[np.lexsort((best, -scores[best]))].tolist() if index not in tokenizer.special_ids
    ]
    return [index for index in ordered if tokenizer.backend.id_to_token(index) is not None][:count]


def _logits(forward: Forward, rows: Sequence[Row]) -> Iterator[tuple[int, int, np.ndarray]]:
    """Yield (row number, mask number, logits) for every mask, in any order. The largest logit is 0."""
    tokenizer = forward.pretrained.tokenizer
    for batch in packed([[*tokenizer.prefix, *row.ids, *tokenizer.suffix] for row in rows], tokenizer.pad_id):
        asked = [(number, position) for number in batch.numbers for position in range(len(rows[number].positions))]
        positions = [np.add(rows[n].positions, start) for n, start in zip(batch.numbers, batch.starts, strict=True)]
        logits = _BatchLogits(forward, *batch.selecting(np.concatenate(positions) + len(tokenizer.prefix)))
        for first in range(0, len(asked), LOGIT_ROWS):
            for (number, position), row in zip(asked[first:], forward.without_overflow(logits, first), strict=False):
                yield number, position, row


class _BatchLogits:
    """The logits at ``slots``, some at a time. The encoder runs once, and again only if its dtype has changed."""

    def __init__(self, forward: Forward, inputs: Inputs, slots: np.ndarray) -> None:
        self.forward, self.inputs, self.slots = forward, inputs, mx.array(slots)
        self.features = forward(features, inputs)

    def __call__(self, first: int) -> np.ndarray:
        if self.features.dtype != self.forward.model.dtype:
            self.features = self.forward(features, self.inputs)
        logits = self.forward.logits(self.features[self.slots[first : first + LOGIT_ROWS]])
        return shifted(in_numpy(logits), self.forward.pretrained.name)


def _log_probabilities(forward: Forward, rows: Sequence[Row]) -> Iterator[tuple[int, np.ndarray]]:
    return ((number, log_softmax(logits)) for number, _, logits in _logits(forward, rows))
