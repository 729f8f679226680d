"""Settings that say how a run is reported."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    log_every: int = setting(
        10, "Steps between progress lines, when not on a terminal.", aliases=("logging_steps",), minimum=1
    )
