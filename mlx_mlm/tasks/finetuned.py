"""Using a fine-tuned model: ``predict`` and ``evaluate_task``."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.settings import PathLike, declarations
from mlx_mlm.data.sources import check_sources
from mlx_mlm.inference.inputs import file_inputs, given_texts
from mlx_mlm.inference.masked_text import check_text
from mlx_mlm.inference.settings import EvalSettings, InputSettings, MistakeOptions, TableOutputSettings
from mlx_mlm.keywords import Unpack
from mlx_mlm.models.config import Ability
from mlx_mlm.ops import device
from mlx_mlm.pretrained.generation_kind import knows_pairs, refuse_causal
from mlx_mlm.pretrained.loading import Pretrained, load_for, settings_and_model
from mlx_mlm.tasks import FINETUNING_TASKS, PredictSettings, TaskOptions, settings_of, task_for
from mlx_mlm.tasks.base import Finetuning, Result, Task
from mlx_mlm.tasks.classify.zero_shot import ZeroShot
from mlx_mlm.tasks.measuring import TaskMetrics as TaskMetrics
from mlx_mlm.tasks.measuring import measured
from mlx_mlm.tasks.measuring import task_of as task_of
from mlx_mlm.tasks.prediction_files import checked_output, predict_to_file
from mlx_mlm.tasks.spec import SavedModel, TaskSpec

TaskEvalSettings: type[EvalSettings] = dataclasses.make_dataclass(
    "TaskEvalSettings", [], bases=(MistakeOptions, TaskOptions, EvalSettings), frozen=True, kw_only=True
)


def predict(texts: str | Iterable[str | Sequence[str]] | None = None, **options: Unpack[keywords.Predict]) -> list[Any]:
    """Run a fine-tuned model over ``texts``, each a text or a pair; or over the records of ``data``.

    The options are the flags of ``mlx-mlm predict``, with underscores. ``model`` is a Hub id, a folder, or what
    ``load_finetuned`` returned. With ``output``, the input's rows are also written there, with their results.
    """
    return list(stream_predictions(texts, **options))


def stream_predictions(texts: Any = None, **options: Unpack[keywords.Predict]) -> Iterator[Result]:
    """As :func:`predict`, but results come as they are ready. The file ``output`` appears after the last one."""
    settings, loaded = settings_and_model(PredictSettings, options)
    given = given_texts(texts, settings)
    flags = _task_flags(settings)
    if not (loaded or settings.model) and "--labels" in flags:
        raise MlxMlmError("--labels needs a --model, such as cross-encoder/nli-deberta-v3-xsmall or a masked LM.")
    if not (loaded or settings.model):
        raise MlxMlmError("Name a fine-tuned model with --model, such as the --output of `mlx-mlm finetune`.")
    if not any(_takes(spec, flags) for spec in FINETUNING_TASKS.values()):
        raise MlxMlmError(f"No task takes {' with '.join(flags)}. Keep only the flags that suit the model.")
    path = checked_output(settings)
    pretrained = loaded or load_for(settings.locate(str(settings.model)), None, mapped=True)
    task: type[Task[Any]] = ZeroShot if "--labels" in flags else _predicting_task(pretrained, flags).load()
    assert issubclass(task, Finetuning)
    with device.working_memory():
        if path:
            yield from predict_to_file(task, pretrained, given, settings, path)
        elif given is not None:
            yield from task.predict(pretrained, given, settings)
        else:
            inputs = file_inputs(settings, functools.partial(task.read_inputs, settings=settings))
            yield from task.predict(pretrained, (each.texts for each in inputs), settings)


def _task_flags(settings: InputSettings) -> list[str]:
    """The flags that were given and that only some tasks take. Those that hold a text are checked."""
    shared = declarations(TableOutputSettings)
    flags = []
    for name, item in declarations(type(settings)).items():
        value = getattr(settings, name)
        if name not in shared and value != item.default:
            flags.append(item.flag)
            if value and isinstance(value, str):
                check_text(value)
    return flags


def _takes(spec: TaskSpec, flags: Iterable[str]) -> bool:
    """Whether a task predicts, and has all these flags."""
    if spec.predict_settings is None:
        return False
    return set(flags) <= {item.flag for item in declarations(spec.predict_settings).values()}


def own_task(pretrained: Pretrained) -> TaskSpec | None:
    """The task with which a loaded model predicts, if it has one."""
    saved = SavedModel(pretrained.name, pretrained.folder, pretrained.config, pretrained.config_keys)
    same_head = (spec for spec in FINETUNING_TASKS.values() if spec.predict_settings and spec.head == pretrained.task)
    return next((spec for spec in same_head if spec.recognizes(saved)), None)


def _other_uses(pretrained: Pretrained) -> str:
    if Ability.DECODES in pretrained.config.abilities:
        return "Choose another --model; or use `mlx-mlm generate` or `mlx-mlm fill-mask`."
    others = "--labels, `mlx-mlm fill-mask` or `mlx-mlm embed`" if pretrained.fills_masks else "`mlx-mlm embed`"
    return f"Make it one with `mlx-mlm finetune`; or use {others}."


def _predicting_task(pretrained: Pretrained, flags: list[str]) -> TaskSpec:
    """The model's own task; or another with the same head, if only that one takes the ``flags``."""
    predicting = [spec for spec in FINETUNING_TASKS.values() if spec.predict_settings]
    same_head = [spec for spec in predicting if spec.head == pretrained.task]
    own = own_task(pretrained)
    if own is None and knows_pairs(pretrained.config_keys):
        raise MlxMlmError(f"{pretrained.name} writes text. Use `mlx-mlm generate` in place of `predict`.")
    if own is None:
        refuse_causal(pretrained.config_keys, pretrained.name, "predict labels")
        *nouns, last = (spec.noun for spec in predicting)
        raise MlxMlmError(f"{pretrained.name} is no {', '.join(nouns)} or {last}. {_other_uses(pretrained)}")
    for spec in (own, *same_head):
        if _takes(spec, flags):
            return spec
    unsuited = next(flag for flag in flags if not _takes(own, [flag]))
    raise MlxMlmError(f"{pretrained.name} is a {own.noun}. Leave out {unsuited}, which is for other tasks.")


