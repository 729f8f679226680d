"""The settings of ``finetune classify``."""

from dataclasses import dataclass
from typing import ClassVar

from mlx_mlm.common.settings import redeclared, setting
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.training.settings.tasks.base import FinetuneSettings


@dataclass(frozen=True, kw_only=True)
class ClassifySettings(LabelledOptions, FinetuneSettings):
    """Learn a label, several labels or a number for texts or pairs."""

    command: ClassVar[str] = "finetune classify"

    output: str = redeclared(FinetuneSettings, "output", default="weights/classifier")
    split_by: str = redeclared(FinetuneSettings, "split_by", hidden=True)
    problem: str | None = setting(
        None,
        "What a label is. Default: lists are multi-label, fractions regression, and all else single-label.",
        choices=("single-label", "multi-label", "regression"),
    )


SETTINGS = ClassifySettings
