"""One optimizer step: gradients over micro-batches and machines, a check, and the update."""

import math
from typing import Any, NamedTuple

import mlx.core as mx
from mlx.utils import tree_flatten, tree_unflatten

from mlx_mlm.objectives.base import Objective
from mlx_mlm.ops.adamw import global_norm
from mlx_mlm.training.batches import StepBatch
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.optimizers import OPTIMIZERS, Arrays
from mlx_mlm.training.settings.run import RunSettings
from mlx_mlm.training.state import State

STEPS_BEFORE_DOUBLING = 200  # of the loss scale
LARGEST_LOSS_SCALE = 2.0**24


class Outcome(NamedTuple):
    metrics: dict[str, float]
    grad_norm: float
    applied: bool


class Stepper:
    """Owns the optimizer and the compiled gradient of an objective."""

    def __init__(self, objective: Objective, settings: RunSettings, cluster: Cluster) -> None:
        self.objective, self.cluster = objective, cluster
        self.max_norm, self.scaled = settings.max_grad_norm, settings.dtype == "float16"
        self.optimizer = OPTIMIZERS[settings.optimizer](
            self.parameters(),
            betas=(settings.adam_beta1, settings.adam_beta2),
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay or 0.0,
            peak_rate=settings.learning_rate,
        )

        def loss(parameters: Arrays, arrays: Any, factors: Arrays) -> tuple[mx.array, Arrays]:
            model = objective.model
            outer = model.trainable_parameters()
            model.update(tree_unflatten(parameters))
            try:
                sums = objective.sums(arrays, training=True)
            finally:
                model.update(outer)
            return mx.stack([sums[name] * factor for name, factor in factors.items()]).sum(), sums

        def sums_and_gradients(parameters: Arrays, arrays: Any, factors: Arrays) -> tuple[Arrays, Arrays]:
            (_, sums), gradients = mx.value_and_grad(loss)(parameters, arrays, factors)
            return sums, gradients

        self._compiled = mx.compile(sums_and_gradients)

    def parameters(self) -> Arrays:
        return dict(tree_flatten(self.objective.model.trainable_parameters()))

    def set_parameters(self, parameters: Arrays) -> None:
        self.objective.model.update(tree_unflatten(parameters))

    def gradients(self, batch: StepBatch, scale: float = 1.0) -> tuple[dict[str, float], Arrays, float]:
        """The step's sums; and ``scale`` times the gradient of its mean loss, with that gradient's length."""
        # Every micro-batch is divided by the counts of the whole step, so their gradients only need adding.
        factors = {
            name: mx.array(scale * self.cluster.size * weight / max(1, batch.counts.get(name, 0)))
            for name, weight in self.objective.weights.items()
        }
        total: tuple[Arrays, Arrays] | None = None
        for part in batch.parts:
            if total is None:
                total = self._compiled(self.parameters(), part.arrays, factors)
            else:
                mx.eval(total)
                total = _added(total, self._compiled(self.parameters(), part.arrays, factors))
        assert total is not None
        sums, gradients = total[0], self.cluster.average(total[1])
        del total
        norm = global_norm(list(gradients.values()))
        mx.eval(sums, gradients, norm)
        # The leader's norm, so that machines which round differently still clip, skip and rescale alike.
        length = self.cluster.share(float(norm))[0]
        return self.cluster.total({name: float(value) for name, value in sums.items()}), gradients, length

    def __call__(self, batch: StepBatch, learning_rate: float, state: State) -> Outcome:
        """Take a step, unless it has nothing to predict, or its loss or gradient is not finite."""
        if not batch.counts:
            return Outcome({"loss": math.nan}, 0.0, False)
        scale = state.loss_scale if self.scaled else 1.0
        while True:
            sums, gradients, norm = self.gradients(batch, scale)
            metrics = self.objective.metrics(sums, batch.counts)
            if math.isfinite(norm) or not math.isfinite(metrics["loss"]) or scale <= 1:
                break
            # float16 overflowed. Doing the step again costs the same as skipping it, and loses no data.
            del gradients
            scale /= 2
        norm /= scale
        if not (math.isfinite(norm) and math.isfinite(metrics["loss"])):
            return Outcome(metrics, norm, False)

        state.updates += 1
        if self.scaled:
            state.loss_scale, state.steady_steps = scale, state.steady_steps + 1 if scale == state.loss_scale else 0
            if state.steady_steps >= STEPS_BEFORE_DOUBLING:
                state.loss_scale, state.steady_steps = min(2 * scale, LARGEST_LOSS_SCALE), 0
        clip = min(1.0, self.max_norm / (norm + 1e-6)) if self.max_norm else 1.0
        self.set_parameters(
            self.optimizer.update(
                self.parameters(), gradients, step=state.updates, learning_rate=learning_rate, scale=clip / scale
            )
        )
        # With no other reference to the old arrays, the update can overwrite them.
        del gradients
        mx.eval(self.parameters(), self.optimizer.state)
        return Outcome(metrics, norm, True)


def _added(total: tuple[Arrays, Arrays], part: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
    sums, gradients = ({name: a[name] + b[name] for name in a} for a, b in zip(total, part, strict=True))
    return sums, gradients
