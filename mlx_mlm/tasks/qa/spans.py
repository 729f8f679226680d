"""From a question and its context to windows, and from the windows' logits to an answer.

Evaluation and ``predict`` both use this file, so the reported scores are those of the answers that a user gets.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.labelled.examples import Piece
from mlx_mlm.inference.settings import length_within
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.qa import QaPredictSettings, QaSettings

CONFIG_KEY = "mlx_mlm_qa"
VERSION = 1
WINDOW, OVERLAP, QUESTION_TOKENS, ANSWER_TOKENS = 384, 128, 64, 30


@dataclass(frozen=True)
class Decoding:
    """The settings that decide an answer. A run stores them in config.json, as defaults for its result."""

    max_seq_length: int
    window_overlap: int
    max_answer_length: int
    abstain: bool
    abstain_threshold: float

    @classmethod
    def of(cls, pretrained: Pretrained, given: QaSettings | QaPredictSettings) -> "Decoding":
        """Each setting as it is ``given``, or else as the model was trained, or else the default."""
        stored, limit = _stored(pretrained), pretrained.config.max_length
        length = length_within(
            given.max_seq_length or min(stored.max_seq_length or WINDOW, pretrained.default_length), limit
        )
        overlap = stored.window_overlap if length == stored.max_seq_length else None
        return cls(
            length,
            _first_set(given.window_overlap, overlap, min(OVERLAP, length // 3)),
            _first_set(given.max_answer_length, stored.max_answer_length, ANSWER_TOKENS),
            _first_set(given.abstain, given.abstain_threshold is not None or bool(stored.abstain)),
            _first_set(given.abstain_threshold, stored.abstain_threshold, 0.0),
        )

    def as_keys(self) -> dict[str, Any]:
        return {CONFIG_KEY: {"version": VERSION, **dataclasses.asdict(self)}}


def _first_set(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _stored(pretrained: Pretrained) -> QaPredictSettings:
    keys = pretrained.config_keys.get(CONFIG_KEY, {"version": VERSION})
    place = f"{CONFIG_KEY} in the config.json of {pretrained.name}"
    if not isinstance(keys, dict) or keys.get("version") != VERSION:
        raise MlxMlmError(f"{place} is not of version {VERSION}. Upgrade mlx-mlm, or remove that key.")
    try:
        return QaPredictSettings.build({field.name: keys.get(field.name) for field in dataclasses.fields(Decoding)})
    except MlxMlmError as error:
        raise MlxMlmError(f"{place} is damaged: {error} Correct or remove that key.") from None


class Context(NamedTuple):
    """A tokenized context. ``starts`` and ``ends`` are each token's characters, without the spaces around them."""

    text: str
    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    def tokens_of(self, start: int, end: int) -> tuple[int, int] | None:
        """The first and last token of these characters, if they have any."""
        inside = np.flatnonzero((self.starts < end) & (self.ends > start) & (self.starts < self.ends))
        return (int(inside[0]), int(inside[-1])) if len(inside) else None


def tokenize_contexts(tokenizer: Tokenizer, texts: Sequence[str]) -> list[Context]:
    """A context that several questions share is tokenized once."""
    known = {}
    for text in dict.fromkeys(texts):
        encoding = tokenizer.backend.encode(text, add_special_tokens=False)
        offsets = encoding.offsets
        starts = np.array([end - len(text[start:end].lstrip()) for start, end in offsets], np.int32)
        ends = np.array([start + len(text[start:end].rstrip()) for start, end in offsets], np.int32)
        known[text] = Context(text, np.array(encoding.ids, np.int32), starts, ends)
    return [known[text] for text in texts]


class Window(NamedTuple):
    """The context's tokens from ``first`` up to ``stop``. In the model's input they begin at ``position``."""

    first: int
    stop: int
    position: int

    @property
    def null(self) -> int:
        """The index of [CLS], which stands for "no answer". It ends an input that begins with the context."""
        return 0 if self.position else -1


