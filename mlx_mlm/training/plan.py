"""Fitting a step into memory: how many rows to compute at once, and whether to checkpoint activations."""

import dataclasses
import logging
from collections.abc import Iterator
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.units import counted, format_size, parse_size
from mlx_mlm.data.rows import RowSource
from mlx_mlm.objectives.base import Objective
from mlx_mlm.objectives.joint import Joint
from mlx_mlm.ops import device
from mlx_mlm.training.footprint import Footprint
from mlx_mlm.training.settings.run import RunSettings

logger = logging.getLogger(__name__)

MARGIN = 1.1  # for the error of a prediction
BASE_WIDTH = 768
CACHE_SHARE = 1 / 16  # of the limit, at most
SPARE = 32 * 2**20  # in a suggested limit, since the program's own size differs a little from run to run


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
    """The fastest first. Checkpointing costs a third more work, so it comes after even one row at a time."""
    tokens = device.efficient_tokens() * max(1, BASE_WIDTH // footprint.passes[0].config.hidden_size) ** 0.5
    if 2 * footprint.trained < footprint.weights:
        tokens /= 2  # With few gradients to add up, smaller micro-batches cost nothing.
    most = settings.micro_batch_size or max(1, int(tokens / (footprint.length * footprint.usual * footprint.copies)))
    # Even sizes, so that the last micro-batch is not mostly padding.
    sizes = sorted({-(-rows // -(-rows // size)) for size in range(1, min(rows, most) + 1)}, reverse=True)
    for checkpointing in (False, True) if settings.grad_checkpoint is None else (settings.grad_checkpoint,):
        for size in sizes[:1] if settings.micro_batch_size else sizes:
            memory = footprint.parts(size, checkpointing=checkpointing, accumulating=size < rows)
            memory["cache"] = min(device.default_cache(), int(limit * CACHE_SHARE))
            yield Plan(size, checkpointing, memory, sum(memory.values()), limit)


def choose(settings: RunSettings, footprint: Footprint, rows: int, limit: int, earlier: list | None = None) -> Plan:
    """A plan for this machine's ``rows`` of each step.

    A resumed run keeps its ``earlier`` size and checkpointing while they fit, since another would round differently.
    """
    plans = list(_candidates(settings, footprint, rows, limit))
    if fitting := [plan for plan in plans if plan.fits]:
        return next((plan for plan in fitting if [plan.micro_batch_size, plan.checkpointing] == earlier), fitting[0])
    need = min(map(_least_limit, plans))
    allowed = f"--max-memory is {settings.max_memory}" if settings.max_memory else f"{format_size(limit)} can be spared"
    ways = [*_ways_to_fit(settings, footprint, rows, limit), "a smaller model"]
    if need < device.total_memory():
        ways.append(f"--max-memory {(need + SPARE) // 2**20:.0f}MB")
    raise MlxMlmError(
        f"This run needs about {format_size(need)} of memory, and {allowed}. What would fit: {'; or '.join(ways)}."
    )


def _least_limit(plan: Plan) -> float:
    """Under which the plan fits. A higher limit also allows a larger cache, until that has its default size."""
    rest = plan.peak - plan.memory["cache"]
    return min(MARGIN * rest / (1 - MARGIN * CACHE_SHARE), MARGIN * (rest + device.default_cache()))


def _ways_to_fit(settings: RunSettings, footprint: Footprint, rows: int, limit: int) -> Iterator[str]:
    free = dataclasses.replace(settings, micro_batch_size=None, grad_checkpoint=None)

    def first_fit(**changes: int) -> Plan | None:
        changed = dataclasses.replace(footprint, **changes)  # type: ignore[arg-type]
        return next((plan for plan in _candidates(free, changed, rows, limit) if plan.fits), None)

    if plan := first_fit():
        yield f"--micro-batch-size {plan.micro_batch_size}" + " --grad-checkpoint" * plan.checkpointing
        return
    lengths = (2**power for power in range(15, 5, -1) if 2**power < footprint.length)
    if length := next((length for length in lengths if first_fit(length=length)), None):
        yield f"--max-seq-length {length}"
    if 2 * footprint.trained > footprint.weights and first_fit(trained=footprint.weights // 50, trained_vocabulary=0):
        yield "--lora-rank 8"


def make_plan(
    settings: RunSettings,
    objective: Objective,
    rows: RowSource,
    *,
    batch_size: int,
    machines: int,
    earlier: list | None = None,
) -> Plan:
    """Choose a plan, or refuse the run; and hold MLX to the plan."""
    device.release_memory()
    limit = parse_size(settings.max_memory) if settings.max_memory else device.usable_memory()
    if settings.max_memory and device.peak_memory() > limit:
        logger.warning(
            f"Before training, this process has held {format_size(device.peak_memory())}. --max-memory limits the "
            "steps, but not loading, training a tokenizer or finding collocations."
        )
    footprint = Footprint.of(objective, rows, machines)
    plan = choose(settings, footprint, -(-batch_size // machines), limit, earlier)
    if isinstance(objective, Joint) and machines == 1 and not settings.micro_batch_size:
        # A step that is split is computed twice, so it is kept whole if it fits.
        whole = next(
            _candidates(dataclasses.replace(settings, micro_batch_size=batch_size), footprint, batch_size, limit)
        )
        plan = whole if whole.fits and earlier in (None, [batch_size, whole.checkpointing]) else plan
    device.limit_cache(plan.memory["cache"])
    return plan
