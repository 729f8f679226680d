"""One optimizer step: its batches, its precision, its gradients over micro-batches and machines, and the update."""

import itertools
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from mlx_mlm.data.packing import PADDING, RowSource
from mlx_mlm.models.config import Ability, EncoderConfig
from mlx_mlm.models.layers import compute_in
from mlx_mlm.objectives.base import Batch, Draw, Joint, Objective
from mlx_mlm.ops import device
from mlx_mlm.ops.adamw import global_norm
from mlx_mlm.ops.cpu import native
from mlx_mlm.ops.dispatch import with_backward
from mlx_mlm.tasks.settings import RunSettings
from mlx_mlm.training.checkpoints import Checkpoint, State
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.optimizers import OPTIMIZERS, Arrays

logger = logging.getLogger(__name__)

_MAX_DRAWS = 500


class Pace(NamedTuple):
    """A step's batch size and progress, which depend on its position in the run."""

    rows: int
    progress: float  # 0 at the first step, 1 at the last


class StepBatch(NamedTuple):
    """This machine's micro-batches, and totals over all machines. ``counts`` is empty if there are no targets."""

    parts: list[Batch]
    counts: dict[str, int]
    tokens: int
    rows: int


def step_batches(
    objective: Objective,
    rows: RowSource,
    *,
    seed: int,
    batch_size: int,
    micro_batch_size: int,
    start: int = 0,
    stop: int | None = None,
    rank: int = 0,
    machines: int = 1,
    paces: Iterator[Pace] | None = None,
) -> Iterator[StepBatch]:
    """The batches for rows ``start`` to ``stop`` of the concatenated, shuffled epochs.

    A step has ``batch_size`` rows, or the number in its ``Pace``. The last step has the remaining rows. A short micro-
    batch is filled with padding rows, so that all have the same shape.
    """
    orders: dict[int, np.ndarray] = {}
    paces = paces or itertools.repeat(Pace(batch_size, 0.0))
    while stop is None or start < stop:
        size, progress = next(paces)
        count = size if stop is None else min(size, stop - start)
        epochs, places = np.divmod(np.arange(start, start + count), len(rows))
        orders = {e: orders[e] if e in orders else rows.order(seed, e) for e in map(int, np.unique(epochs))}
        chosen = np.concatenate([order[places[epochs == epoch]] for epoch, order in orders.items()])
        padding = max(-count % micro_batch_size, machines * micro_batch_size - count)
        chosen = np.pad(chosen, (0, padding), constant_values=PADDING).reshape(-1, micro_batch_size)
        epochs = np.pad(epochs, (0, padding)).reshape(-1, micro_batch_size, 1)
        taken = [rows.take(indices) for indices in chosen]
        # A small batch at a low mask rate may get no target. Then it is masked again with another seed.
        for attempt in range(_MAX_DRAWS):
            draws = (Draw(seed + (attempt << 32), part_epochs, progress) for part_epochs in epochs)
            parts = [objective.batch(part, draw) for part, draw in zip(taken, draws, strict=True)]
            counts = sum((Counter(part.counts) for part in parts), Counter())
            if counts:
                break
        yield StepBatch(parts[rank::machines], dict(counts), sum(part.tokens for part in parts), count)
        start += count


# All machines wait for the slowest, so its default is used: a CPU's first, then that of an M1 or M2.
_SLOWEST_FIRST = ("float32", "float16", "bfloat16")


def default_dtype(configs: Iterable[EncoderConfig], cluster: Cluster) -> str:
    """The default dtype for models with these ``configs``. It is the same on every machine."""
    own = device.default_dtype(allow_float16=all(Ability.FITS_FLOAT16 in config.abilities for config in configs))
    return min(cluster.share(own), key=_SLOWEST_FIRST.index)


class Precision:
    """``dtype`` is the current dtype of the matrix multiplications in ``models``. ``first`` is the initial one."""

    def __init__(self, first: str, models: Sequence[nn.Module], state: State) -> None:
        self.models, self.state = models, state
        self._set(first if state.bfloat16_from is None else "bfloat16")

    def _set(self, dtype: str) -> None:
        self.dtype = dtype
        for model in self.models:
            compute_in(model, device.array_dtype(dtype))

    def fall_back(self, what: str) -> None:
        """Leave float16 for the rest of the run, because ``what`` is not finite in it."""
        logger.warning(
            "%s is not finite in float16, so it is computed again in bfloat16, which has the range of float32. "
            "The run goes on in bfloat16.",
            what,
        )
        self.state.bfloat16_from = self.state.step + 1
        self._set("bfloat16")


