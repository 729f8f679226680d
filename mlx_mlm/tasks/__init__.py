"""The table of tasks. A task supplies a run's head, data and loss; a fine-tuning task also predicts.

``--help`` reads this file, so each task's code is imported only when the task is used.
"""

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, get_type_hints

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import Declaration, Settings, declarations, redeclared, setting
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.inference.settings import InputSettings, TableOutputSettings
from mlx_mlm.retrieval.settings import SearchEvalOptions
from mlx_mlm.tasks import classify, embed, few_shot, generate, ner, qa, relations, rerank, search
from mlx_mlm.tasks.settings import FinetuneSettings, RunSettings, StudentSettings
from mlx_mlm.tasks.spec import TaskSpec
from mlx_mlm.tasks.train_settings import TrainSettings

if TYPE_CHECKING:
    from mlx_mlm.tasks.base import Task


def _mlm() -> type["Task[Any]"]:
    from mlx_mlm.tasks.mlm import MaskedLMTask

    return MaskedLMTask


def _electra() -> type["Task[Any]"]:
    from mlx_mlm.tasks.electra import ElectraTask

    return ElectraTask


def _mae_lm() -> type["Task[Any]"]:
    from mlx_mlm.tasks.mae_lm import MaeLMTask

    return MaeLMTask


def _exlm() -> type["Task[Any]"]:
    from mlx_mlm.tasks.exlm import ExLMTask

    return ExLMTask


def _spanbert() -> type["Task[Any]"]:
    from mlx_mlm.tasks.spanbert import SpanBertTask

    return SpanBertTask


def _diffusion() -> type["Task[Any]"]:
    from mlx_mlm.tasks.diffusion import DiffusionTask

    return DiffusionTask


def _permutation() -> type["Task[Any]"]:
    from mlx_mlm.tasks.permutation import PermutationTask

    return PermutationTask


def _span_corruption() -> type["Task[Any]"]:
    from mlx_mlm.tasks.span_corruption import SpanCorruptionTask

    return SpanCorruptionTask


def _infilling() -> type["Task[Any]"]:
    from mlx_mlm.tasks.infilling import InfillingTask

    return InfillingTask


def _causal() -> type["Task[Any]"]:
    from mlx_mlm.tasks.causal import CausalTask

    return CausalTask


def _causal_then_masked() -> type["Task[Any]"]:
    from mlx_mlm.tasks.causal import CausalThenMaskedTask

    return CausalThenMaskedTask


def _unilm() -> type["Task[Any]"]:
    from mlx_mlm.tasks.unilm import UniLMTask

    return UniLMTask


def _sentences() -> type["Task[Any]"]:
    from mlx_mlm.tasks.sentences import SentencesTask

    return SentencesTask


def _distillation() -> type["Task[Any]"]:
    from mlx_mlm.tasks.distillation import DistillationTask

    return DistillationTask


def _tinybert() -> type["Task[Any]"]:
    from mlx_mlm.tasks.encoder_distillation import TinyBertTask

    return TinyBertTask


def _minilm() -> type["Task[Any]"]:
    from mlx_mlm.tasks.encoder_distillation import MiniLMTask

    return MiniLMTask


TASKS = {
    "mlm": TaskSpec(TrainSettings, _mlm),
    "electra": TaskSpec(TrainSettings, _electra),
    "mae-lm": TaskSpec(TrainSettings, _mae_lm),
    "exlm": TaskSpec(TrainSettings, _exlm),
    "diffusion": TaskSpec(TrainSettings, _diffusion),
    "spanbert": TaskSpec(TrainSettings, _spanbert),
    "permutation": TaskSpec(TrainSettings, _permutation),
    "span-corruption": TaskSpec(TrainSettings, _span_corruption),
    "infilling": TaskSpec(TrainSettings, _infilling),
    "causal": TaskSpec(TrainSettings, _causal),
    "causal-then-masked": TaskSpec(TrainSettings, _causal_then_masked),
    "unilm": TaskSpec(TrainSettings, _unilm),
    "sentences": TaskSpec(TrainSettings, _sentences),
    "distillation": TaskSpec(TrainSettings, _distillation),
    "tinybert": TaskSpec(TrainSettings, _tinybert),
    "minilm": TaskSpec(TrainSettings, _minilm),
    "classify": classify.TASK,
    "ner": ner.TASK,
    "embed": embed.TASK,
    "rerank": rerank.TASK,
    "qa": qa.TASK,
    "search": search.TASK,
    "relations": relations.TASK,
    "few-shot": few_shot.TASK,
    "generate": generate.TASK,
}
FINETUNING_TASKS = {name: spec for name, spec in TASKS.items() if issubclass(spec.settings, FinetuneSettings)}
LABELLED_TASKS = {name: spec for name, spec in FINETUNING_TASKS.items() if spec.reads_labels}


