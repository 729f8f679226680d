"""ExLM (Zheng et al. 2025): each mask becomes several states, and the hidden tokens are aligned to a graph of them."""

import dataclasses
import math
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.data.corpus import Corpus
from mlx_mlm.data.masking import Masked, TokenMasker
from mlx_mlm.data.masking.sampling import changes
from mlx_mlm.data.packing import PADDING, Rows
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import Linear, MaskedLM, initialize
from mlx_mlm.objectives.base import Batch, Draw, Pass
from mlx_mlm.objectives.mlm import (
    EVALUATION_RATE,
    EVALUATION_SEED,
    MaskedLanguageModelling,
    coarse,
    gradients_for,
    repeat_tokens,
)
from mlx_mlm.ops.alignment import Graphs, alignment_losses
from mlx_mlm.ops.gather import gather
from mlx_mlm.ops.gradients import custom_function
from mlx_mlm.ops.layout import Selection
from mlx_mlm.ops.masked_loss import Targets, masked_loss, score_targets
from mlx_mlm.ops.vocabulary_loss import or_zeros
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.tokenizer import Tokenizer
from mlx_mlm.tasks.mlm import MaskedLMTask
from mlx_mlm.tasks.train_settings import TrainSettings

# Subtracted from a transition's score for each mask that it skips. Without it, the likeliest paths jump to a
# document's last nodes, whose states have no information about the tokens that they must predict.
SKIP_PENALTY = 2.0


class Lattice(NamedTuple):
    """A document's targets are its first token, its hidden ones and its last. Its nodes are their states."""

    graphs: Graphs
    ids: mx.array  # (rows, targets)
    shares: mx.array  # (rows, targets): one over the number of targets in the document
    homes: mx.array  # (rows, nodes): the target at whose position each node is
    own: Targets  # the token at each node's position, for each slot of the selection