STEPS_BEFORE_DOUBLING = 200  # of the loss scale
LARGEST_LOSS_SCALE = 2.0**24

Gradient = Callable[[Arrays, Any, Any], tuple[Arrays, Arrays]]  # sums and gradients, of one micro-batch


class Outcome(NamedTuple):
    metrics: dict[str, float]
    grad_norm: float
    applied: bool


class Stepper:
    """Owns the optimizer and the compiled gradient of an objective."""

    def __init__(self, objective: Objective, settings: RunSettings, cluster: Cluster, precision: Precision) -> None:
        self.objective, self.cluster, self.precision = objective, cluster, precision
        self.max_norm = settings.max_grad_norm
        self.updating = False  # If an error leaves this set, the weights and moments cannot be trusted.
        self.optimizer = OPTIMIZERS[settings.optimizer](
            self.parameters(),
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay or 0.0,
            peak_rate=settings.learning_rate or 0.0,
            rate_factors=objective.rate_factors,
        )
        self._compile()

    @property
    def in_float16(self) -> bool:
        return self.precision.dtype == "float16"

    def fall_back(self, what: str) -> None:
        """Continue in bfloat16, because ``what`` is not finite in float16. All machines must call this together."""
        self.precision.fall_back(what)
        self._compile()

    def _compile(self) -> None:
        """A compiled graph keeps the dtypes that it was traced with."""
        objective = self.objective

        def run(parameters: Arrays, function: Callable[[], Any]) -> Any:
            outer = objective.model.trainable_parameters()
            objective.model.update(tree_unflatten(parameters))
            try:
                with with_backward():
                    return function()
            finally:
                objective.model.update(outer)

        def loss(parameters: Arrays, arrays: Any, factors: Arrays) -> tuple[mx.array, Arrays]:
            return _weighted_loss(run(parameters, lambda: objective.sums(arrays, training=True)), factors)

        def features(parameters: Arrays, arrays: Any) -> tuple[mx.array, mx.array]:
            assert isinstance(objective, Joint)
            return run(parameters, lambda: objective.features(arrays))

        def cached_loss(parameters: Arrays, arrays: Any, feature_gradients: mx.array) -> tuple[mx.array, Arrays]:
            return (features(parameters, arrays)[0] * feature_gradients).sum(), {}

        self._features = mx.compile(features)
        self._compiled = _with_gradients(loss)
        self._cached = _with_gradients(cached_loss)

    def parameters(self) -> Arrays:
        return dict(tree_flatten(self.objective.model.trainable_parameters()))

    def set_parameters(self, parameters: Arrays) -> None:
        self.objective.model.update(tree_unflatten(parameters))

    def restore(self, checkpoint: Checkpoint | None) -> None:
        """Load the moments and the extras on rank 0, which has the checkpoint, and send everything to the others."""
        optimizer = self.optimizer
        if checkpoint:
            checkpoint.restore_extras(self.objective)
            stored = checkpoint.optimizer_state()
            optimizer.state = {name: stored[name] for name in optimizer.state}
        optimizer.state = self.cluster.from_rank_zero(optimizer.state)
        self.set_parameters(self.cluster.from_rank_zero(self.parameters()))

    def gradients(self, batch: StepBatch, scale: float = 1.0) -> tuple[dict[str, float], Arrays, float]:
        """The step's sums; and ``scale`` times the gradient of its mean loss, with that gradient's norm."""
        # Every micro-batch is divided by the counts of the whole step, so their gradients only need adding.
        factors = {
            name: mx.array(scale * self.cluster.size * weight / max(1, batch.counts.get(name, 0)))
            for name, weight in self.objective.weights.items()
        }
        with device.training_products(self.precision.dtype):
            if isinstance(self.objective, Joint) and len(batch.parts) * self.cluster.size > 1:
                sums, feature_gradients = self._joint(self.objective, batch, factors)
                gradients = self._accumulated(self._cached, batch, feature_gradients)[1]
            else:
                sums, gradients = self._accumulated(self._compiled, batch, [factors] * len(batch.parts))
        gradients = self.cluster.average(gradients)
        norm = global_norm(list(gradients.values()))
        mx.eval(sums, gradients, norm)
        device.check_work()
        # Use rank 0's norm, so that all machines clip, skip and rescale in the same way despite rounding.
        shared_norm = self.cluster.share(float(norm))[0]
        return self.cluster.total({name: float(value) for name, value in sums.items()}), gradients, shared_norm

    def _accumulated(self, function: Gradient, batch: StepBatch, weights: Sequence[Any]) -> tuple[Arrays, Arrays]:
        total = function(self.parameters(), batch.parts[0].arrays, weights[0])
        for part, part_weights in zip(batch.parts[1:], weights[1:], strict=True):
            mx.eval(total)
            total = _added(total, function(self.parameters(), part.arrays, part_weights))
        return total

    def _joint(self, objective: Joint, batch: StepBatch, factors: Arrays) -> tuple[Arrays, list[mx.array]]:
        """The whole step's sums, on rank 0 alone; and the loss's gradient for each micro-batch's features."""
        features = []
        for part in batch.parts:
            features.append(self._features(self.parameters(), part.arrays))
            mx.eval(features[-1])
        (values, labels), first = self.cluster.joined([mx.concatenate([*each]) for each in zip(*features, strict=True)])
        loss = mx.value_and_grad(lambda values: _weighted_loss(objective.joint_sums(values, labels), factors))
        (_, sums), feature_gradients = loss(values)
        mx.eval(sums, feature_gradients)
        bounds = itertools.accumulate((len(each) for each, _ in features), initial=first)
        return sums if self.cluster.is_rank_zero else {}, [
            feature_gradients[start:end] for start, end in itertools.pairwise(bounds)
        ]

    def __call__(self, batch: StepBatch, learning_rate: float, state: State) -> Outcome:
        """Take a step, unless it has nothing to predict, or its loss or gradient is not finite."""
        if not batch.counts:
            return Outcome({"loss": math.nan}, 0.0, False)
        scale = state.loss_scale if self.in_float16 else 1.0
        while True:
            sums, gradients, norm = self.gradients(batch, scale)
            metrics = self.objective.metrics(sums, batch.counts)
            finite = math.isfinite(norm) and math.isfinite(metrics["loss"])
            if finite or not self.in_float16:
                break
            # float16 overflowed. Doing the step again costs the same as skipping it, and loses no data.
            del gradients
            what = "gradient" if math.isfinite(metrics["loss"]) else "loss"
            if what == "gradient" and scale > 1:
                scale /= 2
            else:
                self.fall_back(f"The {what} of step {state.step + 1:,}")
                scale = 1.0
        norm /= scale
        if not finite:
            return Outcome(metrics, norm, False)

        self.updating = True
        state.updates += 1
        if self.in_float16:
            state.steady_steps = state.steady_steps + 1 if scale == state.loss_scale else 0
            state.loss_scale = scale
            if state.steady_steps >= STEPS_BEFORE_DOUBLING:
                state.loss_scale = min(2 * scale, LARGEST_LOSS_SCALE)
                state.steady_steps = 0
        clip = min(1.0, self.max_norm / (norm + 1e-6)) if self.max_norm else 1.0
        self.set_parameters(
            self.optimizer.update(
                self.parameters(), gradients, step=state.updates, learning_rate=learning_rate, scale=clip / scale
            )
        )
        # With no other reference to the old arrays, the update can overwrite them.
        del gradients
        mx.eval(self.parameters(), self.optimizer.state)
        device.check_work()
        self.updating = False
        return Outcome(metrics, norm, True)


def _weighted_loss(sums: Arrays, factors: Arrays) -> tuple[mx.array, Arrays]:
    return mx.stack([sums[name] * factor for name, factor in factors.items()]).sum(), sums


def _with_gradients(loss: Callable[[Arrays, Any, Any], tuple[mx.array, Arrays]]) -> Gradient:
    def sums_and_gradients(parameters: Arrays, arrays: Any, weights: Any) -> tuple[Arrays, Arrays]:
        (_, sums), gradients = mx.value_and_grad(loss)(parameters, arrays, weights)
        native.take_over_sums([*sums.values(), *gradients.values()])
        return sums, gradients

    return mx.compile(sums_and_gradients)


def _added(total: tuple[Arrays, Arrays], part: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
    sums, gradients = ({name: a[name] + b[name] for name in a} for a, b in zip(total, part, strict=True))
    native.take_over_sums(list(gradients.values()))
    return sums, gradients
