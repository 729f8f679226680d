"""Beam search for an encoder's fills: several masks together, and words of several tokens.

A word of n tokens takes the place of n masks, which are filled from left to right. Its score is the product of their
probabilities. Masks further right are still one token each, since their words are not known yet.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.inference.forward import NotFiniteError
from mlx_mlm.inference.masked_text import SPACE_MARKS, MaskedText, Word, excerpt, window_start
from mlx_mlm.inference.settings import MAX_BEAMS, FillMaskSettings
from mlx_mlm.pretrained.tokenizer import Tokenizer, is_word_character

MAX_MASKS = 32  # the most masks that are filled together
MAX_WORK = 2_000_000  # tokens that the model may compute in the search of one text


class Row(NamedTuple):
    """Token ids without special tokens, and the indices to predict, in order."""

    ids: list[int]
    positions: list[int]


class Beam(NamedTuple):
    """A log-probability, the words of the masks that are filled, and the tokens so far of the next one."""

    score: float
    words: dict[int, Word]
    pieces: tuple[int, ...] = ()


class TopBeams:
    """Keeps the ``size`` likeliest beams, best first. If beams have the same key, only the best is kept."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.beams: list[Beam] = []
        self._keys: list[Hashable] = []

    @property
    def threshold(self) -> float:
        """The score that a beam must exceed. Further tokens only lower a beam's score."""
        return self.beams[-1].score if len(self.beams) == self.size else -math.inf

    def add(self, beam: Beam, key: Hashable = None) -> None:
        if key is not None and key in self._keys:
            duplicate = self._keys.index(key)
            if self.beams[duplicate].score >= beam.score:
                return
            del self.beams[duplicate], self._keys[duplicate]
        position = bisect.bisect_right(self.beams, -beam.score, key=lambda kept: -kept.score)
        self.beams.insert(position, beam)
        self._keys.insert(position, key)
        del self.beams[self.size :], self._keys[self.size :]


def candidates(beam: Beam, scores: np.ndarray, allowed: np.ndarray, *rankings: TopBeams) -> Iterator[Beam]:
    """``beam`` extended by each ``allowed`` id, best first, while it beats the threshold of all ``rankings``."""
    totals = beam.score + scores[allowed].astype(np.float64)
    left, chunk = np.arange(len(allowed)), 256
    # Few candidates are needed, so the vocabulary is sorted one chunk at a time.
    while len(left := left[totals[left] > max(best.threshold for best in rankings)]):
        order = left[np.argpartition(-totals[left], min(chunk, len(left) - 1))]
        top, left, chunk = order[:chunk], order[chunk:], chunk * 4
        for index in top[np.lexsort((top, -totals[top]))]:
            if totals[index] <= max(best.threshold for best in rankings):
                return
            yield Beam(float(totals[index]), beam.words, (*beam.pieces, int(allowed[index])))


def ordinary_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    """The tokens that a search may produce, in the order of their ids."""
    tokens = {index: token for token, index in tokenizer.backend.get_vocab().items()}
    return {index: tokens[index] for index in sorted(tokens.keys() - tokenizer.special_ids)}