def settings_of(task: str) -> type[RunSettings]:
    """The settings of ``finetune TASK``."""
    if task not in FINETUNING_TASKS:
        raise MlxMlmError(f"There is no task {task!r}. The tasks are {', '.join(FINETUNING_TASKS)}.")
    return FINETUNING_TASKS[task].settings


def task_for(settings: RunSettings, masker: object = None) -> "Task[Any]":
    """The task of a run with these settings."""
    return TASKS[settings.task_name].load()(settings, masker)


def _predict_settings() -> type[TableOutputSettings]:
    """The settings of ``predict``: a subclass of every task's own."""
    own = [spec.predict_settings for spec in TASKS.values() if spec.predict_settings]
    bases = [base for base in dict.fromkeys(reversed(own)) if base is not InputSettings]
    return dataclasses.make_dataclass(
        "PredictSettings", [], bases=(TableOutputSettings, *bases), frozen=True, kw_only=True
    )


def _task_options() -> type[Settings]:
    """What ``eval`` takes for a fine-tuned model: ``--task``, and every task's ``eval_settings``, unset by default."""
    about = "Give this task's metrics, on labelled data. Default: what the model was fine-tuned for."
    fields: dict[str, Any] = {"task": ("task", str | None, setting(None, about, choices=tuple(FINETUNING_TASKS)))}
    fields |= {name: _unset_field(SearchEvalOptions, item) for name, item in declarations(SearchEvalOptions).items()}
    for spec in FINETUNING_TASKS.values():
        for name in (*spec.eval_settings, "data_checks"):
            fields.setdefault(name, _unset_field(spec.settings, declarations(spec.settings)[name]))
    return dataclasses.make_dataclass("TaskOptions", fields.values(), bases=(Settings,), frozen=True, kw_only=True)


def _inspect_settings() -> type[Settings]:
    """The settings of ``inspect``: those with which ``train`` and each fine-tuning task read their data."""
    about = "Read labelled data, as `finetune` does for this task. Default: plain text, as `train` reads it."
    fields: dict[str, Any] = {
        "data": ("data", tuple[str, ...], redeclared(RunSettings, "data")),
        "task": ("task", str | None, setting(None, about, choices=tuple(LABELLED_TASKS))),
        "samples": ("samples", int, setting(3, "How many examples to show.", minimum=0)),
    }
    common = (*declarations(ReadOptions), "valid_data", "valid_fraction")
    owners: list[tuple[type, Iterable[str]]] = [(RunSettings, common), (FinetuneSettings, ["data_checks"])]
    for spec in LABELLED_TASKS.values():
        left_out = {*declarations(StudentSettings), *spec.model_settings}
        owners.append((spec.settings, [name for name in declarations(spec.settings) if name not in left_out]))
    for settings, names in owners:
        declared = declarations(settings)
        for name in names:
            fields.setdefault(name, _unset_field(settings, declared[name]))
    return dataclasses.make_dataclass("InspectSettings", fields.values(), bases=(Settings,), frozen=True, kw_only=True)


def _unset_field(settings: type, item: Declaration) -> tuple[str, Any, Any]:
    """A field for ``make_dataclass``: a copy of a setting, with no value by default."""
    if item.repeated:
        return item.name, get_type_hints(settings)[item.name], redeclared(settings, item.name, default=())
    return item.name, item.kind | None, redeclared(settings, item.name, default=None)


PredictSettings = _predict_settings()
TaskOptions = _task_options()
InspectSettings = _inspect_settings()
