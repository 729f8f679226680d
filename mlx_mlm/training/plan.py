"""Fitting a step into memory: how many rows to compute at once, and whether to checkpoint activations."""

import dataclasses
import logging
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted, format_size
from mlx_mlm.data.packing import RowSource
from mlx_mlm.models.layers import MaskedLM
from mlx_mlm.objectives.base import Draw, Joint, Objective, Pass
from mlx_mlm.ops import device
from mlx_mlm.ops.layout import BLOCK
from mlx_mlm.ops.masked_loss import logit_bytes
from mlx_mlm.tasks.memory import allowance, memory_limit
from mlx_mlm.tasks.settings import RunSettings

logger = logging.getLogger(__name__)

SAMPLE = 4  # rows in the sample batch from which sizes are measured
PROGRAM = 250 * 2**20  # Python, the libraries and the tokenizer, where the process cannot be measured
GRAPHS = 20 * 2**20  # compiled graphs, threads and their temporary memory
# On a GPU, MLX runs up to eleven command buffers ahead, and each keeps its kernels' inputs until it has finished. A
# buffer has a limit on kernels and on elements, so this memory grows with the size of a layer's arrays, up to a cap.
# Both numbers are fitted to a model of Metal's scheduler, together with the other parts of the plan.
QUEUED_LAYERS = 8
MAX_QUEUED_BYTES = 450 * 2**20


def _bytes(tree: dict) -> int:
    return sum(array.nbytes for array in dict(tree_flatten(tree)).values())


def _trained(module: nn.Module) -> int:
    return _bytes(module.trainable_parameters())


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes. ``passes`` are for a batch of ``sampled`` tokens, and are scaled linearly for other batches."""

    passes: tuple[Pass, ...]
    sampled: int
    length: int
    program: int
    weights: int
    trained: int
    trained_vocabulary: int
    dtype: mx.Dtype
    native: bool
    machines: int
    mean_to_peak_tokens: float = 1.0  # see RowSource
    held: dict[str, int] = field(default_factory=dict)
    on_gpu: bool = False
    most_rows: int = 0  # of a step on this machine, if the text had enough rows to fill a batch

    @classmethod
    def of(cls, objective: Objective, rows: RowSource, machines: int) -> "Footprint":
        native = device.is_native()
        batch = objective.batch(rows.take(rows.heaviest(SAMPLE)), Draw(0, np.zeros((SAMPLE, 1), int)))
        weights = _bytes(objective.model.parameters())
        present = device.current_memory()
        models = [part for part in objective.model.modules() if isinstance(part, MaskedLM) and "head" in part]
        decoders = [part for model in models for part in model.output_parts]
        # The loss needs the output matrix in floats and in one piece, so one that is quantised or in parts is copied.
        copied = [part for model in models for part in model.output_parts if part.bits or len(model.output_parts) > 1]
        return cls(
            passes=tuple(objective.passes(batch.arrays)),
            sampled=SAMPLE * rows.length,
            length=rows.length,
            mean_to_peak_tokens=rows.mean_to_peak_tokens,
            program=GRAPHS
            + (PROGRAM if present is None else max(0, present - weights - sum(objective.other_memory.values()))),
            weights=weights + sum(4 * math.prod(part.matrix.shape) for part in copied),
            trained=_trained(objective.model),
            trained_vocabulary=sum(map(_trained, decoders)),
            dtype=objective.encoder.dtype,
            native=native,
            machines=machines,
            held=objective.other_memory,
            on_gpu=device.on_gpu(),
        )

    @property
    def copies(self) -> float:
        """How many tokens the longest pass computes for each token of the data."""
        return max(each.tokens for each in self.passes) / self.sampled

    def _activations(self, each: Pass, scale: float, checkpointing: bool) -> tuple[float, float, float]:
        """The bytes that a pass keeps until the loss, its temporary bytes, and those of one layer's backward pass."""
        config = each.config
        tokens = scale * each.tokens
        width, inner = config.hidden_size, config.intermediate_size
        residual, hidden, mlp = each.kept
        size = 4 if self.native else self.dtype.size
        kept = 4 * residual * width + size * (hidden * width + mlp * inner)
        temporary = size * (3 * width + 2 * mlp * inner)  # held during one layer's backward pass
        if not self.native:  # Rotated and 16-bit copies are kept too, and a block of attention scores is temporary.
            kept += size * 3 * width
            temporary += 4 * (4 * mlp * inner + 6 * config.num_attention_heads * min(BLOCK, self.length))
        # The last layer keeps its input, keys and values for every token, and the rest only for those selected.
        last = 12 * width + each.selected / each.tokens * (kept + 16 * width)
        if checkpointing:
            held = tokens * (4 * width * (each.layers + 1) + kept + temporary)
        else:
            held = tokens * (max(0, each.layers - 1) * kept + last + 4 * width)
        predicted = round(scale * each.predicted)
        logits = predicted and logit_bytes(predicted, config.vocab_size, config.output_width, self.dtype)
        return (
            held + scale * each.extra,
            max(logits, 0 if checkpointing else tokens * temporary),
            tokens * (kept + temporary),
        )

    def parts(self, rows: int, *, checkpointing: bool, accumulating: bool) -> dict[str, int]:
        """Bytes by purpose at the moment of the peak, when ``rows`` are computed at once."""
        scale = rows * self.length / self.sampled
        held, temporary, one_layer = zip(
            *(self._activations(each, scale, checkpointing) for each in self.passes), strict=True
        )
        cast = 0 if self.native or self.dtype.size == 4 else self.weights * self.dtype.size // 4
        # Activations are freed as gradients are made, so the peak is at one end of the backward pass or the other.
        table = self.trained_vocabulary
        at_loss = (table * max(each.tables for each in self.passes), round(sum(held) + max(temporary)))
        at_end = (self.trained * min(2, self.machines) + table, round(max(one_layer)))
        gradients, activations = max(at_loss, at_end, key=sum)
        parts = {
            "program": self.program,
            "weights": self.weights + cast,
            **self.held,
            "optimizer": 2 * self.trained,
            "gradients": gradients + (self.trained if accumulating else 0),
            "activations": activations,
        }
        if self.on_gpu:
            parts["queued"] = min(MAX_QUEUED_BYTES, round(QUEUED_LAYERS * max(one_layer)))
        return parts


