"""Optimizers, over flat dictionaries of float32 arrays."""

import mlx.core as mx

from mlx_mlm.ops.adamw import adamw, adamw_factors

Arrays = dict[str, mx.array]


class AdamW:
    """AdamW as PyTorch computes it, bias correction included. Norms and biases, which are vectors, do not decay."""

    def __init__(self, parameters: Arrays, *, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay
        self.state: Arrays = {
            f"{moment}.{name}": mx.zeros_like(value)
            for name, value in parameters.items()
            for moment in ("mean", "square")
        }
        self._update = mx.compile(_update)

    def update(self, parameters: Arrays, gradients: Arrays, *, step: int, learning_rate: float, scale: float) -> Arrays:
        """The parameters after update number ``step``, counted from 1, with the gradients multiplied by ``scale``."""
        plain, decayed = (
            adamw_factors(
                step=step, learning_rate=learning_rate, betas=self.betas, eps=self.eps, weight_decay=decay, scale=scale
            )
            for decay in (0.0, self.weight_decay)
        )
        parameters, self.state = self._update(parameters, self.state, gradients, plain, decayed)
        return parameters


def _update(
    parameters: Arrays, state: Arrays, gradients: Arrays, plain: mx.array, decayed: mx.array
) -> tuple[Arrays, Arrays]:
    updated, moments = {}, {}
    for name, value in parameters.items():
        mean, square, factors = f"mean.{name}", f"square.{name}", decayed if value.ndim > 1 else plain
        updated[name], moments[mean], moments[square] = adamw(
            value, state[mean], state[square], gradients[name], factors
        )
    return updated, {name: moments[name] for name in state}  # In the same order, or the next call compiles again.


OPTIMIZERS = {"adamw": AdamW}
