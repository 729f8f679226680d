"""From logits to tokens, on the device: the rules about repeats and lengths, and sampling."""

import functools
import operator

import mlx.core as mx

from mlx_mlm.inference.generation.decoding import Decoding
from mlx_mlm.ops.sampling import highest, sample_rows

FREE = -1  # no token is forced; or, in a history, no token has come yet


def reads_history(decoding: Decoding) -> bool:
    return bool(decoding.no_repeat_ngram_size) or decoding.repetition_penalty != 1


def without_repeats(scores: mx.array, history: mx.array, decoding: Decoding) -> mx.array:
    """``scores`` is (sequences, vocabulary). ``history`` has each sequence's tokens at the end of its row."""
    if (penalty := decoding.repetition_penalty) != 1:
        seen = mx.where(history == FREE, history[:, -1:], history)
        own = mx.take_along_axis(scores, seen, axis=1)
        scores = mx.put_along_axis(scores, seen, mx.where(own < 0, own * penalty, own / penalty), axis=1)
    size, length = decoding.no_repeat_ngram_size, history.shape[1]
    if not 0 < size <= length:
        return scores
    # A token is banned if it once followed the last size - 1 tokens.
    count, following = length - size + 1, history[:, size - 1 :]
    matches = (history[:, i : i + count] == history[:, count + i : count + i + 1] for i in range(size - 1))
    banned = functools.reduce(operator.and_, matches, following != FREE)
    rows = mx.arange(len(history))[:, None]
    return scores.at[rows, mx.maximum(following, 0)].add(mx.where(banned, -mx.inf, 0.0))


def within_lengths(scores: mx.array, is_end: mx.array, too_short: mx.array, forced: mx.array) -> mx.array:
    """``scores`` is (prompts, sequences, vocabulary). ``too_short`` and the ``forced`` token are (prompts, 1, 1)."""
    only_forced = mx.where(mx.arange(scores.shape[2]) == forced, 0.0, -mx.inf)
    return mx.where(forced == FREE, mx.where(too_short & is_end, -mx.inf, scores), only_forced)


def choose(logits: mx.array, decoding: Decoding, seeds: mx.array) -> mx.array:
    """An int32 token for each row of float32 ``logits``, given a uint32 seed for each."""
    if not decoding.temperature:
        return logits.argmax(axis=1).astype(mx.int32)
    logits = logits / decoding.temperature
    is_cut = bool(decoding.top_k and decoding.top_k < logits.shape[1])
    if is_cut or decoding.top_p < 1:
        kept = highest(logits, decoding.top_k or 0)[0] if is_cut else -mx.sort(-logits, axis=1)
        if decoding.top_p < 1:
            before = mx.cumsum(mx.softmax(kept, axis=1), axis=1, inclusive=False)
            kept = mx.where(before < decoding.top_p, kept, mx.inf)
        logits = mx.where(logits >= kept.min(axis=1, keepdims=True), logits, -mx.inf)
    return sample_rows(logits, seeds)
