"""Optimizers, over flat dictionaries of float32 arrays."""

import functools
import logging
from collections.abc import Callable, Mapping

import mlx.core as mx

from mlx_mlm.ops.adamw import adamw, adamw_factors, stable_adamw

logger = logging.getLogger(__name__)

Arrays = dict[str, mx.array]
MAX_SAFE_STABLE_DECAY = 1e-3


class AdamW:
    """AdamW as PyTorch computes it, bias correction included. Norms and biases, which are vectors, do not decay."""

    rule: Callable[..., list[mx.array]] = staticmethod(adamw)

    def __init__(
        self,
        parameters: Arrays,
        *,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        peak_rate: float = 1.0,
        rate_factors: Mapping[str, float] | None = None,
    ) -> None:
        """``rate_factors`` multiply the learning rates of the matrices that they name, but not their decay."""
        self.rate_factors = rate_factors or {}
        self.betas = betas
        self.eps = eps
        self.weight_decay = self._decay_per_rate(weight_decay, peak_rate)
        self.state: Arrays = {
            f"{moment}.{name}": mx.zeros_like(value)
            for name, value in parameters.items()
            for moment in ("mean", "square")
        }
        rule = self.rule
        self._update = mx.compile(lambda *arrays: _update(rule, *arrays))

    @staticmethod
    def _decay_per_rate(weight_decay: float, peak_rate: float) -> float:
        return weight_decay

    def update(self, parameters: Arrays, gradients: Arrays, *, step: int, learning_rate: float, scale: float) -> Arrays:
        """The parameters after update number ``step``, counted from 1, with the gradients multiplied by ``scale``."""
        factors = functools.partial(adamw_factors, step=step, betas=self.betas, eps=self.eps, scale=scale)
        plain, decayed = (
            factors(learning_rate=learning_rate, weight_decay=decay) for decay in (0.0, self.weight_decay)
        )
        own = {
            name: factors(learning_rate=factor * learning_rate, weight_decay=self.weight_decay / factor)
            for name, factor in self.rate_factors.items()
        }
        parameters, self.state = self._update(parameters, self.state, gradients, plain, decayed, own)
        return parameters


class StableAdamW(AdamW):
    """ModernBERT's optimizer. It lowers a tensor's learning rate when the gradient is large for its second moment.

    Its decay is independent of the peak rate: at the peak, a matrix shrinks by ``weight_decay`` in each step.
    """

    rule = staticmethod(stable_adamw)

    @staticmethod
    def _decay_per_rate(weight_decay: float, peak_rate: float) -> float:
        if weight_decay > MAX_SAFE_STABLE_DECAY:
            logger.warning(
                "With stable-adamw, --weight-decay %s shrinks every matrix by that share in each step, which soon "
                "erases a model. ModernBERT was trained with 1e-5.",
                weight_decay,
            )
        return weight_decay / peak_rate if peak_rate else 0.0


def _update(
    rule: Callable[..., list[mx.array]],
    parameters: Arrays,
    state: Arrays,
    gradients: Arrays,
    plain: mx.array,
    decayed: mx.array,
    own: Arrays,
) -> tuple[Arrays, Arrays]:
    updated, moments = {}, {}
    for name, value in parameters.items():
        mean = f"mean.{name}"
        square = f"square.{name}"
        factors = own.get(name, decayed) if value.ndim > 1 else plain
        updated[name], moments[mean], moments[square] = rule(
            value, state[mean], state[square], gradients[name], factors
        )
    return updated, {name: moments[name] for name in state}  # In the same order, or the next call compiles again.


OPTIMIZERS = {"adamw": AdamW, "stable-adamw": StableAdamW}
