"""The dtype of a run's products: the default, and the change from float16 to bfloat16 after an overflow."""

import logging
from collections.abc import Iterable, Sequence

import mlx.core as mx
import mlx.nn as nn

from mlx_mlm.models.config import Ability, EncoderConfig
from mlx_mlm.models.layers import compute_in
from mlx_mlm.ops import device
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.state import State

logger = logging.getLogger(__name__)

# The slowest machine sets the pace, so its default wins: a CPU's, then that of an M1 or M2.
_SLOWEST_FIRST = ("float32", "float16", "bfloat16")


def default_dtype(configs: Iterable[EncoderConfig], cluster: Cluster) -> str:
    """For a run that computes with models of these ``configs``. It is the same on every machine."""
    own = device.default_dtype(allow_float16=all(Ability.FITS_FLOAT16 in config.abilities for config in configs))
    return min(cluster.share(own), key=_SLOWEST_FIRST.index)


class Precision:
    """``dtype`` is what the products of ``models`` are computed in now. The run began in ``first``."""

    def __init__(self, first: str, models: Sequence[nn.Module], state: State) -> None:
        self.models, self.state = models, state
        self._set(first if state.bfloat16_from is None else "bfloat16")

    def _set(self, dtype: str) -> None:
        self.dtype = dtype
        for model in self.models:
            compute_in(model, getattr(mx, dtype))

    def fall_back(self, what: str) -> None:
        """Leave float16 for the rest of the run, because ``what`` is not finite in it."""
        logger.warning(
            "%s is not finite in float16, so it is computed again in bfloat16, which has the range of float32. "
            "The run goes on in bfloat16.",
            what,
        )
        self.state.bfloat16_from = self.state.step + 1
        self._set("bfloat16")
