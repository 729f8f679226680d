"""How a step is fitted into memory."""

from typing import NamedTuple

from mlx_mlm.data.packing import PackedRows
from mlx_mlm.objectives.base import Objective
from mlx_mlm.ops import device
from mlx_mlm.training.settings import TrainSettings

TOKENS_AT_ONCE = 2048


class Plan(NamedTuple):
    micro_batch_size: int
    checkpointing: bool


def make_plan(
    settings: TrainSettings, objective: Objective, rows: PackedRows, *, batch_size: int, machines: int
) -> Plan:
    device.limit_cache()
    own = -(-batch_size // machines)
    parts = -(-own // (settings.micro_batch_size or max(1, TOKENS_AT_ONCE // rows.length)))
    return Plan(-(-own // parts), bool(settings.grad_checkpoint))