MARGIN = 1.1  # for the error of a prediction
BASE_WIDTH = 768
CACHE_SHARE = 1 / 16  # of the limit, at most
SPARE = 32 * 2**20  # left by every suggestion, because the program's size varies a little between runs
LORA_RANK = 8  # to suggest


class Plan(NamedTuple):
    """``memory`` is bytes by purpose, and ``peak`` their sum."""

    micro_batch_size: int
    checkpointing: bool
    memory: dict[str, int]
    peak: int
    limit: int

    def __str__(self) -> str:
        lines = [
            f"Plan:        {counted(self.micro_batch_size, 'row')} at a time, "
            f"{'with' if self.checkpointing else 'without'} checkpointing of activations",
            f"Predicted:   {format_size(self.peak)} at the peak, of {format_size(self.limit)} allowed",
        ]
        return "\n".join([*lines, *(f"  {name:<13}{format_size(size):>8}" for name, size in self.memory.items())])

    @property
    def fits(self) -> bool:
        return self.peak * MARGIN <= self.limit


def _candidates(settings: RunSettings, footprint: Footprint, rows: int, limit: int) -> Iterator[Plan]:
    """Plans, the fastest first. Checkpointing adds a third to the work, so it is tried only after every size."""
    tokens = device.efficient_tokens() * max(1, BASE_WIDTH // footprint.passes[0].config.hidden_size) ** 0.5
    if 2 * footprint.trained < footprint.weights:
        tokens /= 2  # With few gradients to add up, smaller micro-batches cost nothing.
    max_rows = settings.micro_batch_size or max(
        1, int(tokens / (footprint.length * footprint.mean_to_peak_tokens * footprint.copies))
    )
    # Sizes that divide the rows evenly, so that the last micro-batch is not mostly padding.
    sizes = sorted({-(-rows // -(-rows // size)) for size in range(1, min(rows, max_rows) + 1)}, reverse=True)
    for checkpointing in (False, True) if settings.grad_checkpoint is None else (settings.grad_checkpoint,):
        for size in sizes[:1] if settings.micro_batch_size else sizes:
            memory = footprint.parts(size, checkpointing=checkpointing, accumulating=size < rows)
            memory["cache"] = min(device.default_cache(), int(limit * CACHE_SHARE))
            yield Plan(size, checkpointing, memory, sum(memory.values()), limit)


def choose(settings: RunSettings, footprint: Footprint, rows: int, limit: int, earlier: list | None = None) -> Plan:
    """A plan for this machine's ``rows`` of each step.

    A resumed run keeps its ``earlier`` size and checkpointing while they fit, since a change affects rounding.
    """
    plans = list(_candidates(settings, footprint, rows, limit))
    if fitting := [plan for plan in plans if plan.fits]:
        return next((plan for plan in fitting if [plan.micro_batch_size, plan.checkpointing] == earlier), fitting[0])
    need = min(map(_minimum_limit, plans))
    ways = [*_ways_to_fit(settings, footprint, rows, limit), "a smaller model"]
    if need + SPARE < device.total_memory():
        ways.append(f"--max-memory {(need + SPARE) // 2**20:.0f}MB")
    allowed = allowance(settings, limit)
    raise MlxMlmError(
        f"This run needs about {format_size(need)} of memory, and {allowed}. What would fit: {'; or '.join(ways)}."
    )


def _minimum_limit(plan: Plan) -> float:
    """The lowest limit under which the plan fits. A higher limit also allows a larger cache, up to its default."""
    rest = plan.peak - plan.memory["cache"]
    return min(MARGIN * rest / (1 - MARGIN * CACHE_SHARE), MARGIN * (rest + device.default_cache()))


def _ways_to_fit(settings: RunSettings, footprint: Footprint, rows: int, limit: int) -> Iterator[str]:
    """Each way is a complete set of flags to add to the same command."""
    free = dataclasses.replace(settings, micro_batch_size=None, grad_checkpoint=None)
    footprint = dataclasses.replace(footprint, program=footprint.program + SPARE)

    def first_fit(changed: Footprint, rows: int) -> Plan | None:
        return next((plan for plan in _candidates(free, changed, rows, limit) if plan.fits), None)

    def flags(plan: Plan) -> str:
        """Those that replace what the user chose."""
        size = f" --micro-batch-size {plan.micro_batch_size}" if settings.micro_batch_size else ""
        if settings.grad_checkpoint in (None, plan.checkpointing):
            return size
        return f"{size} --{'' if plan.checkpointing else 'no-'}grad-checkpoint"

    def is_allowed(**changes: int) -> bool:
        with suppress(MlxMlmError):
            dataclasses.replace(settings, **changes)  # type: ignore[arg-type]
            return not settings.resume  # A resumed run keeps the settings that change what is learned.
        return False

    if plan := first_fit(footprint, rows):
        yield flags(plan).strip()
        return
    for length in (2**power for power in range(15, 5, -1) if 2**power < footprint.length):
        # Short rows have more spare slots for targets. There are also more of them: in a short text, which did not
        # fill a batch, and in a default batch, which is sized in tokens.
        shorter = dataclasses.replace(footprint, length=length + length // 4)
        plan = first_fit(shorter, max(rows, footprint.most_rows, 2))
        if plan and is_allowed(max_seq_length=length):
            yield f"--max-seq-length {length}{flags(plan)}"
            break
    config = footprint.passes[0].config
    if not settings.lora_rank and config.hidden_size >= LORA_RANK and is_allowed(lora_rank=LORA_RANK):
        width = config.hidden_size
        adapters = 4 * LORA_RANK * config.num_hidden_layers * (8 * width + 3 * config.intermediate_size)
        trained = max(footprint.weights // 50, adapters + 4 * width * width)  # with a new head
        if plan := first_fit(dataclasses.replace(footprint, trained=trained, trained_vocabulary=0), rows):
            yield f"--lora-rank {LORA_RANK}{flags(plan)}"


def make_plan(
    settings: RunSettings,
    objective: Objective,
    rows: RowSource,
    *,
    batch_size: int,
    machines: int,
    earlier: list | None = None,
) -> Plan:
    """Choose a plan, or refuse the run; and limit MLX's cache to suit it."""
    device.release_memory()
    limit = memory_limit(settings)
    if settings.max_memory and device.peak_memory() > limit:
        logger.warning(
            f"Before training, this process has held {format_size(device.peak_memory())}. --max-memory limits the "
            "steps, but not loading, training a tokenizer or finding collocations."
        )
    most_rows = -(-(settings.batch_size or batch_size) // machines)
    footprint = dataclasses.replace(Footprint.of(objective, rows, machines), most_rows=most_rows)
    plan = choose(settings, footprint, -(-batch_size // machines), limit, earlier)
    if isinstance(objective, Joint) and machines == 1 and not settings.micro_batch_size:
        # Gradient caching runs the forward pass twice, so use a single micro-batch if it fits.
        whole = next(
            _candidates(dataclasses.replace(settings, micro_batch_size=batch_size), footprint, batch_size, limit)
        )
        plan = whole if whole.fits and earlier in (None, [batch_size, whole.checkpointing]) else plan
    device.limit_cache(plan.memory["cache"])
    return plan
