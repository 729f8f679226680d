"""Settings that say which parameters are trained."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings


@dataclass(frozen=True, kw_only=True)
class AdapterSettings(Settings):
    """By default, all of them."""
