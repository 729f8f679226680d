"""The loop that writes one token at each step: the likeliest, a sampled one, or the best for each beam.

A step is one traced function, from the last tokens to the next. Nothing in it needs the CPU, so a GPU is given each
step before the tokens of the one before are read.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.inference.forward import Forward, finite
from mlx_mlm.inference.generation.beams import Search, best_candidates, first_scores
from mlx_mlm.inference.generation.choosing import FREE, choose, reads_history, within_lengths, without_repeats
from mlx_mlm.inference.generation.decoders import Arrays, decoder_for
from mlx_mlm.inference.generation.prompts import Prompts
from mlx_mlm.ops.compiling import runs_ahead, start
from mlx_mlm.ops.linear import linear

FEW_SEQUENCES = 8  # A step takes about as long for this many as for one.
DROPPED_SHARE = 0.25  # Prompts that are done are dropped once they are this share. That copies the cache.


class State(NamedTuple):
    history: mx.array  # (prompts, width, tokens), with the newest last. It has only that one if no rule reads more.
    scores: mx.array  # (prompts, width), of beams
    decoder: Arrays


class Step(NamedTuple):
    """What the CPU knows of a step beforehand."""

    decoder: Any
    seeds: mx.array
    too_short: mx.array
    forced: mx.array


class Writer:
    def __init__(self, forward: Forward, prompts: Prompts) -> None:
        self.forward, self.prompts, self.decoding = forward, prompts, prompts.decoding
        self.decoder = decoder_for(forward, prompts)
        self._vocabulary = forward.vocabulary
        is_end: np.ndarray = np.isin(np.arange(len(self._vocabulary[0])), prompts.ends)
        self._is_end = mx.array(is_end)
        mx.eval(self._vocabulary)
        forces = prompts.forces_first.any() or self.decoding.forced_last is not None
        self._limits_lengths = bool(forces or prompts.minimums.any())
        self._searches = [
            Search(outputs[0], self.decoding, prompts.ends, limit)
            for outputs, limit in zip(prompts.outputs, prompts.limits.tolist(), strict=True)
            if self.decoding.beams > 1
        ]

    def first_state(self) -> State:
        prompts, width = self.prompts, self.decoding.width
        length = max(map(len, prompts.contexts)) + self.decoder.steps if reads_history(self.decoding) else 1
        history = np.full((len(prompts), width, length), FREE, np.int32)
        for rows, context in zip(history, prompts.contexts, strict=True):
            rows[:, -len(context) :] = context[-length:]
        state = State(mx.array(history), first_scores(len(prompts), width), self.decoder.start())
        start(state)
        return state

    def inputs(self, step: int, active: np.ndarray) -> Step:
        prompts, decoding = self.prompts, self.decoding
        forced = np.full((len(active), 1, 1), FREE, np.int32)
        if step == 0 and decoding.forced_first is not None:
            forced[prompts.forces_first[active]] = decoding.forced_first
        if decoding.forced_last is not None:
            forced[prompts.limits[active] == step + 1] = decoding.forced_last
        return Step(
            self.decoder.inputs(step, active),
            mx.array(mix(step, prompts.streams[active]).astype(np.uint32).reshape(-1)),
            mx.array(step < prompts.minimums[active, None, None]),
            mx.array(forced),
        )

    def _step(self, arrays: tuple[State, Step]) -> tuple[State, Arrays]:
        """The next state; and for the CPU, the sum of the logits and then what was chosen."""
        ((history, scores, inner), step), decoding = arrays, self.decoding
        features, inner = self.decoder.features(inner, history[..., -1], step.decoder)
        logits = linear(features, *self._vocabulary).astype(mx.float32)
        total = logits.sum()
        if decoding.beams > 1:
            logits = logits - mx.logsumexp(logits, axis=1, keepdims=True)
        logits = without_repeats(logits, history.flatten(0, 1), decoding).reshape(*scores.shape, -1)
        if self._limits_lengths:
            logits = within_lengths(logits, self._is_end, step.too_short, step.forced)
        if decoding.beams > 1:
            candidates, scores = best_candidates(logits + scores[..., None], self.prompts.ends)
            parents, tokens = (mx.take_along_axis(each, candidates.running, axis=1) for each in candidates[1:3])
            history = mx.take_along_axis(history, parents[..., None], axis=1)
            inner, chosen = self.decoder.follow(inner, parents, step.decoder), list(candidates)
        else:
            tokens = choose(logits.flatten(0, 1), decoding, step.seeds).reshape(scores.shape)
            chosen = [tokens]
        newest = tokens[..., None]
        history = mx.concatenate([history[..., 1:], newest], axis=2) if reads_history(decoding) else newest
        return State(history, scores, inner), [total, *chosen]

    def _read(self, active: np.ndarray, results: Arrays) -> None:
        """Add a step's tokens to the outputs."""
        prompts = self.prompts
        mx.eval(results)
        finite(results[0], self.forward.pretrained.name, "logits")
        rows: list[Any] = [array.tolist() for array in results[1:]]
        for prompt, *chosen in zip(active.tolist(), *rows, strict=True):
            if self._searches:
                if not prompts.is_done(prompt):
                    self._searches[prompt].add(*chosen)
                continue
            for output, token in zip(prompts.outputs[prompt], chosen[0], strict=True):
                if not output.done:
                    is_last, ends = len(output.ids) + 1 == prompts.limits[prompt], token in prompts.ends
                    output.ids += [] if ends else [token]
                    output.done = bool(ends or is_last)
                    output.finished = ends and not (is_last and self.decoding.forced_last is not None)

    def write(self) -> Iterator[None]:
        """Fill the prompts' outputs. It yields whenever they may have grown."""
        state, active, step = self.first_state(), np.arange(len(self.prompts)), self.forward.repeated(self._step)
        unread: deque[tuple[np.ndarray, Arrays]] = deque()
        for number in range(self.decoder.steps):
            state, results = step((state, self.inputs(number, active)))
            start((state, results))
            unread.append((active, results))
            while len(unread) > (runs_ahead() and number + 1 < self.decoder.steps):
                self._read(*unread.popleft())
                yield
            kept = np.flatnonzero([not self.prompts.is_done(prompt) for prompt in active.tolist()])
            if not len(kept):
                return
            if len(kept) <= (1 - DROPPED_SHARE) * len(active) and state.scores.size > FEW_SEQUENCES:
                index, active = mx.array(kept.astype(np.int32)), active[kept]
                state = State(state.history[index], state.scores[index], self.decoder.keep(state.decoder, index))
                start(state)
                step = self.forward.repeated(self._step)
