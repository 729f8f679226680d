"""The interface of an objective, which turns rows into batches and batches into losses."""

import abc
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.data.hashing import mix
from mlx_mlm.models.config import EncoderConfig
from mlx_mlm.models.encoder_decoder import EncoderDecoder
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.ops.compiling import Traces

T = TypeVar("T")

_DROPOUT = 0x64726F70  # makes dropout's random stream independent of masking's


class Draw(NamedTuple):
    """The inputs of a batch's randomness, in addition to the rows."""

    seed: int
    epochs: np.ndarray  # (rows, 1): how often each row has been seen before
    progress: float = 0.0  # through the run, from 0 to 1

    def noise(self, keys: np.ndarray, stream: int | np.ndarray = 0) -> np.ndarray:
        """Dropout's uint32 seeds for tokens of these ``keys`` (rows, length). Each ``stream`` is independent."""
        return mix(_DROPOUT + (stream << 32), self.seed, self.epochs, keys).astype(np.uint32)


class Batch(NamedTuple):
    """``arrays`` is a tree for :meth:`Objective.sums`, of a few fixed shapes. ``counts`` are each loss's targets."""

    arrays: Any
    counts: dict[str, int]
    tokens: int  # the units of work, not counting padding. For text they are tokens.


class Pass(NamedTuple):
    """The sizes of one forward pass through a stack of layers, for the memory plan."""

    config: EncoderConfig
    kept: tuple[int, int, int]  # see MaskedLM.saved_activations
    layers: int  # the layers that the backward pass goes through
    tokens: int
    selected: int  # tokens that the last layer computes
    predicted: int  # rows that are scored against the vocabulary
    extra: int = 0  # bytes that the objective itself keeps for this batch
    tables: int = 1  # gradients of the output matrix that its losses hold at once

    @classmethod
    def of(cls, model: MaskedLM, inputs: Inputs, predicted: int | None = None) -> "Pass":
        """By default, a model with a masked-LM head predicts every selected token."""
        stack = model.stack()
        tokens = inputs.ids.size
        trained = [bool(tree_flatten(part.trainable_parameters())) for part in (model.embeddings, *stack)]
        layers = len(stack) - max(0, [*trained, True].index(True) - 1)
        selected = tokens if inputs.selection is None else inputs.selection.index.size
        if predicted is None:
            predicted = selected if "head" in model else 0
        return cls(model.config, model.saved_activations, layers, tokens, selected, predicted)

    @classmethod
    def of_both_halves(cls, model: EncoderDecoder, source: Inputs, target: Inputs, predicted: int) -> list["Pass"]:
        """The passes of an encoder that reads ``source``, and of a decoder that reads ``target``."""
        config, layers, tokens = model.config, len(model.decoder_layers), target.ids.size
        selected = tokens if target.selection is None else target.selection.index.size
        # The encoder's states and their gradient, and each decoder layer's keys and values of them.
        cross_attention = 4 * source.ids.size * 2 * (config.hidden_size + layers * config.attention_width)
        decoding = cls(config, model.decoder_activations, layers, tokens, selected, predicted, cross_attention)
        return [cls.of(model, source, predicted=0), decoding]


class _EncoderAndExtras(nn.Module):
    def __init__(self, encoder: MaskedLM, extras: nn.Module) -> None:
        super().__init__()
        self.encoder, self.extras = encoder, extras