def shifted(logits: np.ndarray, model: str) -> np.ndarray:
    """Subtract its maximum from each row of logits."""
    top = logits.max(axis=1, keepdims=True)
    if not np.isfinite(top).all():
        raise NotFiniteError(f"{model} gives NaN or infinite scores, so its weights are damaged.")
    return logits - top


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Log-probabilities, from :func:`shifted` logits."""
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


def check_search(
    item: MaskedText, settings: FillMaskSettings, *, together: int, work: int, limit: int = MAX_WORK
) -> None:
    """Refuse a search that is too large. It fills ``together`` masks at once, and computes ``work`` tokens."""
    if settings.top_k > MAX_BEAMS:
        raise MlxMlmError(f"A search gives at most {MAX_BEAMS:,} fills, and --top-k is {settings.top_k:,}. Lower it.")
    if together > MAX_MASKS:
        raise MlxMlmError(
            f"The text {excerpt(item.text)} has {together:,} masks, and at most {MAX_MASKS} are filled together. "
            "Split it."
        )
    if work > limit:
        remedy = "give fewer targets" if settings.target else "lower --max-pieces"
        raise MlxMlmError(
            f"The search for {excerpt(item.text)} could put {work:,} tokens through the model, and the limit is "
            f"{limit:,}. Shorten the text, {remedy}, or lower --beams and --top-k."
        )


SEARCHES = 32  # searches that share their forward passes

# Yields the number of each row, in any order, with the log-probability of every id at its only position.
Predict = Callable[[Sequence[Row]], Iterator[tuple[int, np.ndarray]]]


def search_words(
    masked: list[MaskedText], wanted: list[list[list[Word]]], settings: FillMaskSettings, window: int, predict: Predict
) -> Iterator[tuple[int, Beam]]:
    """The best fills, each with the number of its text. ``wanted`` holds the targets of each mask of each text."""
    for item, targets in zip(masked, wanted, strict=True):
        _check(item, targets, settings, window)
    searches = (
        (number, _Search(item, masks, wanted[number], settings, window))
        for number, item in enumerate(masked)
        for every in [list(range(len(item.positions)))]
        for masks in ([every] if settings.joint else [[mask] for mask in every])
    )
    while group := list(itertools.islice(searches, SEARCHES)):
        while steps := [(search, step) for _, search in group for step in search.steps]:
            for index, scores in predict([search.row(step) for search, step in steps]):
                search, step = steps[index]
                search.extend(step, scores)
            for _, search in group:
                search.advance()
        yield from ((number, beam) for number, search in group for beam in search.done.beams)


def _check(item: MaskedText, targets: list[list[Word]], settings: FillMaskSettings, window: int) -> None:
    sizes = [[len(word.ids) for word in words] or range(1, (settings.max_pieces or 1) + 1) for words in targets]
    longest = [max(own) for own in sizes]
    if max(longest) > window:
        raise MlxMlmError(
            f"A fill for {excerpt(item.text)} could be {max(longest)} tokens, and the model reads only {window}. "
            "Shorten the targets, or lower --max-pieces."
        )
    rows = 0
    for mask, own in enumerate(sizes):
        parents = settings.width if settings.joint and mask else 1
        rows += parents * sum(own) if settings.target else parents * len(own) + settings.width * (sum(own) - len(own))
    length = min(window, len(item.ids) + (sum(longest) if settings.joint else max(longest)))
    check_search(item, settings, together=len(sizes) if settings.joint else 1, work=rows * length)


class _Step(NamedTuple):
    """A beam that needs the next token of a word of ``size`` tokens. ``targets`` are those that it can still match."""

    beam: Beam
    size: int
    targets: list[Word]


class _Search:
    """Fills ``masks`` of one text. Give :meth:`extend` the scores for each of ``steps``, then :meth:`advance`."""

    def __init__(
        self, item: MaskedText, masks: list[int], targets: list[list[Word]], settings: FillMaskSettings, window: int
    ) -> None:
        self.item, self.masks, self.targets, self.settings, self.window = item, masks, targets, settings, window
        self.max_pieces = settings.max_pieces or 1
        self._is_word = functools.cache(self._check_word)
        self._start_mask([Beam(0.0, {})])

    def _start_mask(self, parents: list[Beam]) -> None:
        """Start on the next mask."""
        self.mask, *self.masks = self.masks
        self.done = TopBeams(self.settings.width if self.masks else self.settings.count)
        # Each word length has a separate set of beams: a short word's first piece is far likelier than a long one's.
        self._growing: dict[int, TopBeams] = {}
        self._forced: list[_Step] = []
        by_size = _grouped(self.targets[self.mask], lambda word: len(word.ids))
        by_size = by_size or {size: [] for size in range(1, self.max_pieces + 1)}
        self.steps = [_Step(parent, size, words) for parent in parents for size, words in by_size.items()]

    def row(self, step: _Step) -> Row:
        item, (_, words, pieces) = self.item, step.beam
        position = item.positions[self.mask]
        # Only what a window can reach is copied, since the text may be very long.
        before, start = [], max(0, position - self.window)
        for mask, word in words.items():
            if item.positions[mask] >= start:
                before += [*item.ids[start : item.positions[mask]], *word.ids]
                start = item.positions[mask] + 1
        before += item.ids[start:position]
        masks_left = [item.tokenizer.mask_id] * (step.size - len(pieces))
        ids = [*before, *pieces, *masks_left, *item.ids[position + 1 : position + 1 + self.window]]
        start = window_start(len(before), len(before) + step.size - 1, len(ids), self.window)
        return Row(ids[start : start + self.window], [len(before) + len(pieces) - start])

    def extend(self, step: _Step, scores: np.ndarray) -> None:
        beam, last = step.beam, len(step.beam.pieces) + 1 == step.size
        if step.targets:
            for piece, words in _grouped(step.targets, lambda word: word.ids[len(beam.pieces)]).items():
                longer = Beam(beam.score + float(scores[piece]), beam.words, (*beam.pieces, piece))
                if last:
                    self._finish(longer, words[0])
                else:
                    self._forced.append(_Step(longer, step.size, words))
            return
        best = self.done if last else self._growing.setdefault(step.size, TopBeams(self.settings.width))
        everything, starts, continuations = _pieces(self.item.tokenizer)
        if beam.pieces:
            allowed = continuations
        else:
            allowed = starts if self.max_pieces > 1 and self.item.spaced(self.mask) else everything
        for longer in candidates(beam, scores, allowed, best, self.done):
            if self.max_pieces > 1 and not self._is_word(self.mask, longer.pieces, last):
                continue
            if last:
                self._finish(longer, self.item.word(longer.pieces))
            else:
                best.add(longer)

    def _finish(self, beam: Beam, word: Word) -> None:
        self.done.add(Beam(beam.score, beam.words | {self.mask: word}))

    def advance(self) -> None:
        grown = [_Step(beam, size, []) for size, best in self._growing.items() for beam in best.beams]
        self.steps = [step for step in grown + self._forced if step.beam.score > self.done.threshold]
        self._growing, self._forced = {}, []
        if not self.steps and self.masks:
            self._start_mask(self.done.beams)

    def _check_word(self, mask: int, pieces: tuple[int, ...], whole: bool) -> bool:
        """Whether the tokens are letters and digits, split as the tokenizer would split them. This avoids duplicates.

        Every prefix of such a word passes too, as does one that ends in a lone space or an unfinished character.
        """
        text = self.item.word(pieces).text
        letters = text if whole else text.rstrip(" \ufffd")
        if not all(map(is_word_character, letters)):
            return False
        return letters != text or self.item.pieces(mask, text) == pieces


def _grouped(words: list[Word], key: Callable[[Word], int]) -> dict[int, list[Word]]:
    return {value: list(group) for value, group in itertools.groupby(sorted(words, key=key), key)}


@functools.lru_cache(maxsize=1)
def _pieces(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids of all ordinary tokens, of those that can follow a space, and of those that continue a word."""
    tokens = ordinary_tokens(tokenizer)
    ids = np.array(list(tokens))
    marked = np.array([token.startswith(tokenizer.subword_prefix or SPACE_MARKS) for token in tokens.values()])
    added = np.isin(ids, list(tokenizer.backend.get_added_tokens_decoder()))
    continues = (marked if tokenizer.subword_prefix else ~marked) & ~added
    return ids, ids[~continues], ids[continues]
