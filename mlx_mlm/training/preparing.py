"""From settings to a run that is ready to train. Nothing in the run folder is changed here."""

import dataclasses
import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_mlm import __version__
from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.models.layers import MaskedLM, compute_in
from mlx_mlm.pretrained.loading import Pretrained
from mlx_mlm.training import resuming
from mlx_mlm.training.adapters import adapted, load_snapshot
from mlx_mlm.training.checkpoints import Checkpoint
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.methods import method_for
from mlx_mlm.training.methods.base import Method, name_of
from mlx_mlm.training.plan import make_plan
from mlx_mlm.training.precision import Precision, default_dtype
from mlx_mlm.training.run import Run
from mlx_mlm.training.run_folder import CLEARING, RECORD, Record, RunFolder
from mlx_mlm.training.settings.run import RunSettings
from mlx_mlm.training.state import State
from mlx_mlm.training.step import Stepper
from mlx_mlm.training.timeline import Timeline

logger = logging.getLogger(__name__)


def find_checkpoint(folder: RunFolder, method: Method, record: Record | None) -> Checkpoint | None:
    """The checkpoint to go on from, or None if the run may start from the beginning in this folder."""
    settings = method.settings
    if folder.is_empty() or (record and record.get(CLEARING)):
        return None
    if settings.overwrite:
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
        resuming.check_settings(record, settings, method.masker)
        resuming.check_model(record, method)
    return checkpoint


def _resolved(method: Method, pretrained: Pretrained, cluster: Cluster) -> RunSettings:
    settings = method.resolved(pretrained)
    # Every machine takes part in this, even one that was given a dtype.
    default = default_dtype([model.config for model in (pretrained, *method.companions.values())], cluster)
    method.settings = dataclasses.replace(
        settings,
        max_seq_length=settings.row_length(pretrained.config.max_length),
        dtype=settings.dtype or default,
    )
    return method.settings


def prepare(
    settings: RunSettings,
    cluster: Cluster,
    folder: RunFolder,
    record: Record | None,
    began: float,
    masker: object = None,
) -> Run:
    """``record`` is that of the run to resume, if there is one; ``began`` is when the command did."""
    method = method_for(settings, masker)
    checkpoint = find_checkpoint(folder, method, record) if cluster.leads else None
    saved = cluster.share(dataclasses.asdict(checkpoint.state) if checkpoint else None)[0]
    state = State(**saved or {})
    pretrained = (
        load_snapshot(checkpoint.folder, settings) if checkpoint else adapted(method.starting_model(), settings)
    )
    kept = {key: value for key, value in (record or {}).items() if saved and key != "result"}
    method.memo |= kept.get("method", {})
    settings = _resolved(method, pretrained, cluster)
    assert settings.dtype
    if cluster.leads:
        read = [*method.companions.values(), *([] if checkpoint else [pretrained])]
        _protect_inputs(folder, settings, [path for model in read for path in model.files])
    companions = {name: model.fingerprint for name, model in method.companions.items()}
    if checkpoint and record:
        resuming.check_companions(record, settings, companions)

    corpus = method.read(pretrained)
    if checkpoint and record:
        resuming.check_data(record, settings, corpus.fingerprint)
        fingerprints = record["fingerprints"]
    else:
        fingerprints = {"data": corpus.fingerprint, "model": pretrained.fingerprint, **companions}
    _check_alike(cluster, settings, fingerprints)
    if corpus.train.unknown == corpus.train.tokens:
        raise MlxMlmError(f"No word of this text is in the vocabulary of {settings.origin}. Choose another --model.")
    if corpus.valid is None and (settings.patience or settings.keep_best):
        raise MlxMlmError("--patience and --keep-best need held-out text, and there is none. Give --valid-data.")

    train_rows = method.rows(pretrained, corpus.train, training=True)
    valid_rows = None if corpus.valid is None else method.rows(pretrained, corpus.valid, training=False)
    batch_size = min(settings.batch_size, len(train_rows))
    compute_in(pretrained.model, getattr(mx, settings.dtype))
    objective = method.objective(pretrained, corpus)
    models = [objective.model, *(companion.model for companion in method.companions.values())]
    precision = Precision(settings.dtype, models, state)
    plan = make_plan(
        settings, objective, train_rows, batch_size=batch_size, machines=cluster.size, earlier=kept.get("plan")
    )
    # Every machine must cut a step's rows alike.
    plan = plan._replace(micro_batch_size=min(cluster.share(plan.micro_batch_size)))
    for part in objective.model.modules():
        if isinstance(part, MaskedLM):
            part.checkpointing = plan.checkpointing
    stepper = Stepper(objective, settings, cluster, precision)
    if saved:
        _restore(stepper, checkpoint, cluster)
    timeline = Timeline(
        settings,
        state,
        rows=len(train_rows),
        batch_size=batch_size,
        model_bytes=sum(value.nbytes for value in dict(tree_flatten(objective.model.parameters())).values()),
        trained_bytes=sum(value.nbytes for value in stepper.parameters().values()),
        began=began,
    )
    resuming.change_length(settings, state)
    own = {
        "mlx_mlm": __version__,
        "command": settings.command,
        "method": method.memo,
        "settings": resuming.recorded_settings(settings),
        "fingerprints": fingerprints,
        "plan": [plan.micro_batch_size, plan.checkpointing],
    }
    return Run(
        settings=settings,
        cluster=cluster,
        folder=folder,
        record=kept | own | ({} if masker is None else {"masker": name_of(masker)}),
        pretrained=pretrained,
        method=method,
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


def _check_alike(cluster: Cluster, settings: RunSettings, fingerprints: dict[str, str]) -> None:
    flags = resuming.learning_settings(settings) | {"patience": settings.patience, "dry_run": settings.dry_run}
    leader, *others = cluster.share(flags | fingerprints)
    for rank, other in enumerate(others, 1):
        if unlike := [f"--{name.replace('_', '-')}" for name in leader if other.get(name) != leader[name]]:
            raise MlxMlmError(
                f"Rank {rank} differs from rank 0 in {', '.join(unlike)}. "
                "Give every machine the same files, the same settings and the same release of mlx-mlm."
            )


def _protect_inputs(folder: RunFolder, settings: RunSettings, model_files: Sequence[Path]) -> None:
    folder.protect(model_files)
    own_files = not folder.is_empty() and not (folder.path / RECORD).exists()
    for source in map(os.path.expanduser, (*settings.data, *settings.valid_data)):
        path = Path(source)
        folder.protect([path, *map(Path, glob.iglob(source, recursive=True))])  # noqa: PTH207
        inside = os.path.isdir(path) and folder.path.resolve().is_relative_to(path.resolve())  # noqa: PTH112
        if inside and (own_files or folder.path.resolve() == path.resolve()):
            raise MlxMlmError(f"{folder.path} is part of the data in {source}. Choose another --output.")
    if settings.overwrite:
        folder.check_strangers()


def _restore(stepper: Stepper, checkpoint: Checkpoint | None, cluster: Cluster) -> None:
    """Only the leader has the checkpoint, whose weights it has loaded already."""
    optimizer = stepper.optimizer
    if checkpoint:
        checkpoint.restore_extras(stepper.objective)
        stored = checkpoint.optimizer_state()
        optimizer.state = {name: stored[name] for name in optimizer.state}
    optimizer.state = cluster.from_leader(optimizer.state)
    stepper.set_parameters(cluster.from_leader(stepper.parameters()))
