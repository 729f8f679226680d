"""The settings of ``upload``. ``--help`` imports this file: keep it light."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class UploadSettings(Settings):
    public: bool = setting(False, "Let anyone download the model. Without it, a public repository is refused.")
    dry_run: bool = setting(False, "List the files that would go, and send nothing.")
    license: str | None = setting(
        None, "The licence for the model card, as the Hub spells it, such as apache-2.0.", metavar="NAME"
    )
