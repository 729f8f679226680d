"""Continue a model's masked-language-model training on your own text."""

import dataclasses
import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import write_text
from mlx_mlm.data.corpus import check_sources
from mlx_mlm.inference.evaluate import PathLike
from mlx_mlm.training.adapters import load_snapshot, save_result
from mlx_mlm.training.card import model_card
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.loop import Loop, resume_command
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.reporters import make_reporters
from mlx_mlm.training.run import Reporter, Run, TrainResult
from mlx_mlm.training.run_folder import CARD, RunFolder
from mlx_mlm.training.settings import DEFAULT_OUTPUT, TrainSettings, overridden
from mlx_mlm.training.settings.files import read_config_file


def train(
    data: PathLike | Sequence[PathLike] | None = None,
    *,
    config: str | os.PathLike[str] | None = None,
    callback: Callable[[dict[str, Any]], object] | None = None,
    masker: object = None,
    **options: Any,
) -> TrainResult:
    """Train on ``data``, and write a folder that transformers loads.

    The options are the flags of ``mlx-mlm train``, with underscores: ``model``, ``output``, ``steps``, and so on.
    They override those of the TOML file ``config``, and with ``resume`` both override the run's own.
    ``callback`` is given each line of metrics.jsonl as it is written.
    """
    began = time.monotonic()
    given = TrainSettings.canonical(options if data is None else {"data": data, **options})
    given = overridden(read_config_file(config) if config else {}, given)
    # Mistakes are reported before anything is touched. A resumed run may leave out its data.
    early = TrainSettings.build({"data": DEFAULT_OUTPUT, **given, "data_weight": ()} if given.get("resume") else given)
    folder, cluster = RunFolder(early.output), Cluster()
    with ExitStack() as stack:
        if cluster.leads:
            stack.enter_context(folder.held())
        record = cluster.share(folder.read_record() if cluster.leads and early.resume else None)[0]
        settings = TrainSettings.build(
            overridden(record["settings"] if record else {}, given) | {"output": early.output}
        )
        check_sources([*settings.data, *settings.valid_data])
        reporters = make_reporters(settings, callback) if cluster.leads else []
        run = prepare(settings, cluster, folder, record, began, masker)
        try:
            return _carry_out(run, reporters, stack)
        except OSError as error:
            steps = folder.checkpoints.steps()
            kept = f"The checkpoint of step {steps[0]} is kept. " if steps else ""
            raise MlxMlmError(
                f"Writing to {folder.path} failed: {error.strerror or error}. {kept}"
                f"When that is put right: {resume_command(run)}"
            ) from error


def _carry_out(run: Run, reporters: list[Reporter], stack: ExitStack) -> TrainResult:
    folder, state = run.folder, run.state
    if run.cluster.leads:
        if state.step == 0:
            folder.clear()
        folder.write_record(run.record)
        folder.rewind(state.step, state.latest_step)
    for reporter in reporters:
        stack.callback(reporter.close)
        reporter.start(run)
    loop = Loop(run, reporters)
    loop.train()

    best = run.settings.keep_best and state.best is not None
    result = TrainResult(
        output=folder.path,
        steps=state.step,
        result_step=state.best_step if best else state.step,
        tokens=state.tokens,
        seconds=state.seconds,
        before=state.before,
        after=state.best if best else state.latest,
        stopped_early=state.progress < 1,
    )
    if run.cluster.leads:
        _write_result(run, result)
    for reporter in reporters:
        reporter.finish(run, result)
    return result


def _write_result(run: Run, result: TrainResult) -> None:
    run.stepper.optimizer.state.clear()  # It is in the last checkpoint, and the best weights need room.
    if result.result_step != result.steps:
        checkpoint = run.folder.checkpoints.verified(result.result_step)
        if checkpoint is None:
            raise MlxMlmError(f"The best checkpoint is lost. For the last one: {resume_command(run)} --no-keep-best")
        run.pretrained.model.update(load_snapshot(checkpoint.folder, run.settings).model.parameters())
    save_result(run.pretrained, run.folder.path, run.settings)
    write_text(run.folder.path / CARD, model_card(run, result))
    run.folder.write_record(run.record | {"result": dataclasses.asdict(result) | {"output": str(result.output)}})
