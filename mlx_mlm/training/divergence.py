"""Notices that a run has diverged, and takes it back to its best weights with a lower learning rate."""

import copy
import logging
import math

import mlx.core as mx
from mlx.utils import tree_flatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.training.adapters import adapted, load_snapshot
from mlx_mlm.training.checkpoints import Checkpoint, State
from mlx_mlm.training.run import Run

logger = logging.getLogger(__name__)

RATE_DIVISOR = 4
SMOOTHING = 0.2  # the weight of the newest step in the moving mean of the training loss
MARGIN, ALARM_MARGIN = 0.1, 0.3


def _has_risen(loss: float, reference: float, margin: float) -> bool:
    """The margin is both a share and an amount, since a loss near zero varies by large shares."""
    return loss > (1 + margin) * reference + margin


def note_phase(state: State, *, first: bool) -> None:
    """The losses of different phases cannot be compared, so a new phase forgets the earlier ones."""
    if first != state.in_first_phase:
        state.in_first_phase = first
        state.recent_loss = state.lowest_loss = None
        state.best, state.best_step, state.stale = None, 0, 0


def note_training_loss(state: State, loss: float) -> None:
    state.recent_loss = (
        loss if state.recent_loss is None else state.recent_loss + SMOOTHING * (loss - state.recent_loss)
    )
    state.lowest_loss = state.recent_loss if state.lowest_loss is None else min(state.lowest_loss, state.recent_loss)


def _training_loss_has_risen(state: State, margin: float) -> bool:
    if state.recent_loss is None or state.lowest_loss is None:
        return False
    return _has_risen(state.recent_loss, state.lowest_loss, margin)


def is_suspected(run: Run) -> bool:
    """Whether the training loss has risen so far that the run should be evaluated now.

    Never with ``--patience``, which counts evaluations: more of them, at the worst steps, would end the run early.
    """
    settings = run.settings
    if run.state.in_first_phase:
        return False
    return settings.recover and not settings.patience and _training_loss_has_risen(run.state, ALARM_MARGIN)


def best_so_far(run: Run) -> tuple[int, dict[str, float]]:
    """The step and the metrics of the best evaluation, which may be the one before training.

    After a first phase, the held-out loss may be far above that one for a while, so the start does not count.
    """
    state, score = run.state, run.objective.selection_loss
    assert state.before is not None
    if state.best is not None and (run.objective.first_phase or score(state.best) < score(state.before)):
        return state.best_step, state.best
    return 0, state.before


def has_diverged(run: Run) -> bool:
    """Whether the held-out loss and the training loss have both risen, and most of what the run gained is lost.

    In overfitting only the held-out loss rises, and a lower rate would not help.
    """
    state, score = run.state, run.objective.selection_loss
    if not run.settings.recover or state.before is None or state.latest is None or state.in_first_phase:
        return False
    best = best_so_far(run)[1]
    return (
        _has_risen(state.latest["loss"], best["loss"], MARGIN)
        and _training_loss_has_risen(state, MARGIN)
        and score(state.latest) >= (score(state.before) + score(best)) / 2
    )


def go_back(run: Run) -> None:
    """Continue from the best weights. The step, the schedule and the data go on, so the run keeps its length."""
    state, stepper, cluster = run.state, run.stepper, run.cluster
    assert state.before is not None and state.latest is not None and run.settings.learning_rate is not None
    step, metrics = best_so_far(run)
    checkpoint = run.folder.checkpoints.verified(step) if step and cluster.is_rank_zero else None
    if checkpoint:
        restore_weights(run, checkpoint)
    elif cluster.is_rank_zero:
        _restore_start(run)
    stepper.restore(checkpoint)
    state.updates = cluster.share(checkpoint.state.updates if checkpoint else 0)[0]
    if not state.updates:  # The start is the best, or the best checkpoint is damaged.
        step, metrics = 0, state.before
        state.best, state.best_step = None, 0

    old_rate = state.rate_factor * run.settings.learning_rate
    new_rate = min(old_rate / RATE_DIVISOR, state.default_rate or math.inf)
    logger.warning(
        "Training diverged: the held-out loss at step %s is %.4f, against %.4f %s. "
        "The run goes back to those weights, and lowers its peak learning rate from %.2g to %.2g.",
        *(f"{state.step:,}", state.latest["loss"], metrics["loss"], _when(step), old_rate, new_rate),
    )
    state.rate_factor = new_rate / run.settings.learning_rate
    state.latest, state.stale = metrics, 0
    state.recent_loss = state.lowest_loss = None


def ends_with_best(run: Run) -> bool:
    """Whether the run diverged at its end, with no step left to recover, and an earlier step is the better result."""
    if not has_diverged(run) or not (step := best_so_far(run)[0]):
        return False
    logger.warning("Training diverged in its last steps, so the result is the model of step %s.", f"{step:,}")
    return True


def _when(step: int) -> str:
    return f"at step {step:,}" if step else "before training"


def restore_weights(run: Run, checkpoint: Checkpoint) -> None:
    run.pretrained.model.update(load_snapshot(checkpoint.folder, run.settings).model.parameters())
    checkpoint.restore_extras(run.objective)


def starting_parameters(run: Run) -> dict[str, mx.array]:
    """Build the trained weights again as they began. Keeping a copy would cost every run memory or disk."""
    task = copy.copy(run.task)
    task.companions = dict(task.companions)
    pretrained = adapted(task.starting_model(), task.settings)
    task.resolve_settings(pretrained)
    return dict(tree_flatten(task.objective(pretrained, run.corpus).model.trainable_parameters()))


def _restore_start(run: Run) -> None:
    try:
        run.stepper.set_parameters(starting_parameters(run))
    except MlxMlmError as error:  # A resumed run has not needed it until now.
        raise MlxMlmError(
            f"Training diverged, and the run cannot go back to {run.settings.origin}. {error} "
            "Give its new place with --resume --model."
        ) from None
    optimizer = run.stepper.optimizer
    optimizer.state = {name: mx.zeros_like(value) for name, value in optimizer.state.items()}


def warn_if_worse(run: Run, after: dict[str, float] | None, command_for_best: str) -> None:
    """Warn if the result is worse on the held-out data than the model that the run began with."""
    before, score = run.state.before, run.objective.selection_loss
    if before is None or after is None:
        _warn_if_training_loss_rose(run)
        return
    if score(after) <= score(before):
        return
    name = next((name for name in run.objective.selection_metrics if name in after), "loss")
    step, best = best_so_far(run)
    advice = "Train again with a lower --learning-rate, or on more data."
    if score(best) < score(before):
        advice = f"Step {step:,} was better than both. To get it: {command_for_best}"
    logger.warning(
        "This model is worse than the one that the run began with: its held-out %s is %.4f, against %.4f. %s",
        *(name.replace("_", " "), after[name], before[name], advice),
    )


def _warn_if_training_loss_rose(run: Run) -> None:
    """With no held-out data, the loss of the first step stands for the model that the run began with."""
    entries = (entry for entry in run.folder.read_metrics() if f"{run.objective.first_phase}_loss" not in entry)
    first = next((entry["loss"] for entry in entries if entry.get("loss") is not None), None)
    last = run.state.recent_loss
    if first is not None and last is not None and _has_risen(last, first, ALARM_MARGIN):
        logger.warning(
            "This model may be worse than the one that the run began with: the training loss rose from %.4f to %.4f. "
            "Train again with a lower --learning-rate, or with held-out data, which lets a run recover.",
            *(first, last),
        )