class Windows:
    """Makes the model's inputs: the question, then a window of the context, in the tokenizer's template for pairs.

    If [CLS] comes last, so does the question, as XLNet's authors and transformers' examples have it.
    """

    def __init__(self, tokenizer: Tokenizer, decoding: Decoding) -> None:
        self._backend, self._decoding = tokenizer.backend, decoding
        pair = tokenizer.pair_ids
        types = tokenizer.pair_types if tokenizer.conventions.token_types else []
        first, second = (index for index, token in enumerate(pair) if token == tokenizer.mask_id)
        self._before, self._between, self._after = pair[:first], pair[first + 1 : second], pair[second + 1 :]
        self._context_first = tokenizer.cls_last
        # How many tokens before the second text have its token type. None: the template has one type only.
        self._typed_before = second - types.index(1) if 1 in types else None
        self._text_tokens = decoding.max_seq_length - (len(pair) - 2)
        if self._text_tokens < 2:
            raise MlxMlmError(f"A question and a context need at least {len(pair)} tokens. Raise --max-seq-length.")
        self.question_tokens = min(QUESTION_TOKENS, self._text_tokens // 2)
        self.cut_questions = 0

    def __call__(self, question: str, context: Context) -> Iterator[tuple[Piece, Window]]:
        ids = self._backend.encode(question.strip(), add_special_tokens=False).ids
        self.cut_questions += len(ids) > self.question_tokens
        ids = ids[: self.question_tokens]
        size, overlap = self._text_tokens - len(ids), self._decoding.window_overlap
        firsts: Sequence[int] = [0]
        if len(context.ids) > size:
            if overlap >= size:
                raise MlxMlmError(
                    f"A question leaves room for {size} tokens of its context, and windows overlap by {overlap}. "
                    "Lower --window-overlap, or raise --max-seq-length."
                )
            firsts = range(0, len(context.ids) - overlap, size - overlap)
        for first in firsts:
            part = context.ids[first : first + size].tolist()
            one, other = (part, ids) if self._context_first else (ids, part)
            prefix = [*self._before, *one, *self._between]
            second = 0 if self._typed_before is None else len(prefix) - self._typed_before
            piece = Piece(np.array([*prefix, *other, *self._after], np.int32), second)
            yield piece, Window(first, first + len(part), 0 if self._context_first else len(prefix))


class Candidate(NamedTuple):
    """The best answer of one window, in characters of the context. A logit is the sum of the start's and the end's."""

    start: int
    end: int
    logit: float
    probability: float
    null_logit: float  # of [CLS], which stands for "no answer"
    null_probability: float


def best_in_window(logits: np.ndarray, window: Window, context: Context, max_tokens: int) -> Candidate:
    """``logits`` are (tokens of the input, 2). Every span of up to ``max_tokens`` tokens is tried."""
    starts, ends = context.starts[window.first : window.stop], context.ends[window.first : window.stop]
    null = logits[window.null].astype(np.float64)
    own = logits[window.position : window.position + len(starts)].astype(np.float64)
    own[starts >= ends] = -np.inf  # An answer does not start or end with a token that is only a space.
    log_total = float(np.logaddexp.reduce(np.vstack([null, own])).sum())
    null_logit = float(null.sum())
    null_probability = math.exp(null_logit - log_total)
    if not (starts < ends).any():
        return Candidate(0, 0, -math.inf, 0.0, null_logit, null_probability)
    width = min(max_tokens, len(own))
    end_logits = sliding_window_view(np.pad(own[:, 1], (0, width - 1), constant_values=-np.inf), width)
    sums = own[:, :1] + end_logits  # (start, tokens after the start)
    first, more = divmod(int(sums.argmax()), width)
    logit = float(sums[first, more])
    start, end = int(starts[first]), int(ends[first + more])
    return Candidate(start, end, logit, math.exp(logit - log_total), null_logit, null_probability)


def choose_answer(candidates: Sequence[Candidate], decoding: Decoding) -> tuple[int, int, float]:
    """The start, end and probability of the answer over all windows of a context. No answer is from 0 to 0."""
    best = max(candidates, key=lambda each: each.logit)
    least_null = min(candidates, key=lambda each: each.null_logit)
    abstains = decoding.abstain and least_null.null_logit - best.logit > decoding.abstain_threshold
    if abstains or best.start == best.end:
        return 0, 0, least_null.null_probability
    return best.start, best.end, best.probability
