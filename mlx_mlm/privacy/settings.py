"""The settings of ``audit``. ``--help`` imports this file: keep it light."""

from dataclasses import dataclass

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.inference.settings import DtypeSettings
from mlx_mlm.pretrained.model_names import LocationSettings

CONTEXT_TOKENS = 128
MAX_STRINGS = 100_000


@dataclass(frozen=True, kw_only=True)
class AuditSettings(LocationSettings, DtypeSettings, ReadOptions):
    """Every setting of ``audit``."""

    model: str | None = setting(None, "The adapted model: a run's folder, or any other.", metavar="MODEL", path=True)
    base: str | None = setting(
        None, "The model that it was adapted from. Default: the run's own.", metavar="MODEL", path=True
    )
    data: tuple[str, ...] = setting(
        (), "The text that it was trained on. Repeat it for more. Default: the run's own.", metavar="PATH", path=True
    )
    valid_data: tuple[str, ...] = setting(
        (),
        "Text of the same kind that it was not trained on, as a control. Default: what the run held out.",
        metavar="PATH",
        path=True,
    )
    max_strings: int = setting(
        2000, "Test at most this many strings, the most repeated first.", minimum=1, maximum=MAX_STRINGS
    )
    max_seq_length: int | None = setting(
        None,
        f"Tokens that the model sees around a string. Default: {CONTEXT_TOKENS}, or the run's rows if shorter.",
        minimum=16,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.model:
            raise MlxMlmError("Say which model to audit, with --model FOLDER.")
