"""Beam search, with the results of transformers'.

The device chooses the beams that go on, so it never waits. The CPU keeps the finished texts, and says when to stop.
"""

from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.inference.generation.decoding import Decoding
from mlx_mlm.inference.generation.prompts import Output
from mlx_mlm.ops.sampling import highest

DEAD = -1e9  # the score of a beam that must not be continued


class Candidates(NamedTuple):
    """The best ways to add a token to a prompt's beams, best first. The arrays are (prompts, candidates)."""

    scores: mx.array
    parents: mx.array
    tokens: mx.array
    running: mx.array  # (prompts, beams): the candidates that are the next beams


def first_scores(prompts: int, beams: int) -> mx.array:
    """All beams start the same, so only one of them counts."""
    return mx.array(np.tile(np.where(np.arange(beams), DEAD, 0).astype(np.float32), (prompts, 1)))


def best_candidates(scores: mx.array, ends: tuple[int, ...]) -> tuple[Candidates, mx.array]:
    """From the ``scores`` (prompts, beams, vocabulary) of whole texts. Also gives the scores of the next beams."""
    _, beams, size = scores.shape
    # Even if every beam ends in every way, enough candidates go on.
    best, indices = highest(scores.flatten(1), min(size, max(2, 1 + len(ends))) * beams)
    tokens, going_on = indices % size, best
    for end in ends:
        going_on = mx.where(tokens == end, best + DEAD, going_on)
    running = mx.argsort(-going_on, axis=1)[:, :beams]
    return Candidates(best, indices // size, tokens, running), mx.take_along_axis(going_on, running, axis=1)


class _Text(NamedTuple):
    score: float
    ids: list[int]
    finished: bool


class Search:
    """The texts of one prompt. Its ``output`` gets each token once all texts that may still win agree on it."""

    def __init__(self, output: Output, decoding: Decoding, ends: tuple[int, ...], limit: int) -> None:
        self._output, self._decoding, self._ends, self._limit = output, decoding, ends, limit
        self._beams: list[list[int]] = [[] for _ in range(decoding.beams)]
        self._ended: list[_Text] = []  # the best first

    def _normalised(self, score: float, length: int) -> float:
        return float(score / length**self._decoding.length_penalty)

    def add(self, scores: list[float], parents: list[int], tokens: list[int], running: list[int]) -> None:
        """Take a step's row of :class:`Candidates`."""
        output, count, length = self._output, self._decoding.beams, len(self._beams[0]) + 1
        is_last = length == self._limit
        for score, parent, token in zip(scores[:count], parents, tokens, strict=False):
            ends = token in self._ends
            if (ends or is_last) and self._normalised(score, length) > DEAD:
                ids = self._beams[parent] + ([] if ends else [token])
                finished = ends and not (is_last and self._decoding.forced_last is not None)
                self._ended.append(_Text(self._normalised(score, length), ids, finished))
        self._ended = sorted(self._ended, key=lambda text: -text.score)[:count]
        self._beams = [self._beams[parents[rank]] + [tokens[rank]] for rank in running]

        output.done = is_last or self._cannot_improve(scores[running[0]], length)
        if not output.done:
            alive = [beam for beam, rank in zip(self._beams, running, strict=True) if scores[rank] > DEAD / 2]
            best = [text.ids for text in self._ended[:1]]
            for column in zip(*(ids[len(output.ids) :] for ids in [*alive, *best]), strict=False):
                if len(set(column)) > 1:
                    break
                output.ids.append(column[0])
        elif self._ended:
            _, output.ids, output.finished = self._ended[0]

    def _cannot_improve(self, best: float, length: int) -> bool:
        decoding = self._decoding
        if len(self._ended) < decoding.beams:
            return False
        if decoding.early_stopping == "never" and decoding.length_penalty > 0:
            length = self._limit
        return decoding.early_stopping is True or self._normalised(best, length) <= self._ended[-1].score
