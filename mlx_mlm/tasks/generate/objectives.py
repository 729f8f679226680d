"""The loss of a target given its source, for each way of writing. A pair is laid out as ``generate`` lays it out."""

import abc
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_mlm.data.hashing import mix
from mlx_mlm.data.labelled.examples import Example, Labelled, Piece, Row, Sizes, Taken
from mlx_mlm.data.masking.sampling import choose_tokens
from mlx_mlm.data.packing import PADDING
from mlx_mlm.models.encoder_decoder import EncoderDecoder, Pairs
from mlx_mlm.objectives.base import Batch, Draw, Objective, Pass
from mlx_mlm.objectives.mlm import EVALUATION_SEED, gradients_for, in_slots
from mlx_mlm.objectives.pooling import noise_of, row_inputs
from mlx_mlm.ops.layout import CrossLayout, Selection
from mlx_mlm.ops.masked_loss import Targets, masked_loss
from mlx_mlm.pretrained.generation_kind import CAUSAL, DECODER, DIFFUSION, UNILM
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.diffusion import target_weights
from mlx_mlm.tasks.generate.scoring import Scorer

UNILM_MASK_RATE = 0.7


class Pair(NamedTuple):
    """The ``target`` of an example. A run's fingerprint hashes these names, so they must not change."""

    source_length: int
    reference: str | None = None  # what an evaluation compares the written text with; None if it writes none


class Writing(Objective):
    """A batch has two padded lengths, which grow together so that few graphs are compiled."""

    way: str  # for the console

    def __init__(self, pretrained: Pretrained, data: Labelled, scorer: Scorer, label_smoothing: float = 0.0) -> None:
        super().__init__(pretrained.model)
        self.tokenizer, self.scorer, self.label_smoothing = pretrained.tokenizer, scorer, label_smoothing
        self.weights = {"written": 1.0}
        self._training_sizes, self._held_out_sizes = (
            self.sizes(*_lengths(split.examples)) for split in (data.train, data.valid or data.train)
        )

    @classmethod
    @abc.abstractmethod
    def pieces(cls, source: Piece, target: Piece, tokenizer: Tokenizer, limit: int) -> tuple[Piece, ...]:
        """From two texts with their special tokens. ``limit`` is the most tokens that the model may write."""

    @abc.abstractmethod
    def sizes(self, sources: np.ndarray, targets: np.ndarray) -> tuple[Sizes, Sizes]:
        """What an example adds to each of the two lengths, given the tokens of all sources and targets."""

    @abc.abstractmethod
    def arrays(self, rows: Taken, draw: Draw | None) -> tuple[Any, Targets, int]:
        """The model's inputs, the targets, and the count that their loss is divided by."""

    def features(self, inputs: Any) -> mx.array:
        return self.encoder.features(inputs)

    def capacities(self, rows: Taken, draw: Draw | None, needed: Sequence[int]) -> tuple[int, ...]:
        both = (sizes.capacities(rows.size) for sizes in (self._training_sizes if draw else self._held_out_sizes))
        return next(pair for pair in zip(*both, strict=True) if np.all(np.less_equal(needed, pair)))

    def batch(self, rows: Taken, draw: Draw | None) -> Batch:
        """For an evaluation, the arrays are followed by the examples."""
        inputs, targets, count = self.arrays(rows, draw)
        arrays = (inputs, targets) if draw else (inputs, targets, rows.examples)
        return Batch(arrays, {"written": count}, rows.row.tokens)

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, targets = arrays
        sums = masked_loss(
            self.features(inputs),
            *self.encoder.vocabulary(),
            targets,
            label_smoothing=self.label_smoothing if training else 0.0,
            gradients=gradients_for(self.encoder, training=training),
        )
        return {"written": sums.loss, "correct": sums.correct}

    def tally(self, batches: Iterable[Batch]) -> tuple[dict[str, float], dict[str, int]]:
        """No more texts are written at once than a batch has examples, so that they fit in its memory."""
        scores: list[tuple[float, float]] = []

        def writing_meanwhile() -> Iterator[Batch]:
            waiting: list[tuple[Piece, str]] = []
            size = 0
            for batch in batches:
                *arrays, examples = batch.arrays
                yield batch._replace(arrays=tuple(arrays))
                size = max(size, len(examples))
                waiting += [(_source(each), each.target.reference) for each in examples if each.target.reference]
                if len(waiting) >= size:
                    scores.extend(self.scorer(waiting[:size]))
                    del waiting[:size]
            scores.extend(self.scorer(waiting))

        sums, counts = super().tally(writing_meanwhile())
        sums |= {"exact_match": sum(each[0] for each in scores), "rouge_l": sum(each[1] for each in scores)}
        return sums, counts | {"texts": len(scores)}

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        metrics = {"loss": sums["written"] / counts["written"]}
        if texts := counts.get("texts"):
            metrics |= {name: sums[name] / texts for name in ("rouge_l", "exact_match")}
        return metrics | {"accuracy": sums["correct"] / counts["written"]}


