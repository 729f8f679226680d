"""The step of ``mlx-mlm train`` on a new model, with any options."""

import tempfile
import time

import mlx_mlm  # noqa: F401 (before MLX)

# isort: split
import mlx.core as mx

from mlx_mlm.ops import device
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.run_folder import RunFolder
from mlx_mlm.training.step import step_batches


class Runner:
    """The workload's model gives only the tokenizer."""

    def __init__(self, workload, text, **options):
        usual = {"tokenizer": workload.model, "data": text, "split_by": "line", "valid_fraction": 0, "dtype": "float32"}
        usual |= {"batch_size": workload.rows, "max_seq_length": workload.length}
        with tempfile.TemporaryDirectory() as output:
            settings = TrainSettings.build(usual | options | {"output": output})
            self.run = run = prepare(settings, Cluster(), RunFolder(output), None, time.monotonic())
        self.facts = {"device": device.describe(), "trained": sum(p.size for p in run.stepper.parameters().values())}
        self.facts["planned"] = run.plan.peak
        self.batches = step_batches(
            run.objective, run.train_rows, seed=0, batch_size=run.batch_size, micro_batch_size=run.plan.micro_batch_size
        )

    def step(self, _index):
        batch = next(self.batches)  # Training prepares it on another thread; here its time is counted.
        return {"tokens": batch.tokens, "loss": self.run.stepper(batch, 5e-5, self.run.state).metrics["loss"]}

    def after_timing(self):
        on_device = mx.get_peak_memory() + mx.get_cache_memory() if device.on_gpu() else 0
        return {"memory": max(device.peak_memory(), on_device)}
