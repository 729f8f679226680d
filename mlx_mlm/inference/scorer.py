"""Score texts with a masked model: make masked copies of each text, and run every distinct copy once."""

import difflib
import functools
import logging
import math
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.common.progress import progress
from mlx_mlm.data.tokenizing import plain_text_tokenizer
from mlx_mlm.inference.forward import Forward, Packed, features, finite, packed
from mlx_mlm.inference.settings import PSEUDO_LIKELIHOODS, ScoreSettings, length_within
from mlx_mlm.models.config import Ability
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops import device
from mlx_mlm.ops.attention import attention_received
from mlx_mlm.ops.masked_loss import Targets, score_targets
from mlx_mlm.pretrained.families import require
from mlx_mlm.pretrained.generation_kind import refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, as_masked_lm
from mlx_mlm.pretrained.tokenizer import Tokenizer

UNMASKED = ("aul", "aula")
log = logging.getLogger(__name__)


class Text(NamedTuple):
    """A text's token ids without special tokens, the word number of each, and the indices that are scored."""

    text: str
    ids: np.ndarray
    words: np.ndarray
    scored: np.ndarray


class Copy(NamedTuple):
    """A masked copy of a text, with its special tokens. The model must predict ``targets`` at ``positions``."""

    ids: np.ndarray
    positions: np.ndarray
    targets: np.ndarray


_reader = functools.lru_cache(maxsize=2)(plain_text_tokenizer)


def encode(text: str, tokenizer: Tokenizer) -> Text:
    """A typed ``[MASK]`` or ``[SEP]`` is ordinary text, as it is in a corpus."""
    backend, spellings = _reader(tokenizer)
    encoding = backend.encode(unicodedata.normalize("NFC", text), add_special_tokens=False)
    tokens = [
        (piece, word)
        for token, word in zip(encoding.ids, encoding.word_ids, strict=True)
        for piece in spellings.get(token, (token,))
    ]
    ids, words = np.array(tokens, np.int32).reshape(-1, 2).T
    return Text(text, ids, words, np.arange(len(ids)))


def common_tokens(one: Text, other: Text, tokenizer: Tokenizer) -> tuple[Text, Text]:
    """The texts with only their common tokens scored, as CrowS-Pairs aligns them. The order can matter."""
    left, right = ([*tokenizer.prefix, *text.ids.tolist(), *tokenizer.suffix] for text in (one, other))
    blocks = difflib.SequenceMatcher(None, left, right).get_matching_blocks()
    positions = np.array([(a + step, b + step) for a, b, size in blocks for step in range(size)], int).reshape(-1, 2)
    positions -= len(tokenizer.prefix)
    positions = positions[(positions[:, 0] >= 0) & (positions[:, 0] < len(one.ids))]
    return one._replace(scored=positions[:, 0]), other._replace(scored=positions[:, 1])


