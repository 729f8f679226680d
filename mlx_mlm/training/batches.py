"""The stream of steps: which rows each one takes, and how they are shared out."""

import itertools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlx_mlm.data.rows import PADDING, RowSource
from mlx_mlm.objectives.base import Batch, Draw, Objective

_MOST_DRAWS = 500


class Pace(NamedTuple):
    """What a step's place in the run decides about its batch."""

    rows: int
    progress: float  # 0 at the first step, 1 at the last


class StepBatch(NamedTuple):
    """This machine's micro-batches, and totals over those of all machines. No ``counts``: nothing to predict."""

    parts: list[Batch]
    counts: dict[str, int]
    tokens: int
    rows: int


def step_batches(
    objective: Objective,
    rows: RowSource,
    *,
    seed: int,
    batch_size: int,
    micro_batch_size: int,
    start: int = 0,
    stop: int | None = None,
    rank: int = 0,
    machines: int = 1,
    paces: Iterator[Pace] | None = None,
) -> Iterator[StepBatch]:
    """Steps over the places ``start`` to ``stop`` of the shuffled epochs laid end to end.

    Each takes ``batch_size`` rows, or as many as its pace says; the last takes what is left. Rows of padding fill a
    short micro-batch, so that its shape is the usual one.
    """
    orders: dict[int, np.ndarray] = {}
    paces = paces or itertools.repeat(Pace(batch_size, 0.0))
    while stop is None or start < stop:
        size, progress = next(paces)
        count = size if stop is None else min(size, stop - start)
        epochs, places = np.divmod(np.arange(start, start + count), len(rows))
        orders = {e: orders[e] if e in orders else rows.order(seed, e) for e in map(int, np.unique(epochs))}
        chosen = np.concatenate([order[places[epochs == epoch]] for epoch, order in orders.items()])
        spare = max(-count % micro_batch_size, machines * micro_batch_size - count)
        chosen = np.pad(chosen, (0, spare), constant_values=PADDING).reshape(-1, micro_batch_size)
        epochs = np.pad(epochs, (0, spare)).reshape(-1, micro_batch_size, 1)
        taken = [rows.take(indices) for indices in chosen]
        # A few tokens at a low rate may get no target at all; then they are masked anew.
        for attempt in range(_MOST_DRAWS):
            draws = (Draw(seed + (attempt << 32), own, progress) for own in epochs)
            parts = [objective.batch(part, draw) for part, draw in zip(taken, draws, strict=True)]
            counts = sum((Counter(part.counts) for part in parts), Counter())
            if counts:
                break
        yield StepBatch(parts[rank::machines], dict(counts), sum(part.tokens for part in parts), count)
        start += count