def evaluate_task(data: PathLike | Sequence[PathLike], **options: Unpack[keywords.EvaluateTask]) -> TaskMetrics:
    """The metrics of a fine-tuned model on labelled ``data``, computed as in its run, and the count of ``examples``.

    The options are the flags of ``mlx-mlm eval``, with underscores. ``model`` is a Hub id or a folder.
    """
    given = TaskEvalSettings.build({"data": data, **options})
    check_sources(given.data)
    values = dataclasses.asdict(given)
    task = values["task"] or task_of(given.locate(given.model))
    if task is None:
        raise MlxMlmError(
            f"{given.model} is not fine-tuned for a task. Give --task: one of {', '.join(FINETUNING_TASKS)}."
        )
    if task == "search":
        return _evaluate_search(values, TaskEvalSettings.canonical(options).keys())
    kind = settings_of(task)
    eval_only = ("task", "batch_size", "dtype", "quantize", "mistakes")
    chosen = {name: value for name, value in values.items() if value not in (None, ()) and name not in eval_only}
    if unknown := chosen.keys() - declarations(kind).keys():
        raise MlxMlmError(f"--{unknown.pop().replace('_', '-')} means nothing to the task {task}. Leave it out.")
    job = task_for(kind.build(chosen))
    assert isinstance(job, Finetuning)
    job.read_test_data()
    items = job.items.valid
    pretrained = job.trained_model()
    job.resolve_settings(pretrained)
    if not (found := job.examples(pretrained, job.items.valid, training=False)):
        raise MlxMlmError(f"There is nothing to measure in {', '.join(given.data)}. Give other --data.")
    result = measured(job, pretrained, found, given.batch_size, given.dtype, values["mistakes"], given.quantize)
    result["examples"] = len(items)
    return result


def _evaluate_search(values: dict[str, Any], given: Iterable[str]) -> TaskMetrics:
    """``given`` names the settings that the caller chose. Search has another default model than other tasks."""
    from mlx_mlm.retrieval.evaluation import evaluate_search
    from mlx_mlm.retrieval.settings import SearchEvalSettings

    names = {"data", *given} - {"task", "mistakes"}
    chosen = {name: values[name] for name in names if values[name] not in (None, ())}
    if unknown := chosen.keys() - declarations(SearchEvalSettings).keys():
        raise MlxMlmError(f"--{unknown.pop().replace('_', '-')} means nothing to the task search. Leave it out.")
    return TaskMetrics(evaluate_search(SearchEvalSettings(**chosen)))
