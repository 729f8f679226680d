"""The step that ``mlx-mlm train`` takes, prepared as it prepares it, and optionally with one saving turned off."""

import json
import tempfile
import time

import mlx_mlm  # noqa: F401 (before MLX)

# isort: split
import mlx.core as mx
import numpy as np
from measuring import at_toy_size, seconds_of, write_lines
from single_ops import dense_attention, unfused_loss
from workloads import Side

from mlx_mlm.models.layers import Linear, MaskedLM, selected
from mlx_mlm.objectives import mlm
from mlx_mlm.objectives.base import Draw
from mlx_mlm.ops import device, dispatch
from mlx_mlm.ops.diagnosis import every_op
from mlx_mlm.ops.linear import linear
from mlx_mlm.tasks.train_settings import TrainSettings
from mlx_mlm.training.cluster import Cluster
from mlx_mlm.training.preparing import prepare
from mlx_mlm.training.run_folder import RunFolder
from mlx_mlm.training.step import step_batches

LEARNING_RATE = 5e-5


def _whole_last_layer(_options):
    call = MaskedLM.__call__
    MaskedLM.__call__ = lambda model, inputs: selected(call(model, inputs.whole()), inputs)


def _unfused_loss(_options):
    assert hasattr(mlm, "masked_loss"), "The objective no longer finds its loss here."
    mlm.masked_loss = unfused_loss


def _use(name, function):
    op = next(op for op in every_op() if op.name == name)
    op.reference, op.native, op.metal = function, None, None


def _no_native_kernels(_options):
    if dispatch.backend() == "native":
        for op in every_op():
            _use(op.name, op.reference)


# How to turn each saving off. A switch changes the run's options, or the whole process that calls it.
SWITCHES = {
    "packing": lambda options: options.update(packing="none"),
    "targets-only last layer": _whole_last_layer,
    "fused loss": _unfused_loss,
    "native kernels": _no_native_kernels,
    "block attention": lambda _: _use("attention", dense_attention),
}


def product_rate():
    """FLOP/s of the best of several large products."""
    rows = 16 if at_toy_size() else 2048
    x, weight = mx.ones((rows, 768)), mx.ones((3072, 768))
    return 2 * rows * 768 * 3072 / min(seconds_of(lambda: mx.eval(linear(x, weight))) for _ in range(5))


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


class Step(Side):
    """A step with any options of ``train``. Training prepares a batch on another thread; here that time is counted."""

    def __init__(self, workload, text, **options):
        self.workload = workload
        usual = {"data": text, "split_by": "line", "valid_fraction": 0, "dtype": "float32"}
        usual |= {"batch_size": workload.rows, "max_seq_length": workload.length}
        with tempfile.TemporaryDirectory() as output:
            settings = TrainSettings.build(usual | options | {"output": output})
            self.run = run = prepare(settings, Cluster(), RunFolder(output), None, time.monotonic())
        if workload.training:
            mx.eval(run.stepper.optimizer.state)
        self.facts = {
            "device": device.describe(),
            "trained": sum(parameter.size for parameter in run.stepper.parameters().values()),
            "planned": run.plan.peak,
            "resting": device.peak_memory(),
        }
        self.batches = self.batches_from(0)

    def batches_from(self, start):
        run = self.run
        sizes = {"batch_size": run.batch_size, "micro_batch_size": run.plan.micro_batch_size}
        return step_batches(run.objective, run.train_rows, seed=0, start=start, **sizes)

    def train_on(self, batch):
        return {"tokens": batch.tokens, "loss": self.run.stepper(batch, LEARNING_RATE, self.run.state).metrics["loss"]}

    def step(self, _index):
        return self.train_on(next(self.batches))

    def after_timing(self):
        on_device = mx.get_peak_memory() + mx.get_cache_memory() if device.on_gpu() else 0
        return {"memory": max(device.peak_memory(), on_device)}


class MaskedStep(Step):
    """A masked-LM step, or an evaluation, of the workload's model. It also counts FLOPs."""

    def __init__(self, workload, text, without=(), **options):
        options["packing"] = "concat" if workload.full else "documents"
        for name in without:
            SWITCHES[name](options)
        options |= {"mask_rate": workload.mask_rate, "dropout": workload.dropout}
        super().__init__(workload, text, model=workload.model, **options)

    def step(self, _index):
        run, began = self.run, time.perf_counter()
        batch = next(self.batches)
        preparing = time.perf_counter() - began
        flops = sum(useful_flops(run.pretrained.model, part) for part in batch.parts)
        if self.workload.training:
            return self.train_on(batch) | {"flops": 3 * flops, "preparing": preparing}
        loss = sum(run.objective.sums(part.arrays, training=False)["mlm"].item() for part in batch.parts)
        return {"tokens": batch.tokens, "loss": loss / batch.counts["mlm"], "flops": flops, "preparing": preparing}

    def after_timing(self):
        """The machine's speed drifts, so its rate of products is taken beside every measurement."""
        return super().after_timing() | {"product_rate": product_rate()}


class SpanCorruptionStep(MaskedStep):
    """T5's step. It writes its batches to a file, for the peer."""

    def __init__(self, workload, text, rounds, batches):
        super().__init__(workload, text, objective="span-corruption", masking="span", mask_share=1.0, random_share=0.0)
        rows, count = self.run.train_rows, (rounds + 1) * workload.rows
        if len(rows) <= count:
            raise SystemExit(f"The text must fill more than {count} rows of {workload.length} tokens.")
        rows.order = lambda _seed, _epoch: np.arange(len(rows))  # Only the last row is not full.
        sides = self.run.objective.corrupted(rows.take(np.arange(count)), Draw(0, np.zeros((count, 1), int)))
        source, target = (side.ids.reshape(rounds + 1, workload.rows, -1) for side in sides)
        np.savez(batches, source=source, target=target)
        self.facts |= {"source": source.shape[2], "target": target.shape[2]}

    def step(self, index):
        return self.train_on(next(self.batches_from((index + 1) * self.run.batch_size)))


class InfillingStep(Step):
    """BART's step. It writes the source and the target of each document to a file, for the peer."""

    def __init__(self, workload, text, pairs):
        packing = "concat" if workload.full else "documents"
        super().__init__(workload, text, model=workload.model, objective="infilling", packing=packing)
        rows = self.run.train_rows
        sides = self.run.objective.corrupted(rows.take(np.arange(len(rows))), Draw(0, np.zeros((len(rows), 1), int)))
        write_lines(pairs, map(json.dumps, zip(*map(_documents, sides), strict=True)))


def _documents(tokens):
    firsts = 1 + np.flatnonzero(np.diff(tokens.rows) | np.diff(tokens.documents))
    return [ids.tolist() for ids in np.split(tokens.ids, firsts)]
