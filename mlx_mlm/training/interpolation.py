"""Mixes a run's weights with those it began with, so that the result is no worse on the held-out data."""

import dataclasses
import logging

from mlx_mlm.inference.evaluate import total_over
from mlx_mlm.ops import device
from mlx_mlm.pretrained.interpolation import mean_of
from mlx_mlm.training.divergence import starting_parameters
from mlx_mlm.training.run import Run, TrainResult

logger = logging.getLogger(__name__)


def interpolate(run: Run, result: TrainResult) -> TrainResult:
    """Give the model the first of the settings' ``trained_shares`` that is no worse, or else its starting weights."""
    shares = run.settings.trained_shares
    if not shares:
        return result
    if shares[0] == 1 and not _is_worse(run, result.after):
        return dataclasses.replace(result, weight=1.0)
    trained, start = run.stepper.parameters(), starting_parameters(run)
    for share in (*shares, 0.0):
        run.stepper.set_parameters({name: mean_of(start[name], value, share) for name, value in trained.items()})
        metrics = result.after if share == 1 else _evaluate(run) if share else result.before
        if not _is_worse(run, metrics):
            break
    if share == 0:
        logger.warning(
            "Training made the model worse on the held-out data, so the result has the starting weights. "
            "Try a lower --learning-rate, or more data."
        )
    elif share != shares[0]:
        logger.info("The trained weights were worse on the held-out data, so their share in the result is %g.", share)
    return dataclasses.replace(result, after=metrics, weight=share)


def _is_worse(run: Run, metrics: dict[str, float] | None) -> bool:
    before, score = run.state.before, run.objective.selection_loss
    return before is not None and metrics is not None and not score(metrics) <= score(before)


def _evaluate(run: Run) -> dict[str, float] | None:
    """On this machine alone, since the others have finished."""
    if run.valid_rows is None:
        return None
    with device.training_products(run.stepper.precision.dtype):
        return run.objective.evaluation([total_over(run.objective, run.valid_rows, run.plan.micro_batch_size)])
