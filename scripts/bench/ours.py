"""The step that ``mlx-mlm train`` takes, prepared as it prepares it; optionally with one saving turned off."""

import tempfile
import time

import mlx_mlm  # noqa: F401 (before MLX)

# isort: split
import mlx.core as mx
import numpy as np

from bench.switches import SWITCHES
from mlx_mlm.models.layers import Linear
from mlx_mlm.ops import device
from mlx_mlm.ops.linear import linear
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.run_folder import RunFolder
from mlx_mlm.training.step import step_batches


def product_rate():
    """FLOP/s of the best of several large products."""
    x, weight = mx.ones((2048, 768)), mx.ones((3072, 768))
    times = []
    for _ in range(5):
        began = time.perf_counter()
        mx.eval(linear(x, weight))
        times.append(time.perf_counter() - began)
    return 2 * 2048 * 768 * 3072 / min(times)


def useful_flops(model, batch):
    """Of a forward pass: real tokens, visible keys, and the last layer and head at the targets alone."""
    width, tokens, targets = model.config.hidden_size, batch.tokens, batch.counts["mlm"]
    layout = batch.arrays[0].layout
    places, starts, ends = np.arange(layout.starts.size), np.array(layout.starts), np.array(layout.ends)
    total = targets * width * (width + model.config.vocab_size)
    for layer in model.layers:
        radius = getattr(layer, "radius", None) or layout.length
        seen = (np.minimum(ends, places + radius + 1) - np.maximum(starts, places - radius))[ends - starts > 1].sum()
        weights = sum(module.weight.size for module in layer.modules() if isinstance(module, Linear))
        share = targets / tokens if layer is model.layers[-1] else 1
        total += 2 * width * width * tokens + share * ((weights - 2 * width * width) * tokens + 2 * width * int(seen))
    return 2 * total


class Runner:
    def __init__(self, workload, text, without=(), **options):
        self.training = workload.training
        self.facts = {"device": device.describe()}
        options |= {"packing": "concat" if workload.full else "documents", "valid_fraction": 0, "split_by": "line"}
        for name in without:
            SWITCHES[name](options)
        with tempfile.TemporaryDirectory() as output:
            settings = TrainSettings(
                model=workload.model,
                data=(text,),
                output=output,
                batch_size=workload.rows,
                max_seq_length=workload.length,
                mask_rate=workload.mask_rate,
                dtype="float32",
                **options,
            )
            self.run = run = prepare(settings, Cluster(), RunFolder(output), None, time.monotonic())
        if self.training:
            mx.eval(run.stepper.optimizer.state)
        self.facts["resting"] = device.peak_memory()
        self.batches = step_batches(
            run.objective, run.train_rows, seed=0, batch_size=run.batch_size, micro_batch_size=run.plan.micro_batch_size
        )

    def step(self, _index):
        run, began = self.run, time.perf_counter()
        batch = next(self.batches)  # Training prepares it on another thread; here its time is counted.
        preparing = time.perf_counter() - began
        if self.training:
            loss = run.stepper(batch, 5e-5, run.state).metrics["loss"]
        else:
            sums = (run.objective.sums(part.arrays, training=False)["mlm"].item() for part in batch.parts)
            loss = sum(sums) / batch.counts["mlm"]
        flops = sum(useful_flops(run.pretrained.model, part) for part in batch.parts) * (3 if self.training else 1)
        return {"tokens": batch.tokens, "loss": loss, "flops": flops, "preparing": preparing}

    def after_timing(self):
        """The machine's speed drifts, so its rate of products is taken beside every measurement."""
        on_device = mx.get_peak_memory() + mx.get_cache_memory() if device.on_gpu() else 0
        return {"memory": max(device.peak_memory(), on_device), "product_rate": product_rate()}
