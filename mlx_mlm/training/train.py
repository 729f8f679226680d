"""``train`` and ``finetune``: from settings to a finished run."""

import dataclasses
import errno
import logging
import os
import shlex
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from importlib import resources
from pathlib import Path
from typing import Any

from mlx_mlm import keywords
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import failures_explained
from mlx_mlm.common.files import is_finder_file, write_text
from mlx_mlm.common.macos import kept_awake
from mlx_mlm.common.outputs import in_use
from mlx_mlm.common.ownership import CARD
from mlx_mlm.common.settings import PathLike, Settings, declarations
from mlx_mlm.data.files import printable
from mlx_mlm.data.sources import check_sources
from mlx_mlm.keywords import Unpack
from mlx_mlm.ops import device
from mlx_mlm.ops.dispatch import keeping_paths
from mlx_mlm.pretrained.text_files import decode
from mlx_mlm.tasks import settings_of
from mlx_mlm.tasks.presets import SIZES
from mlx_mlm.tasks.settings import LENGTHS, RunSettings
from mlx_mlm.tasks.teaching import Student
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training import command_start, divergence
from mlx_mlm.training.adapters import save_result
from mlx_mlm.training.card import model_card
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.forgetting import measure_after
from mlx_mlm.training.interpolation import interpolate
from mlx_mlm.training.loop import Loop, deferred_stop, estimate, resume_command, saving_after_gpu_failure
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.reporters import make_reporters
from mlx_mlm.training.reporters.console import Console
from mlx_mlm.training.run import Reporter, Run, TrainResult
from mlx_mlm.training.run_folder import Record, RunFolder
from mlx_mlm.training.seeds import spreads_of
from mlx_mlm.training.timeline import now

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

logger = logging.getLogger(__name__)


def recipes() -> dict[str, Any]:
    """The file of each recipe, by name."""
    files = resources.files("mlx_mlm.training").joinpath("recipes").iterdir()
    found = (file for file in files if file.name.endswith(".toml") and not is_finder_file(file.name))
    return dict(sorted((file.name.removesuffix(".toml"), file) for file in found))


