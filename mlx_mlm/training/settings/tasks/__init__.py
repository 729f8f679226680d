"""The settings of ``finetune``. Each task has a file here, and one of the same name in ``training.methods``."""

import importlib

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.training.settings.tasks.base import FinetuneSettings

TASKS = ("classify", "ner", "embed", "rerank")


def settings_of(task: str) -> type[FinetuneSettings]:
    if task not in TASKS:
        raise MlxMlmError(f"There is no task {task!r}. The tasks are {', '.join(TASKS)}.")
    return importlib.import_module(f"{__name__}.{task}").SETTINGS
