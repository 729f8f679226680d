"""From settings to a run that is ready to train, new or resumed. Nothing in the run folder is changed here."""

import dataclasses
import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlx.utils import tree_flatten

from mlx_mlm import __version__
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.outputs import expanded, is_same, places_of
from mlx_mlm.common.settings import declarations
from mlx_mlm.data.options import ReadOptions
from mlx_mlm.inference.settings import GeneralOptions
from mlx_mlm.models.layers import compute_in
from mlx_mlm.ops import device
from mlx_mlm.ops.dispatch import keeping_paths
from mlx_mlm.pretrained.families.base import MASKED_LM
from mlx_mlm.pretrained.generation_kind import DECODER, GenerationKind, generation_kind, with_generation_kind
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.pretrained.model_names import LocationSettings
from mlx_mlm.tasks import task_for
from mlx_mlm.tasks.base import Task, name_of
from mlx_mlm.tasks.settings import LENGTHS, MemorySettings, ReportSettings, RunSettings
from mlx_mlm.training.adapters import adapted, load_snapshot
from mlx_mlm.training.checkpoints import Checkpoint, State
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.defaults import Defaults, apply_defaults, defaults_for, describe_choices
from mlx_mlm.training.forgetting import read_general_text
from mlx_mlm.training.plan import make_plan
from mlx_mlm.training.run import Run
from mlx_mlm.training.run_folder import CLEARING, Record, RunFolder
from mlx_mlm.training.step import Precision, Stepper, default_dtype
from mlx_mlm.training.timeline import Timeline

logger = logging.getLogger(__name__)


UNRECORDED = ("resume", "overwrite", "dry_run")  # They are about one command, not about the run.
# Settings that do not change what is learned.
CHANGEABLE = {
    *UNRECORDED,
    *("output", "eval_every", "save_every", "keep_checkpoints", "patience", "keep_best"),
    *("data_checks", "recover", "seeds"),
    *declarations(MemorySettings),
    *declarations(ReportSettings),
    *declarations(GeneralOptions),
}
_MODEL = {"model", *declarations(LocationSettings)}
# For these, the files' content is compared and not their names, so that files may move.
COMPARED_BY_CONTENT = {*_MODEL, "data", "valid_data", "unlabelled", "deduplicate", *declarations(ReadOptions)}
_START_AGAIN = "to start again, use --overwrite in place of --resume, or another --output."


def _absolute(source: str) -> str:
    path = os.path.expanduser(source)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if source != "-" and os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return str(Path(path).absolute())
    return str(Path(glob.escape(str(Path.cwd())), path)) if any(mark in source for mark in "*?[") else source


def recorded_settings(settings: RunSettings) -> dict[str, Any]:
    """The settings for run.json, with paths that mean the same from any working folder."""
    values = {name: value for name, value in settings.as_dict().items() if name not in UNRECORDED}
    for name, item in declarations(type(settings)).items():
        if item.path and values[name] is not None:
            values[name] = [*map(_absolute, values[name])] if item.repeated else _absolute(values[name])
    return values


def learning_settings(settings: RunSettings) -> dict[str, Any]:
    """The settings that change what is learned from a given model and data."""
    return {
        name: value for name, value in settings.as_dict().items() if name not in {*CHANGEABLE, *COMPARED_BY_CONTENT}
    }


def _changes(record: Record, settings: RunSettings, names: set[str]) -> list[str]:
    def shown(value: Any) -> str:
        return ", ".join(map(str, value)) if value and isinstance(value, list | tuple) else str(value)

    old = recorded_settings(type(settings).build(record["settings"]))
    new = recorded_settings(settings)
    return [
        f"{item.flag} was {'not set' if old[name] in (None, (), []) else shown(old[name])} "
        f"and is now {shown(new[name])}"
        for name, item in declarations(type(settings)).items()
        if name in names and old[name] != new[name]
    ]


def check_settings(record: Record, settings: RunSettings, masker: object = None) -> None:
    """Refuse to resume with settings that change what is learned."""
    changes = _changes(record, settings, learning_settings(settings).keys() - set(LENGTHS))
    if (was := record.get("masker")) != (now := name_of(masker)):
        changes.append(f"the masker given to train() was {was or 'none'} and is now {now or 'none'}")
    if changes:
        raise MlxMlmError(
            f"The run in {settings.output} had other settings: {'; '.join(changes)}. "
            f"Go back to those, or {_START_AGAIN}"
        )


def check_model(record: Record, task: Task) -> None:
    """Refuse to resume if the base model has changed. It may be missing: a checkpoint has all the weights.

    A run from scratch takes its config and its tokenizer from the checkpoint.
    """
    settings = task.settings
    was = record["settings"]["model"]
    now = recorded_settings(settings)["model"]
    relocated = _changes(record, settings, _MODEL - {"model"})
    same_place = not relocated and (was == now or was == str(Path(now).absolute()))
    if same_place and not (now and Path(now).is_dir()):
        return
    if task.starting_model().fingerprint != record["fingerprints"].get("model"):
        change = f"the model in {now} has changed" if same_place else "; ".join(_changes(record, settings, _MODEL))
        raise MlxMlmError(
            f"The run in {settings.output} began from other weights: {change}. Go back, or {_START_AGAIN}"
        )