class Copier:
    """Makes one method's copies, none longer than ``length``."""

    def __init__(self, method: str, tokenizer: Tokenizer, length: int) -> None:
        self.method, self.tokenizer, self.length = method, tokenizer, length
        self._prefix, self._suffix = np.array(tokenizer.prefix, np.int32), np.array(tokenizer.suffix, np.int32)
        self.window = length - len(self._prefix) - len(self._suffix)

    def __call__(self, text: Text) -> Iterator[Copy]:
        """The copies of ``text``. Together, their targets are the scored tokens, in order."""
        return self._unmasked(text) if self.method in UNMASKED else self._masked(text)

    def cost(self, text: Text) -> int:
        """The tokens in all the copies of ``text``."""
        size, specials = len(text.ids), self.length - self.window
        if self.method in UNMASKED:
            return size + specials * -(-size // self.window)
        return len(text.scored) * (min(size, self.window) + specials)

    def _masked(self, text: Text) -> Iterator[Copy]:
        """In a text that is too long, each token is as near the middle of its own window as it can be."""
        for position in text.scored.tolist():
            start = max(0, min(position - self.window // 2, len(text.ids) - self.window))
            ids = text.ids[start : start + self.window].copy()
            ids[position - start] = self.tokenizer.mask_id
            if self.method == "pll-word-l2r":
                rest_of_word = text.words[position : start + self.window] == text.words[position]
                ids[position - start :][rest_of_word] = self.tokenizer.mask_id
            yield self._copy(ids, [position - start], text.ids[position : position + 1])

    def _unmasked(self, text: Text) -> Iterator[Copy]:
        """A text that is too long is split into equal parts."""
        for ids in np.array_split(text.ids, -(-len(text.ids) // self.window)):
            yield self._copy(ids, range(len(ids)), ids)

    def _copy(self, ids: np.ndarray, positions: Sequence[int], targets: np.ndarray) -> Copy:
        return Copy(np.concatenate([self._prefix, ids, self._suffix]), np.add(positions, len(self._prefix)), targets)


POOL_TOKENS = 2**16  # tokens of copies that are collected, to be deduplicated and packed together

# A copy, and the array to which the scores of its targets are written.
Request = tuple[Copy, np.ndarray]


def token_scores(
    forward: Forward, copier: Copier, texts: Iterable[Text], advance: Callable[[float], None]
) -> Iterator[tuple[Text, np.ndarray]]:
    """Yield each text with the score of each scored token. ``advance`` receives progress, in tokens of copies."""
    waiting: list[tuple[Text, np.ndarray]] = []
    pool: list[Request] = []
    size = 0
    with device.working_memory():

        def score_pool() -> Iterator[tuple[Text, np.ndarray]]:
            distinct = _distinct(pool)
            for batch in packed([group[0][0].ids for group in distinct], forward.pretrained.tokenizer.pad_id):
                groups = [distinct[number] for number in batch.numbers]
                forward.without_overflow(_score_batch, forward, batch, groups, copier.method == "aula")
                advance(sum(len(copy.ids) for group in groups for copy, _ in group))
            pool.clear()
            yield from waiting
            waiting.clear()

        for text in texts:
            scores, done = np.empty(len(text.scored)), 0
            for copy in copier(text):
                pool.append((copy, scores[done : done + len(copy.positions)]))
                done += len(copy.positions)
                if (size := size + len(copy.ids)) >= POOL_TOKENS:
                    yield from score_pool()
                    size = 0
            waiting.append((text, scores))
        yield from score_pool()


def _distinct(pool: Sequence[Request]) -> list[list[Request]]:
    """Group the requests that have the same copy."""
    distinct: dict[tuple[bytes, bytes], list[Request]] = {}
    for copy, scores in pool:
        distinct.setdefault((copy.ids.tobytes(), copy.positions.tobytes()), []).append((copy, scores))
    return list(distinct.values())


def _score_batch(forward: Forward, batch: Packed, groups: list[list[Request]], weighted: bool) -> None:
    """Fill in the scores of one batch. ``groups`` holds the requests of each of its sequences."""
    requests = [request for group in groups for request in group]
    positions = np.concatenate(
        [start + copy.positions for start, group in zip(batch.starts, groups, strict=True) for copy, _ in group]
    )
    targets = np.concatenate([copy.targets for copy, _ in requests])
    if weighted:
        outputs = forward(_attended, Inputs.of(batch.ids, batch.documents))
        hidden, weights = (each[mx.array(positions)] for each in outputs)
    else:
        inputs, slots = batch.selecting(positions)
        hidden, weights = forward(features, inputs)[mx.array(slots)], mx.array(1)
    losses, _ = score_targets(hidden, *forward.vocabulary, Targets(mx.array(targets), mx.ones(len(targets))))
    found = finite(0 - losses * weights, forward.pretrained.name, "scores")  # a plain minus would give -0.0
    ends = np.cumsum([len(scores) for _, scores in requests])
    for (_, scores), end in zip(requests, ends, strict=True):
        scores[:] = found[end - len(scores) : end]


def _attended(inputs: Inputs, model: MaskedLM) -> tuple[mx.array, mx.array]:
    """Each token's features, and the attention it receives: a mean over layers, heads and queries."""
    with attention_received() as layers:
        hidden = model.features(inputs)
    return hidden, mx.stack(layers).astype(mx.float32).mean(axis=0) / (inputs.layout.ends - inputs.layout.starts)


@dataclass(frozen=True)
class TokenScore:
    """A token, as the vocabulary spells it, and its contribution to the text's score."""

    token: str
    token_id: int
    score: float


@dataclass(frozen=True)
class ScoredText:
    """``tokens`` counts those that were scored. Only the two ``pll`` methods have a ``pseudo_perplexity``."""

    text: str
    score: float
    tokens: int
    pseudo_perplexity: float | None = None
    token_scores: list[TokenScore] | None = None


def pseudo_perplexity(total: float, tokens: int) -> float:
    return math.exp(min(-total / tokens, 700))  # beyond this it overflows


class Scorer:
    def __init__(self, settings: ScoreSettings, loaded: Pretrained | None) -> None:
        self.settings = settings
        pretrained = as_masked_lm(settings.locate(loaded or settings.model))
        self.tokenizer = pretrained.tokenizer
        require(Ability.SCORES_MASKS, pretrained.config.model_type, pretrained.name)
        refuse_causal(pretrained.config_keys, pretrained.name, "score a masked token")
        length = length_within(settings.max_seq_length, pretrained.config.max_length)
        self.forward = Forward(pretrained, settings.dtype, settings.quantize)
        self.copier = Copier(settings.method, self.tokenizer, length)

    def inspect(self, texts: Iterable[Text]) -> int:
        """Log notices about long texts and unknown tokens, and return how many tokens scoring will compute."""
        cost = long = unknown = 0
        for text in texts:
            cost += self.copier.cost(text)
            long += len(text.ids) > self.copier.window
            unknown += self.tokenizer.unk_id in text.ids
        if long:
            how = "in parts" if self.settings.method in UNMASKED else "through a window around each token"
            log.info("Texts longer than %d tokens, which are scored %s: %s.", self.copier.length, how, f"{long:,}")
        if unknown:
            log.warning("Texts with characters that the model reads, and scores, as unknown: %s.", f"{unknown:,}")
        return cost

    def __call__(self, texts: Iterable[Text], cost: int) -> Iterator[ScoredText]:
        with progress("Scoring", cost) as advance:
            for text, terms in token_scores(self.forward, self.copier, texts, advance):
                yield self._result(text, terms)

    def _result(self, text: Text, terms: np.ndarray) -> ScoredText:
        method, total = self.settings.method, float(terms.sum())
        score = total / len(terms) if method in UNMASKED else total
        if method == "crows":
            score = round(score, 3)
        perplexity = pseudo_perplexity(total, len(terms)) if method in PSEUDO_LIKELIHOODS else None
        tokens = None
        if self.settings.per_token:
            pairs = zip(text.ids[text.scored].tolist(), terms.tolist(), strict=True)
            tokens = [TokenScore(self.tokenizer.backend.id_to_token(i) or "", i, term) for i, term in pairs]
        return ScoredText(text.text, score, len(terms), perplexity, tokens)
