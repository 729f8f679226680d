"""Settings that say which model a run starts from."""

from dataclasses import dataclass

from mlx_mlm.inference.evaluation_settings import ModelSettings


@dataclass(frozen=True, kw_only=True)
class StartSettings(ModelSettings):
    @property
    def origin(self) -> str:
        """The starting point, in words."""
        return self.model