def check_companions(record: Record, settings: RunSettings, fingerprints: dict[str, str]) -> None:
    """Refuse to resume if a teacher or a generator has changed, since it is read again."""
    for name, fingerprint in fingerprints.items():
        if fingerprint != record["fingerprints"].get(name):
            raise MlxMlmError(
                f"The {name}, {getattr(settings, name)}, has changed since the run in {settings.output} began. "
                f"Go back to the same one, or {_START_AGAIN}"
            )


def check_data(record: Record, settings: RunSettings, fingerprint: str) -> None:
    if fingerprint != record["fingerprints"].get("data"):
        sources = ", ".join(filter(None, [*settings.sources, getattr(settings, "terms", None)]))
        cause = "; ".join(_changes(record, settings, COMPARED_BY_CONTENT - _MODEL))
        raise MlxMlmError(
            f"The data has changed since the run in {settings.output} began: "
            f"{cause or f'{sources} no longer gives the same documents'}. Go back to the same text, or {_START_AGAIN} "
            "If nothing has changed, an earlier release may have read the files with another --encoding or --delimiter."
        )


def change_length(settings: RunSettings, state: State) -> None:
    """Record the run's length, and log a message if it has changed."""
    if state.length not in (None, settings.length):
        logger.info(
            "The run's length was %s and is now %s. From here on, the learning rate follows the new schedule.",
            *(state.length, settings.length),
        )
        state.stale, state.latest_progress = 0, state.progress
    state.length = settings.length


def find_checkpoint(folder: RunFolder, task: Task, record: Record | None) -> Checkpoint | None:
    """The checkpoint to resume from, or None if the run may start from the beginning in this folder."""
    settings = task.settings
    if settings.overwrite or not (settings.resume or settings.dry_run):
        folder.check_is_run()
    if folder.is_empty() or (record and record.get(CLEARING)) or settings.overwrite:
        return None
    if settings.dry_run and not settings.resume:
        logger.warning("%s is not empty, so the real run needs --resume, --overwrite or another --output.", folder.path)
        return None
    if not settings.resume:
        raise MlxMlmError(
            f"{folder.path} is not empty. Continue the run in it with --resume, replace it with --overwrite, "
            "or choose another --output."
        )
    if record is None:
        raise MlxMlmError(f"{folder.path} is not empty, and holds no run to resume. Choose another --output.")
    checkpoint = folder.checkpoints.newest()
    if checkpoint is None and record.get("result"):
        raise MlxMlmError(
            f"The run in {folder.path} is finished, and its checkpoints are gone. To train its result further, "
            f"give --model {folder.path} and another --output."
        )
    if checkpoint:
        check_settings(record, settings, task.masker)
        check_model(record, task)
    return checkpoint


