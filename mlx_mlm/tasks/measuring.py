"""Which task a model was fine-tuned for, and its metrics on held-out examples."""

import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mlx_mlm.common.settings import PathLike
from mlx_mlm.data.labelled.examples import Example, Examples, Labelled
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.inference.forward import Forward, NotFiniteError
from mlx_mlm.objectives.breakdown import Breakdown
from mlx_mlm.ops import device
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.loading import Pretrained, config_of, head_of
from mlx_mlm.pretrained.model_names import located
from mlx_mlm.tasks import FINETUNING_TASKS
from mlx_mlm.tasks.base import Finetuning
from mlx_mlm.tasks.spec import SavedModel


def task_of(model: PathLike, *, revision: str | None = None, subfolder: str | None = None) -> str | None:
    """The task that a model was fine-tuned for, from its config and the names of its tensors."""
    origin = os.fspath(located(model, revision, subfolder))
    saved = SavedModel(origin, find_model(origin, weights=False), *config_of(origin))
    head = head_of(origin)
    return next((name for name, spec in FINETUNING_TASKS.items() if spec.head == head and spec.recognizes(saved)), None)


class TaskMetrics(dict[str, float]):
    """Metrics by name. A classifier's or a tagger's also have a ``breakdown`` by class."""

    def __init__(self, metrics: Mapping[str, float], breakdown: Breakdown | None = None) -> None:
        super().__init__(metrics)
        self.breakdown = breakdown

    def as_dict(self) -> dict[str, Any]:
        """What ``eval --json`` prints."""
        return {**self, **(self.breakdown.as_dict() if self.breakdown else {})}


def measured(
    job: Finetuning[Any],
    pretrained: Pretrained,
    held_out: Sequence[Example],
    batch_size: int | None = None,
    dtype: str = "float32",
    mistakes: int = 0,
    quantize: int | None = None,
) -> TaskMetrics:
    """The metrics of a trained model on the ``held_out`` examples of ``job``."""
    examples = Examples(held_out, pretrained.tokenizer)
    labelled = Labelled(examples, examples, job.labels_of(pretrained))
    size = batch_size or max(1, round(device.efficient_tokens() / (examples.mean_to_peak_tokens * examples.length)))
    forward = Forward(pretrained, dtype, quantize)

    def measure() -> TaskMetrics:
        objective = job.objective(dataclasses.replace(pretrained, model=forward.model), labelled)
        tallies = [total_over(objective, examples, size)]
        metrics = objective.evaluation(tallies)
        if not metrics or not math.isfinite(metrics["loss"]):
            raise NotFiniteError(f"The loss of {pretrained.name} is not finite, so its weights are damaged.")
        return TaskMetrics(metrics, job.breakdown(objective, tallies, mistakes) if job.has_classes else None)

    with device.working_memory():
        return forward.without_overflow(measure)
