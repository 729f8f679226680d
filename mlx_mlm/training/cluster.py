"""The machines of a run. With one machine, everything here does nothing."""

import json
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.training.optimizers import Arrays


class Cluster:
    def __init__(self) -> None:
        self._group = mx.distributed.init()
        self.rank: int = self._group.rank()
        self.size: int = self._group.size()

    @property
    def leads(self) -> bool:
        """Whether this machine writes the run folder and keeps the time."""
        return self.rank == 0

    def share(self, value: Any) -> list[Any]:
        """Every machine's ``value``, which must suit JSON, in order of rank."""
        if self.size == 1:
            return [value]
        own = np.frombuffer(json.dumps(value).encode(), np.uint8)
        longest = mx.distributed.all_max(mx.array([len(own)]), group=self._group, stream=mx.cpu).item()
        padded = mx.array(np.pad(own, (0, int(longest) - len(own)), constant_values=ord(" ")))
        gathered = np.array(mx.distributed.all_gather(padded[None], group=self._group, stream=mx.cpu))
        return [json.loads(row.tobytes()) for row in gathered]

    def total(self, values: dict[str, Any]) -> dict[str, Any]:
        """The sum of each named number over the machines that have it."""
        shared = self.share(values)
        return {name: sum(own.get(name, 0) for own in shared) for each in shared for name in each}

    def average(self, arrays: Arrays) -> Arrays:
        return nn.average_gradients(arrays, group=self._group)

    def from_leader(self, arrays: Arrays) -> Arrays:
        """The leader's float32 arrays, bit for bit. Every machine passes arrays of the same shapes."""
        if self.size == 1:
            return arrays
        copies = {}
        for name in sorted(arrays):
            bits = arrays[name].view(mx.int32) if self.leads else mx.zeros(arrays[name].shape, mx.int32)
            copies[name] = mx.distributed.all_sum(bits, group=self._group, stream=mx.cpu).view(mx.float32)
            mx.eval(copies[name])
        return {name: copies[name] for name in arrays}
