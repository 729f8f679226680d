"""Fine-tuning for a task."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from mlx_mlm.training.run import TrainResult
from mlx_mlm.training.settings.tasks import settings_of
from mlx_mlm.training.timeline import now
from mlx_mlm.training.train import train_since

PathLike = str | os.PathLike[str]


def finetune(
    task: str,
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    config: PathLike | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **options: Any,
) -> TrainResult:
    """Fine-tune an encoder on labelled ``data``. ``task`` is "classify", "ner", "embed" or "rerank".

    The options are the flags of ``mlx-mlm finetune TASK``, with underscores. The rest is as for :func:`train`.
    """
    options = options if data is None else {"data": data, **options}
    return train_since(now(), options, config, callback, kind=settings_of(task))
