"""Targets in a fixed number of slots, so that a whole run compiles at most eight graphs."""

import math

import mlx.core as mx
import numpy as np

from mlx_mlm.data.masking import Masked
from mlx_mlm.data.rows import Rows
from mlx_mlm.models.inputs import Inputs
from mlx_mlm.ops.layout import BLOCK, Layout, Selection
from mlx_mlm.ops.masked_loss import Targets


def _round_up(value: float) -> int:
    return 8 * math.ceil(value / 8)


def _slots(count: int, length: int, rate: float, spread: float) -> tuple[int, int]:
    """How many to give a batch, and how many any one row."""
    in_all, in_row = rate * count * length, rate * length
    return (
        min(count * length, _round_up(in_all + max(4, spread * math.sqrt(in_all)))),
        min(length, _round_up(1.25 * in_row + 4 + spread * math.sqrt(in_row))),
    )


def coarse(*layouts: Layout) -> list[Layout]:
    """The same layouts with one of two bounds on their documents, for a run that has several sizes already."""
    short = all(each.length > 4 * BLOCK and each.longest <= each.length // 8 for each in layouts)
    return [each._replace(longest=each.length // 8 if short else each.length) for each in layouts]


def static_inputs(
    rows: Rows, masked: Masked, rate: float | tuple[float, float], spread: float = 0.0
) -> tuple[Inputs, Targets]:
    """Inputs that select the targets, in one of a few shapes. No target is dropped, and spare slots weigh nothing.

    Nearly every batch fits the slots that ``rate`` and a masker's ``spread`` predict: one size in five layouts. The
    two ends of a schedule get three sizes in two layouts, or on long rows, where the layout matters more, two in
    three. Two larger sizes give up the layout's shortcuts, so that they add one graph each.
    """
    (count, length), by_row = masked.ids.shape, masked.targets.sum(axis=1)
    copies, total = count // len(rows), int(by_row.sum())
    layout = Layout.of(np.tile(rows.documents, (copies, 1)))
    low, high = sorted(rate) if isinstance(rate, tuple) else (rate, rate)
    steps = 1
    if low < high:
        steps, (layout,) = 2 if length > 4 * BLOCK else 3, coarse(layout)
    sizes = [_slots(count, length, high - (high - low) * step / steps, spread) for step in reversed(range(steps))]
    sizes += [(min(count * length, 2 * sizes[-1][0]), min(length, 2 * sizes[-1][1])), (count * length, length)]
    tier = next(tier for tier, (capacity, width) in enumerate(sizes) if total <= capacity and by_row.max() <= width)
    if tier >= steps:
        layout = layout._replace(longest=length, whole=False)
    capacity, width = sizes[tier]
    ids = np.zeros(capacity, np.int32)
    ids[:total] = np.tile(rows.ids, (copies, 1))[masked.targets]
    targets = Targets(mx.array(ids), mx.array((np.arange(capacity) < total).astype(np.float32)))
    return Inputs(mx.array(masked.ids.reshape(-1)), layout, Selection.of(masked.targets, capacity, width)), targets