class Transitions(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.query, self.key = (Linear(width, width, bias=False, std=config.initializer_range) for _ in range(2))

    def __call__(self, states: mx.array, grid: mx.array, homes: mx.array) -> mx.array:
        """Scores (rows, nodes, nodes), from ``states`` in slots and the ``grid`` of each node's slot."""
        q, k = (_by_row(layer(states), grid) for layer in (self.query, self.key))
        skipped = mx.abs(homes[:, None] - homes[:, :, None] - 1)
        return (q * states.shape[1] ** -0.5) @ k.swapaxes(1, 2) - SKIP_PENALTY * skipped


def _by_row(table: mx.array, index: mx.array) -> mx.array:
    return gather(table, index.reshape(-1)).astype(mx.float32).reshape(*index.shape, -1)


def _left_aligned(values: np.ndarray, chosen: np.ndarray, width: int, fill: int = 0) -> np.ndarray:
    """(rows, width): each row's ``chosen`` values, and then ``fill``."""
    result = np.full((len(chosen), width), fill, values.dtype)
    result[np.arange(width) < chosen.sum(axis=1)[:, None]] = values[chosen]
    return result


def _grown_size(needed: int, size: int, growth: float, limit: int) -> int:
    """``size``, grown by ``growth`` until it holds what is ``needed``, so that few graphs are compiled."""
    while size < needed:
        size = math.ceil(size * growth)
    return min(size, limit)


class ExLM(MaskedLanguageModelling):
    """Evaluation always hides 15% of the tokens. It also measures the model as it is exported, as ``eval`` does."""

    extras: Transitions

    def __init__(self, model: MaskedLM, tokenizer: Tokenizer, *, states: int, seed: int = 0, **masking: Any) -> None:
        super().__init__(model, tokenizer, extras=Transitions(model.config), **masking)
        initialize(self.extras, seed + 2)
        self.states = states
        self.weights = {"alignment": 1.0}
        self.alignment_masker = TokenMasker(tokenizer, rate=EVALUATION_RATE, mask_share=1, random_share=0)

    def batch(self, rows: Rows, draw: Draw | None) -> Batch:
        masked = self.alignment_masker(rows, EVALUATION_SEED) if draw is None else self.mask(rows, draw)
        inputs, lattice, documents = self.expanded(rows, masked, draw)
        counts = {"alignment": documents, "mlm": int(masked.targets.sum())}
        plain = self.in_slots(rows, self.mask(rows, None), None) if draw is None else None
        return Batch((inputs, lattice, plain), counts, int((rows.documents != PADDING).sum()))

    def expanded(self, rows: Rows, masked: Masked, draw: Draw | None) -> tuple[Inputs, Lattice, int]:
        """Longer rows that select the nodes, their lattice, and how many documents have anything hidden."""
        count, length = shape = masked.ids.shape
        is_start = changes(np.resize(rows.documents, shape))
        numbers = (np.cumsum(is_start, dtype=np.int32) - 1).reshape(shape)
        has_targets = np.bincount(numbers[masked.targets], minlength=is_start.sum()) > 0
        # Every path goes through a document's two ends, so each has one state.
        ends = (is_start | np.roll(is_start, -1)) & has_targets[numbers]
        inner = masked.targets & ~ends
        wanted = masked.targets | ends

        # A schedule of rates already needs three sizes, so the other dimensions get fewer, to limit the graphs.
        rate = EVALUATION_RATE if draw is None else self.rate
        low = np.min(rate)
        high = np.max(rate)
        least = low + (high - low) / 3
        masks = _grown_size(
            inner.sum(axis=1).max(), math.ceil(least * length) + 1, max(1.25, (high / least) ** 0.5), length
        )
        anchors = _grown_size(ends.sum(axis=1).max(), max(8, length // 8 * (low < high)), 4, length)
        longer = length + (self.states - 1) * masks
        width = min(longer, self.states * masks + anchors)
        steps = min(length, masks + anchors)
        inputs, sources = repeat_tokens(
            rows, masked, np.where(inner, self.states, 1), longer, draw, max_repeats=self.states
        )
        if low < high:
            inputs = inputs._replace(layout=coarse(inputs.layout)[0])
        nodes = (sources != PADDING) & wanted.take(sources)

        def of_nodes(values: np.ndarray, fill: int = 0) -> mx.array:
            return mx.array(_left_aligned(values.take(sources), nodes, width, fill))

        def of_targets(values: np.ndarray, fill: int = 0) -> mx.array:
            return mx.array(_left_aligned(values, wanted, steps, fill))

        ids = np.resize(rows.ids, shape)
        sizes = np.bincount(numbers[wanted], minlength=len(has_targets))[numbers]
        own = np.zeros(count * width, np.int32)
        own[: nodes.sum()] = ids.take(sources[nodes])
        lattice = Lattice(
            Graphs(of_nodes(numbers, PADDING), of_targets(numbers, PADDING)),
            of_targets(ids),
            of_targets((1 / np.maximum(sizes, 1)).astype(np.float32)),
            of_nodes(np.cumsum(wanted, axis=1, dtype=np.int32) - 1),
            Targets(mx.array(own), mx.array((np.arange(len(own)) < nodes.sum()).astype(np.float32))),
        )
        return inputs._replace(selection=Selection.of(nodes, len(own), width)), lattice, int(has_targets.sum())

    def own_losses(self, features: mx.array, own: Targets) -> mx.array:
        """(slots,): each node's cross-entropy, with no logits kept.

        A node's weight is known only after the alignment, so the fused loss runs in the backward pass, with
        the cotangents as its weights.
        """
        model = self.encoder
        gradients = gradients_for(model, training=True)
        matrix, bias = model.vocabulary()

        @custom_function
        def forward(features: mx.array, matrix: mx.array, bias: mx.array) -> mx.array:
            return score_targets(features, matrix, bias, own)[0]

        @forward.vjp
        def _(primals: Any, cotangent: mx.array, _output: mx.array) -> list[mx.array]:
            weighted = Targets(own.ids, cotangent * own.weights)
            return mx.vjp(
                lambda x, matrix, bias: masked_loss(x, matrix, bias, weighted, gradients=gradients).loss,
                list(primals),
                [mx.array(1.0)],
            )[1]

        return forward(features, matrix, or_zeros(bias, matrix))

    def emissions(self, states: mx.array, grid: mx.array, lattice: Lattice) -> mx.array:
        """Log-probabilities (rows, targets, nodes), as that of the node's own token plus a difference of two logits."""
        model = self.encoder
        features = model.head(states).astype(model.dtype)
        matrix, bias = model.vocabulary()
        logits = _by_row(matrix, lattice.ids) @ _by_row(features, grid).swapaxes(1, 2)
        if bias is not None:
            logits = logits + bias[lattice.ids][:, :, None]
        own = mx.take_along_axis(logits, mx.stop_gradient(lattice.homes[:, None]), axis=1)
        return logits - own - self.own_losses(features, lattice.own)[grid][:, None]

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        inputs, lattice, plain = arrays
        states = self.encoder(inputs)
        grid = inputs.selection.grid
        scores = self.extras(states, grid, lattice.homes)
        losses = alignment_losses(scores, self.emissions(states, grid, lattice), lattice.graphs)
        sums = {"alignment": (losses * lattice.shares).sum(), "documents": losses.sum()}
        return sums if plain is None else sums | super().sums(plain, training=False)

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        metrics = {"loss": sums["alignment"] / counts["alignment"], "token_loss": sums["documents"] / counts["mlm"]}
        if "mlm" in sums:
            metrics |= {"mlm_loss": sums["mlm"] / counts["mlm"], "accuracy": sums["correct"] / counts["mlm"]}
        return metrics

    def passes(self, arrays: Any) -> list[Pass]:
        count, nodes = arrays[1].homes.shape
        steps = arrays[1].ids.shape[1]
        kept = 4 * count * nodes * (4 * nodes + 4 * steps + 6 * self.encoder.config.hidden_size)
        return [Pass.of(self.encoder, arrays[0])._replace(extra=kept, tables=2)]


MASK_STATES = 4


class ExLMTask(MaskedLMTask):
    wording = MaskedLMTask.wording._replace(
        name="masked language modelling with expanded mask states (ExLM)",
        held_out=", with the same 15% masked. `loss` and `token_loss` are those of the expanded states; `mlm_loss` and "
        "`accuracy` are this model's, with one state for each mask",
    )

    def resolved(self, pretrained: Pretrained) -> TrainSettings:
        return dataclasses.replace(super().resolved(pretrained), mask_states=self.settings.mask_states or MASK_STATES)

    def objective(self, pretrained: Pretrained, data: Corpus) -> ExLM:
        settings = self.settings
        masking = self.masking(pretrained.tokenizer, data)
        assert settings.mask_states
        return ExLM(pretrained.model, pretrained.tokenizer, states=settings.mask_states, seed=settings.seed, **masking)

    def describe(self) -> str:
        return f"{super().describe()}, each mask expanded to {self.settings.mask_states}"
