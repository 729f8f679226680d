"""A run's first step, to look inside."""

import time

import numpy as np

from mlx_mlm.objectives.base import Draw
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.run_folder import RunFolder
from mlx_mlm.training.step import StepBatch


def ready(job, **options):
    """A run before its first step, four of its rows, and their batch."""
    settings = TrainSettings.build(job.settings(**options))
    run = prepare(settings, Cluster(), RunFolder(settings.output), None, time.monotonic())
    rows = run.train_rows.take(np.arange(4))
    return run, rows, run.objective.batch(rows, Draw(0, np.zeros((4, 1), int)))


def gradients(run, batch):
    sums, slopes, _ = run.stepper.gradients(StepBatch([batch], batch.counts, batch.tokens, 4))
    return run.objective.metrics(sums, batch.counts), slopes