class Objective(abc.ABC):
    """``encoder`` is the run's result. ``extras`` is trained with it and kept in checkpoints, but not exported.

    No module may be reachable through both. Keep a teacher, or any model that is not trained, outside both.
    """

    weights: dict[str, float]  # the loss is the sum of each weight times the mean of the loss of that name
    # The first of these that an evaluation reports chooses the best checkpoint. If none is reported, the loss does.
    selection_metrics: tuple[str, ...] = ()
    # The name of a first phase, in which the run learns something other than what is evaluated. Its batches have a
    # count of that name. Only the evaluations after it choose the best weights, or show that a run has diverged.
    first_phase: str | None = None

    def __init__(self, encoder: MaskedLM, extras: nn.Module | None = None) -> None:
        self.encoder, self.extras = encoder, extras
        self.model: nn.Module = encoder if extras is None else _EncoderAndExtras(encoder, extras)
        self.other_memory: dict[str, int] = {}  # for the memory plan: bytes held outside ``model``, by name
        self.rate_factors: dict[str, float] = {}  # for matrices that have a multiple of the learning rate, by name
        self.traces = Traces()

    @abc.abstractmethod
    def batch(self, rows: Any, draw: Draw | None) -> Batch:
        """A training batch; or, with no ``draw``, one for evaluation, which is the same every time.

        Some of the rows, or all, may be padding.
        """

    @abc.abstractmethod
    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        """Each loss summed over the batch, and any other scalar sums that :meth:`metrics` reads."""

    def metrics(self, sums: dict[str, float], counts: dict[str, int]) -> dict[str, float]:
        """The metrics for the totals of many batches. A count of zero may be missing from ``counts``.

        They include ``loss``. Lower is better if a name ends in "loss" or "error". Any other metric is a fraction, and
        higher is better. The default suits an objective with one loss and no other metric.
        """
        (name,) = self.weights
        return {"loss": sums[name] / counts[name]}

    def passes(self, arrays: Any) -> list[Pass]:
        """The forward passes of a training batch. By default there is one: the encoder reads ``arrays[0]``."""
        return [Pass.of(self.encoder, arrays[0])]

    def set_checkpointing(self, enabled: bool) -> None:
        """Whether the backward pass computes each layer again, to save memory."""
        for part in self.model.modules():
            if isinstance(part, MaskedLM):
                part.checkpointing = enabled

    def forward(self, method: Callable[[Any], T], arrays: Any) -> T:
        """``method(arrays)`` for an evaluation, compiled if that is faster. ``method`` is one of this objective's."""
        name = type(self), method.__name__
        result = self.traces.run(name, self.model, lambda arrays, _: method(arrays), arrays, in_place=True)
        mx.eval(result)  # A GPU's error cannot be caught while NumPy is reading an array.
        return result

    def _held_out_sums(self, arrays: Any) -> dict[str, mx.array]:
        return self.sums(arrays, training=False)

    def tally(self, batches: Iterable[Batch]) -> Any:
        """One machine's part of an evaluation, as JSON values. By default, running totals of the sums and counts."""
        sums: dict[str, float] = {}
        counts: Counter[str] = Counter()
        for batch in batches:
            batch_sums = self.forward(self._held_out_sums, batch.arrays)
            sums = {name: sums.get(name, 0.0) + float(value) for name, value in batch_sums.items()}
            counts.update(batch.counts)
        return sums, dict(counts)

    def evaluation(self, tallies: Sequence[Any]) -> dict[str, float] | None:
        """The held-out metrics, from the :meth:`tally` of every machine; None if there was nothing to measure."""
        sums, counts = (
            {name: sum(part.get(name, 0) for part in parts) for each in parts for name in each}
            for parts in zip(*tallies, strict=True)
        )
        return self.metrics(sums, counts) if any(counts.values()) else None

    def selection_loss(self, metrics: dict[str, float]) -> float:
        """The evaluation for which this is lowest is the best."""
        return next((-metrics[name] for name in self.selection_metrics if name in metrics), metrics["loss"])

    def write_back_weights(self) -> None:  # noqa: B027
        """Called before the encoder is saved. An objective that holds its weights in another form writes them back."""


class Joint(Objective):
    """An objective whose loss depends on all rows of a step together, through a few features of each row.

    A step with several micro-batches uses gradient caching (Gao et al. 2021): compute all features, then the loss's
    gradient for them, then each micro-batch again with its backward pass. Both passes use the same dropout seeds.
    """

    @abc.abstractmethod
    def features(self, arrays: Any) -> tuple[mx.array, mx.array]:
        """Values that depend on the weights, and labels that do not. The first axis of each counts the rows."""

    @abc.abstractmethod
    def joint_sums(self, values: mx.array, labels: mx.array) -> dict[str, mx.array]:
        """The summed losses, from the features of all of a step's rows, in any order. It must use no parameters."""

    def sums(self, arrays: Any, *, training: bool) -> dict[str, mx.array]:
        return self.joint_sums(*self.features(arrays))