def read_config_file(path: str | os.PathLike[str], kind: type[Settings] = TrainSettings) -> dict[str, Any]:
    """Settings from a TOML file, whose keys are the flags' names. ``path`` can also be the name of a recipe."""
    try:
        file = Path(path).expanduser() if os.fspath(path).startswith("~/") else Path(path)
        raw = (file if file.is_file() else recipes().get(os.fspath(path), file)).read_bytes()
        text = decode(raw, "the file")
        return kind.canonical(tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n")))
    except OSError as error:
        raise MlxMlmError(
            f"The config file {path} cannot be read: {error.strerror}. "
            f"Give a TOML file, or a recipe: {', '.join(recipes())}."
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise MlxMlmError(f"{path} is not TOML in UTF-8: {error}. Write lines such as `batch-size = 16`.") from None
    except MlxMlmError as error:
        raise MlxMlmError(f"{path}: {error}") from None


def overridden(base: dict[str, Any], newer: dict[str, Any]) -> dict[str, Any]:
    """``base`` updated with ``newer``. Any of steps, epochs and time in ``newer`` replaces all three in ``base``."""
    if any(newer.get(name) is not None for name in LENGTHS):
        base = {name: value for name, value in base.items() if name not in LENGTHS}
    if newer.get("from_scratch") not in (None, *SIZES):  # A config.json names its own architecture.
        base = {name: value for name, value in base.items() if name != "architecture"}
    if base.get("model") and newer.get("model", base["model"]) != base["model"]:  # A revision is of one model.
        base = {name: value for name, value in base.items() if name != "revision"}
    return base | newer


_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def train(
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    masker: object = None,
    **options: Unpack[keywords.Train],
) -> TrainResult:
    """Train on ``data``, and write a folder that transformers loads.

    The options are the flags of ``mlx-mlm train``, with underscores: ``model``, ``output``, ``steps``, and so on.
    They override those of the TOML file ``config``, and with ``resume`` both override the run's own.
    ``callback`` is given each line of metrics.jsonl as it is written. ``masker`` replaces ``--masking``.
    """
    return _run(TrainSettings, options if data is None else {"data": data, **options}, config, callback, masker)


def finetune(
    task: str,
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    config: PathLike | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    **options: Unpack[keywords.Finetune],
) -> TrainResult:
    """Fine-tune a model on labelled ``data``. ``task`` is one of ``mlx-mlm finetune``, such as "classify" or "ner".

    The options are the flags of ``mlx-mlm finetune TASK``, with underscores. The rest is as for :func:`train`.
    """
    return _run(settings_of(task), options if data is None else {"data": data, **options}, config, callback)


def _run(
    kind: type[RunSettings],
    options: Mapping[str, Any],
    config: PathLike | None,
    callback: Callable[[dict[str, Any]], object] | None,
    masker: object = None,
) -> TrainResult:
    """Run ``train`` or ``finetune``. ``kind`` is the class of its settings."""
    began = command_start.get() or now()
    cluster = Cluster()
    with kept_awake(), cluster.coordinated(), failures_explained(), device.working_memory(), ExitStack() as stack:
        given = kind.canonical(options)
        from_file = read_config_file(config, kind) if config else {}
        if from_file.get("from_scratch") and given.get("model"):
            raise MlxMlmError(
                f"--config {config} trains from scratch, at rates that would ruin a trained model. "
                "Leave out --model, or adapt it with --config dapt."
            )
        settings, folder, record = _resolve_settings(kind, overridden(from_file, given), cluster)
        check_sources(settings.sources)
        if settings.dry_run:
            return TrainResult(
                folder.path, estimate=estimate(prepare(settings, cluster, folder, record, began, masker))
            )
        reporters = []
        if cluster.is_rank_zero:
            reporters = make_reporters(settings, callback)
            stack.enter_context(folder.locked_for_run())
            if settings.resume and folder.read_record() != record:
                raise in_use(folder.path)
        run = prepare(settings, cluster, folder, record, began, masker)
        if isinstance(run.task, Student) and run.task.settings.teacher and cluster.is_rank_zero:
            run.distillation = run.task.compare_with_teacher(run.pretrained)
        result = _train(run, reporters)
        return _with_other_seeds(run, result) if settings.seed_count > 1 else result


def _train(run: Run, reporters: Sequence[Reporter]) -> TrainResult:
    loop, folder = Loop(run, reporters), run.folder
    try:
        with ExitStack() as stack, saving_after_gpu_failure(loop):
            return _train_and_save(loop, stack)
    except OSError as error:
        if error.errno not in _DISK_ERRORS and not str(error.filename).startswith(str(folder.path)):
            raise
        steps = folder.checkpoints.steps()
        kept = f"The checkpoint of step {steps[0]} is kept. " if steps else ""
        raise MlxMlmError(
            f"Writing to {folder.path} failed: {error.strerror or error}. {kept}"
            f"When that is fixed: {resume_command(run)}"
        ) from error


def _with_other_seeds(first: Run, result: TrainResult) -> TrainResult:
    """Repeat a finished run with the following seeds. Only their metrics are kept, in run.json, for ``--resume``."""
    settings, cluster = first.settings, first.cluster
    assert result.after
    valid_for = [settings.length, settings.patience, settings.keep_best]  # what a resumed run may change
    if first.record.get("other_seeds", {}).get("valid_for") != valid_for:
        first.record["other_seeds"] = {"valid_for": valid_for, "metrics": []}
    metrics = first.record["other_seeds"]["metrics"]
    first.objective.model.clear()  # The next run needs its memory.
    first.pretrained.model.clear()
    while len(metrics) < settings.seed_count - 1:
        seed = (settings.seed + len(metrics) + 1) % 2**32
        logger.info("Run %d of %d, with seed %d.", len(metrics) + 2, settings.seed_count, seed)
        with tempfile.TemporaryDirectory() as output:
            changes: dict[str, Any] = {"seed": seed, "output": output, "report_to": (), "resume": False}
            run = prepare(dataclasses.replace(settings, **changes), cluster, RunFolder(output), None, now())
            run.resumed_in = settings.output
            metrics.append(_train(run, [Console()] if cluster.is_rank_zero else []).after)
            del run
        if cluster.is_rank_zero:
            first.folder.write_record(first.record | {"result": result.as_dict()})
    result = dataclasses.replace(result, seeds=spreads_of([result.after, *metrics[: settings.seed_count - 1]]))
    if cluster.is_rank_zero:
        first.folder.write_record(first.record | {"result": result.as_dict()})
    return result


def _resolve_settings(
    kind: type[RunSettings], given: dict[str, Any], cluster: Cluster
) -> tuple[RunSettings, RunFolder, Record | None]:
    """The settings: those ``given`` override those of the run to resume. Nothing is downloaded or written."""
    declared = declarations(kind)
    output = declared["output"].check(given.get("output", kind.output))
    folder = RunFolder(output)
    record = None
    if cluster.is_rank_zero:
        folder.check()
        if declared["resume"].check(given.get("resume", False)) and not given.get("overwrite"):
            record = folder.read_record()
            if record is None and not given.get("data"):
                raise MlxMlmError(f"There is no run to resume in {output}. Check --output, or start one with --data.")
    record = cluster.share(record)[0]
    if record and (command := record.get("command", "train")) != kind.command:
        raise MlxMlmError(
            f"The run in {output} is not one of `mlx-mlm {kind.command}`. "
            f"Use `mlx-mlm {printable(str(command), 40)} --resume`."
        )
    if record and (unknown := sorted(record["settings"].keys() - declared.keys())):
        raise MlxMlmError(
            f"The run in {output} was made by mlx-mlm {record.get('mlx_mlm')}, with settings that this release does "
            f"not have: {', '.join(unknown)}. Upgrade mlx-mlm."
        )
    settings = kind.build(overridden(record["settings"] if record else {}, given) | {"output": output})
    return settings, folder, record


def _train_and_save(loop: Loop, stack: ExitStack) -> TrainResult:
    run, reporters = loop.run, loop.reporters
    folder, state = run.folder, run.state
    if run.cluster.is_rank_zero:
        if state.step == 0:
            run.timeline.check_time()
            folder.start(run.record)
        folder.write_record(run.record)
        folder.rewind(state.step, state.latest_step)
        # Keep the same kernels, so that rounding is the same. The other ranks choose theirs for their own chips.
        stack.enter_context(keeping_paths(state.paths))
    for reporter in reporters:
        stack.callback(reporter.close)
        reporter.start(run)
    loop.begin()
    # Signals stay deferred after the last step, so that the result is still written.
    loop.train(stack.enter_context(deferred_stop()))

    best = state.best is not None and (run.settings.keep_best or divergence.ends_with_best(run))
    result = TrainResult(
        output=folder.path,
        steps=state.step,
        result_step=state.best_step if best else state.step,
        tokens=state.tokens,
        seconds=state.seconds,
        before=state.before,
        after=state.best if best else state.latest,
        stopped_early=state.progress < 1,
        distillation=run.distillation,
        try_it=run.task.wording.command.replace("{}", shlex.quote(str(folder.path))),
    )
    if run.cluster.is_rank_zero:
        result = _write_result(run, result)
    for reporter in reporters:
        reporter.finish(run, result)
    if run.cluster.is_rank_zero or not run.settings.trained_shares:  # Only rank 0 has evaluated a mix of weights.
        divergence.warn_if_worse(run, result.after, resume_command(run, " --keep-best"))
    return result


def _write_result(run: Run, result: TrainResult) -> TrainResult:
    run.stepper.optimizer.state.clear()  # It is in the last checkpoint, and loading the best weights needs memory.
    if result.result_step != result.steps:
        checkpoint = run.folder.checkpoints.verified(result.result_step)
        if checkpoint is None:
            flag = " --no-keep-best" if run.settings.keep_best else " --no-recover"
            raise MlxMlmError(f"The best checkpoint is lost. For the last one: {resume_command(run, flag)}")
        divergence.restore_weights(run, checkpoint)
    result = interpolate(run, result)
    run.objective.write_back_weights()
    result = dataclasses.replace(result, general=measure_after(run))
    with run.folder.writing_result() as staging:
        save_result(run.pretrained, staging, run.folder.path, run.settings)
        run.task.save_beside(run.pretrained, run.objective, staging)
        device.check_work()
        write_text(staging / CARD, model_card(run, result))
    run.folder.write_record(run.record | {"result": result.as_dict()})
    return result
