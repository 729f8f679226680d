"""A fine-tuned model's metrics on labelled data, computed as those of its run were."""

import dataclasses
import math
import os
from collections.abc import Sequence
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import declarations
from mlx_mlm.data.labelled.examples import Examples, Labelled
from mlx_mlm.data.labelled.reading import Items, read_held_out
from mlx_mlm.data.sources import check_sources
from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.inference.forward import Forward, NotFiniteError
from mlx_mlm.inference.settings import EvalSettings
from mlx_mlm.ops import device
from mlx_mlm.pretrained.config_files import CONFIG, read_config
from mlx_mlm.pretrained.families import FAMILIES
from mlx_mlm.pretrained.families.base import ENCODER, SEQUENCE, TOKEN
from mlx_mlm.pretrained.hub import find_model
from mlx_mlm.pretrained.sentence_files import SentenceFiles
from mlx_mlm.pretrained.tasks import ranks_passages
from mlx_mlm.training.methods import method_for
from mlx_mlm.training.methods.finetuning import Finetuning
from mlx_mlm.training.settings.tasks import TASKS, settings_of
from mlx_mlm.training.settings.tasks.evaluation import TaskOptions

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskEvalSettings(TaskOptions, EvalSettings):
    """Every setting of ``evaluate_task``."""


def task_of(model: str) -> str | None:
    """What a model was fine-tuned for, as far as its small files tell."""
    folder = find_model(model, weights=False)
    config, keys = read_config(folder / CONFIG)
    head = FAMILIES[config.model_type].task_named(keys)
    if head == SEQUENCE:
        return "rerank" if ranks_passages(keys) else "classify"
    if head == TOKEN:  # With one score, it is a discriminator.
        return None if ranks_passages(keys) else "ner"
    return "embed" if head == ENCODER and SentenceFiles(model, folder).recipe(config.max_length) else None


def evaluate_task(data: PathLike | Sequence[PathLike], **options: Any) -> dict[str, float]:
    """The metrics of a classifier, a tagger, an embedder or a reranker on labelled ``data``, and its ``examples``.

    The options are the flags of ``mlx-mlm eval``, with underscores. ``model`` is a Hub id or a folder.
    """
    given = TaskEvalSettings.build({"data": data, **options})
    check_sources(given.data)
    task = given.task or task_of(given.model)
    if task is None:
        raise MlxMlmError(f"{given.model} is not fine-tuned for a task. Give --task: one of {', '.join(TASKS)}.")
    kind, values = settings_of(task), dataclasses.asdict(given)
    own = ("task", "batch_size", "dtype")
    chosen = {name: value for name, value in values.items() if value is not None and name not in own}
    if odd := chosen.keys() - declarations(kind).keys():
        raise MlxMlmError(f"--{odd.pop().replace('_', '-')} means nothing to the task {task}. Leave it out.")
    method = method_for(kind.build(chosen))
    assert isinstance(method, Finetuning)
    items = read_held_out(given.data, method.read_held_out)
    method.items = Items(items, [], items)
    pretrained = method.trained_model()
    settings = method.resolved(pretrained)
    method.settings = dataclasses.replace(settings, max_seq_length=settings.row_length(pretrained.config.max_length))
    if not (found := method.examples(pretrained, method.items.valid, training=False)):
        raise MlxMlmError(f"There is nothing to measure in {', '.join(given.data)}. Give other --data.")
    examples = Examples(found, pretrained.tokenizer)
    labelled = Labelled(examples, examples, method.labels_of(pretrained))
    size = given.batch_size or max(1, round(device.efficient_tokens() / (examples.usual * examples.length)))
    forward = Forward(pretrained, given.dtype)

    def measure() -> dict[str, float]:
        objective = method.objective(dataclasses.replace(pretrained, model=forward.model), labelled)
        metrics = objective.evaluation([total_over(objective, examples, size)])
        if not metrics or not math.isfinite(metrics["loss"]):
            raise NotFiniteError(f"The loss of {pretrained.name} is not finite, so its weights are damaged.")
        return metrics

    with device.working_memory():
        return forward.without_overflow(measure) | {"examples": len(items)}
