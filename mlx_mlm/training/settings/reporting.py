"""Settings that say how a run is reported."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    log_every: int = setting(
        10, "Steps between progress lines, when not on a terminal.", aliases=("logging_steps",), minimum=1
    )
    report_to: tuple[str, ...] = setting(
        (),
        "Send the metrics to this tracker too. Repeat it for both; none turns a resumed run's off.",
        choices=("tensorboard", "wandb", "none"),
    )
    report_examples: int = setting(
        6, "Held-out sentences to quote in report.html and run.json; 0: none.", minimum=0, maximum=50
    )