def _lengths(examples: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
    """The tokens of each source, and those that follow it."""
    sources = np.array([each.target.source_length for each in examples], np.int64)
    return sources, np.array([sum(len(piece.ids) for piece in each.pieces) for each in examples], np.int64) - sources


def _source(example: Example) -> Piece:
    return Piece(example.pieces[0].ids[: example.target.source_length])


class DecoderWriting(Writing):
    """T5 and BART. The sources are packed into one row, and the targets into another."""

    way = "with a decoder"
    encoder: EncoderDecoder

    @classmethod
    def pieces(cls, source: Piece, target: Piece, tokenizer: Tokenizer, limit: int) -> tuple[Piece, ...]:
        return source, target

    def sizes(self, sources: np.ndarray, targets: np.ndarray) -> tuple[Sizes, Sizes]:
        return Sizes.of(sources), Sizes.of(targets)

    def arrays(self, rows: Taken, draw: Draw | None) -> tuple[Pairs, Targets, int]:
        model, noise = self.encoder, noise_of(rows, draw)
        lengths = self.capacities(rows, draw, [each.sum() for each in _lengths(rows.examples)])
        owners, sides, noises = rows.row.owners[0, : rows.row.tokens], [], []
        for side, sizes in enumerate(self._training_sizes if draw else self._held_out_sizes):
            pieces = [each.pieces[side] for each in rows.examples]
            row = Row.of(pieces, self.tokenizer.pad_id, lengths[side], min(rows.row.longest, sizes.most))
            own = np.pad(np.flatnonzero(owners % 2 == side), (0, lengths[side] - row.tokens))
            sides.append(row)
            noises.append(None if noise is None else noise[own])
        source, target = sides
        shifted = np.roll(target.ids, 1)
        shifted[0, target.starts] = model.config.start_id
        pairs = Pairs(
            row_inputs(model, source, noises[0]),
            row_inputs(model, target._replace(ids=shifted), noises[1]),
            CrossLayout.of(target.owners, source.owners),
        )
        return pairs, Targets(mx.array(target.ids[0]), in_slots(np.ones(target.tokens), lengths[1])), target.tokens

    def features(self, inputs: Pairs) -> mx.array:
        return self.encoder.decoded(inputs)

    def passes(self, arrays: Any) -> list[Pass]:
        source, target, _ = arrays[0]
        return Pass.of_both_halves(self.encoder, source, target, target.ids.size)


class _Posed(NamedTuple):
    """What an encoder reads and predicts. Each array is (1, length)."""

    ids: np.ndarray
    answers: np.ndarray
    weights: np.ndarray  # 0 where nothing is predicted
    ranks: np.ndarray | None  # of the attention pattern
    count: int  # type: ignore[assignment]


class EncoderWriting(Writing):
    """The target follows its source in one piece. The two lengths are those of the row and of the predictions."""

    @classmethod
    def pieces(cls, source: Piece, target: Piece, tokenizer: Tokenizer, limit: int) -> tuple[Piece, ...]:
        return (Piece(np.concatenate([source.ids, target.ids[len(tokenizer.prefix) :]]), len(source.ids)),)

    def sizes(self, sources: np.ndarray, targets: np.ndarray) -> tuple[Sizes, Sizes]:
        return Sizes.of(sources + targets), self.predictions(Sizes.of(targets))

    def predictions(self, targets: Sizes) -> Sizes:
        """How many of a target's tokens are predicted."""
        return targets

    @abc.abstractmethod
    def posed(self, row: Row, is_target: np.ndarray, noise: np.ndarray) -> _Posed: ...

    def arrays(self, rows: Taken, draw: Draw | None) -> tuple[Any, Targets, int]:
        row = rows.row
        sources, targets = _lengths(rows.examples)
        is_target = np.zeros(row.ids.shape, bool)
        is_target[0, : row.tokens] = np.arange(row.tokens) >= np.repeat(row.starts + sources, sources + targets)
        seeds = (draw.seed, draw.epochs[rows.places, 0]) if draw else (EVALUATION_SEED,)
        posed = self.posed(row, is_target, mix(*seeds, rows.keys)[None])
        chosen = posed.weights > 0
        length, slots = self.capacities(rows, draw, [row.tokens, chosen.sum()])

        def padded(values: np.ndarray, fill: int = 0) -> np.ndarray:
            return np.pad(values[:, : row.tokens], [(0, 0), (0, length - row.tokens)], constant_values=fill)

        ids, owners = padded(posed.ids, self.tokenizer.pad_id), padded(row.owners, PADDING)
        noise = noise_of(rows, draw)
        inputs = row_inputs(
            self.encoder,
            row._replace(ids=ids, types=padded(row.types), owners=owners),
            None if noise is None else padded(noise[None])[0],
        )
        if posed.ranks is not None:
            inputs = inputs._replace(layout=inputs.layout.with_ranks(padded(posed.ranks), padded(posed.ranks)))
        inputs = inputs._replace(selection=Selection.of(padded(chosen), slots, slots))
        return (
            inputs,
            Targets(in_slots(posed.answers[chosen], slots), in_slots(posed.weights[chosen], slots)),
            posed.count,
        )

    def passes(self, arrays: Any) -> list[Pass]:
        """Some batches are nearly all target."""
        return [Pass.of(self.encoder, arrays[0].whole())]


class CausalWriting(EncoderWriting):
    """Each token predicts the next one, and only the target's tokens count. There is one token type."""

    way = "from left to right"

    @classmethod
    def pieces(cls, source: Piece, target: Piece, tokenizer: Tokenizer, limit: int) -> tuple[Piece, ...]:
        return (Piece(super().pieces(source, target, tokenizer, limit)[0].ids),)

    def posed(self, row: Row, is_target: np.ndarray, noise: np.ndarray) -> _Posed:
        weights, places = np.roll(is_target, -1).astype(np.float32), np.arange(row.ids.size)[None]
        return _Posed(row.ids, np.roll(row.ids, -1), weights, places, int(is_target.sum()))


class UniLMWriting(EncoderWriting):
    """Masks in the target are predicted in place. The source sees itself, and the target also its earlier tokens."""

    way = "as a sequence-to-sequence UniLM"

    def predictions(self, targets: Sizes) -> Sizes:
        rounding = 0.5
        return Sizes(UNILM_MASK_RATE * targets.mean, UNILM_MASK_RATE * targets.deviation + rounding, targets.most)

    def posed(self, row: Row, is_target: np.ndarray, noise: np.ndarray) -> _Posed:
        masked = choose_tokens(row.owners, is_target, noise, UNILM_MASK_RATE)
        ids, ranks = np.where(masked, self.tokenizer.mask_id, row.ids), is_target * np.arange(row.ids.size)
        return _Posed(ids, row.ids, masked.astype(np.float32), ranks, int(masked.sum()))


class DiffusionWriting(EncoderWriting):
    """End tokens fill every target up to one length. They are masked like the text, which teaches where it ends."""

    way = "by diffusion"

    @classmethod
    def pieces(cls, source: Piece, target: Piece, tokenizer: Tokenizer, limit: int) -> tuple[Piece, ...]:
        """One more end token closes the piece, and is never masked."""
        (whole,) = super().pieces(source, target, tokenizer, limit)
        spare = len(source.ids) + limit + 1 - len(whole.ids)
        return (whole._replace(ids=np.pad(whole.ids, (0, spare), mode="edge")),)

    def predictions(self, targets: Sizes) -> Sizes:
        return Sizes(targets.most / 2, targets.most / math.sqrt(12), targets.most)

    def posed(self, row: Row, is_target: np.ndarray, noise: np.ndarray) -> _Posed:
        candidates = is_target.copy()
        candidates[0, row.starts + row.lengths - 1] = False
        weights = target_weights(row.owners, candidates, noise)
        ids = np.where(weights > 0, self.tokenizer.mask_id, row.ids)
        return _Posed(ids, row.ids, weights, None, int(candidates.sum()))


WRITINGS: dict[str, type[Writing]] = {
    DECODER: DecoderWriting,
    CAUSAL: CausalWriting,
    UNILM: UniLMWriting,
    DIFFUSION: DiffusionWriting,
}