def prepare(
    settings: RunSettings,
    cluster: Cluster,
    folder: RunFolder,
    record: Record | None,
    began: float,
    masker: object = None,
) -> Run:
    """``record`` is the run.json of the run to resume, if there is one. ``began`` is when the command started."""
    given, task = settings, task_for(settings, masker)
    checkpoint = find_checkpoint(folder, task, record) if cluster.is_rank_zero else None
    saved = cluster.share(dataclasses.asdict(checkpoint.state) if checkpoint else None)[0]
    state = State(**saved or {})
    pretrained = load_snapshot(checkpoint.folder, settings) if checkpoint else adapted(task.starting_model(), settings)
    earlier = {key: value for key, value in (record or {}).items() if saved and key != "result"}
    task.resume_state |= earlier.get("method", {})
    settings = task.resolve_settings(pretrained)
    _record_generation_kind(pretrained, task.generation_kind(pretrained))
    # Every machine takes part in this, even one that was given a dtype.
    default = default_dtype([model.config for model in (pretrained, *task.companions.values())], cluster)
    dtype = settings.dtype or default
    settings = task.settings = dataclasses.replace(settings, dtype=dtype)
    if cluster.is_rank_zero:
        read = [*task.companions.values(), *([] if checkpoint else [pretrained])]
        _protect_inputs(folder, settings, [path for model in read for path in model.files])
    companions = {name: model.fingerprint for name, model in task.companions.items()}
    if checkpoint and record:
        check_companions(record, settings, companions)

    corpus = task.read(pretrained)
    if checkpoint and record:
        check_data(record, settings, corpus.fingerprint)
        fingerprints = record["fingerprints"]
    else:
        fingerprints = {"data": corpus.fingerprint, "model": pretrained.fingerprint, **companions}
    _check_machines_agree(cluster, settings, fingerprints)
    task.check_data(corpus)
    if corpus.valid is None and (settings.patience or settings.keep_best):
        raise MlxMlmError("--patience and --keep-best need held-out data, and there is none. Give --valid-data.")
    if corpus.valid is None and settings.seed_count > 1:
        raise MlxMlmError("--seeds compares held-out metrics, and there is no held-out data. Give --valid-data.")

    train_rows = task.rows(pretrained, corpus.train, training=True)
    valid_rows = None if corpus.valid is None else task.rows(pretrained, corpus.valid, training=False)
    if not saved:
        defaults = Defaults(*cluster.share(defaults_for(settings, pretrained.config, train_rows, cluster.size))[0])
        state.default_rate = defaults.learning_rate
        apply_defaults(task, pretrained.model, defaults)
        describe_choices(given, task.settings)
    settings = task.settings
    assert settings.batch_size
    batch_size = min(settings.batch_size, len(train_rows))
    compute_in(pretrained.model, device.array_dtype(dtype))
    objective = task.objective(pretrained, corpus)
    models = [objective.model, *(companion.model for companion in task.companions.values())]
    precision = Precision(dtype, models, state)
    # The memory that the loss takes depends on its path.
    with keeping_paths(state.paths if cluster.is_rank_zero else {}):
        plan = make_plan(
            settings, objective, train_rows, batch_size=batch_size, machines=cluster.size, earlier=earlier.get("plan")
        )
    # Every machine must use the same micro-batch size.
    plan = plan._replace(micro_batch_size=min(cluster.share(plan.micro_batch_size)))
    objective.set_checkpointing(plan.checkpointing)
    stepper = Stepper(objective, settings, cluster, precision)
    if saved:
        stepper.restore(checkpoint)
    timeline = Timeline(
        settings,
        state,
        rows=len(train_rows),
        batch_size=batch_size,
        model_bytes=sum(value.nbytes for value in dict(tree_flatten(objective.model.parameters())).values()),
        trained_bytes=sum(value.nbytes for value in stepper.parameters().values()),
        began=began,
    )
    change_length(settings, state)
    current = {
        "mlx_mlm": __version__,
        "command": settings.command,
        "method": task.resume_state,
        "settings": recorded_settings(settings),
        "fingerprints": fingerprints,
        "plan": [plan.micro_batch_size, plan.checkpointing],
    }
    run = Run(
        settings=settings,
        cluster=cluster,
        folder=folder,
        record=earlier | current | ({} if masker is None else {"masker": name_of(masker)}),
        pretrained=pretrained,
        task=task,
        corpus=corpus,
        train_rows=train_rows,
        valid_rows=valid_rows,
        batch_size=batch_size,
        plan=plan,
        objective=objective,
        stepper=stepper,
        state=state,
        timeline=timeline,
    )
    run.general_text = read_general_text(run)
    return run


def _record_generation_kind(pretrained: Pretrained, kind: GenerationKind | None) -> None:
    old = generation_kind(pretrained.config_keys, pretrained.name)
    if kind == old:
        return
    if old and old.kind != DECODER and not kind and pretrained.task == MASKED_LM:
        logger.warning(
            "%s writes text, and the result of this run will not. To keep that, use --objective %s.",
            *(pretrained.name, old.kind),
        )
    if old and old.kind != DECODER:  # Its generation config was for another way of writing.
        pretrained.generation_config = None
    pretrained.config_keys = with_generation_kind(pretrained.config_keys, kind)
    pretrained.portable = False  # An adapter has no config.json, so it needs a base with the new one.


def _check_machines_agree(cluster: Cluster, settings: RunSettings, fingerprints: dict[str, str]) -> None:
    steering = ("patience", "dry_run", "recover", "seeds")  # Machines that differed in these would wait for each other.
    flags = learning_settings(settings) | {name: getattr(settings, name, None) for name in steering}
    first, *others = cluster.share(flags | fingerprints)
    for rank, other in enumerate(others, 1):
        if different := [f"--{name.replace('_', '-')}" for name in first if other.get(name) != first[name]]:
            raise MlxMlmError(
                f"Rank {rank} differs from rank 0 in {', '.join(different)}. "
                "Give every machine the same files, the same settings and the same release of mlx-mlm."
            )


def _protect_inputs(folder: RunFolder, settings: RunSettings, model_files: Sequence[Path]) -> None:
    folder.protect(model_files)
    for source in (*settings.sources, *getattr(settings, "general_data", ())):
        folder.protect(places_of(source))
        if is_same(folder.path, expanded(source)):
            raise MlxMlmError(f"{folder.path} is part of the data in {source}. Choose another --output.")
    if settings.overwrite or settings.resume:
        folder.refuse_conflicting_files(new=settings.overwrite, adapter=bool(settings.lora_rank))
