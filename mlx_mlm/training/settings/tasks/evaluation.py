"""What ``eval`` is told beyond its usual settings, when the model is a fine-tuned one."""

from dataclasses import dataclass

from mlx_mlm.common.settings import Settings, redeclared, setting
from mlx_mlm.data.options import LabelledOptions
from mlx_mlm.training.settings.tasks import TASKS
from mlx_mlm.training.settings.tasks.ner import NerSettings


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Settings):
    task: str | None = setting(
        None, "Give this task's metrics, on labelled data. Default: what the model was fine-tuned for.", choices=TASKS
    )
    pair_field: str | None = redeclared(LabelledOptions, "pair_field")
    label_field: str | None = redeclared(LabelledOptions, "label_field")
    tag_names: str | None = redeclared(NerSettings, "tag_names")
