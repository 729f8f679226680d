"""Communication between the machines of a run. With one machine, nothing is sent."""

import io
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.failures import explain, is_gpu_failure
from mlx_mlm.ops import device
from mlx_mlm.training.optimizers import Arrays

_LAUNCHER_VARIABLES = (
    "MLX_RANK",
    "OMPI_COMM_WORLD_SIZE",
)  # Set by a launcher. Without one, MLX would start any installed MPI.


class OtherMachineError(MlxMlmError):
    """Another machine failed, or can no longer be reached."""


class _Discard(io.StringIO):
    def write(self, text: str) -> int:
        return len(text)


class Cluster:
    """Every exchange begins with :meth:`share`, so a machine that has failed can always send its error instead."""

    def __init__(self) -> None:
        try:
            self._group = mx.distributed.init() if any(name in os.environ for name in _LAUNCHER_VARIABLES) else None
        except (RuntimeError, ValueError) as error:
            raise MlxMlmError(f"The machines could not connect: {error} Check the hostfile and the cables.") from None
        self.rank: int = self._group.rank() if self._group else 0
        self.size: int = self._group.size() if self._group else 1

    @property
    def is_rank_zero(self) -> bool:
        """Whether this machine writes the run folder and keeps the time."""
        return self.rank == 0

    @contextmanager
    def coordinated(self) -> Iterator[None]:
        """Within this, only rank 0 prints, and an error on one machine is raised on all of them."""
        with ExitStack() as stack:
            if not self.is_rank_zero:
                logger = logging.getLogger("mlx_mlm")
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.ERROR)
                stack.enter_context(redirect_stderr(_Discard()))
            try:
                yield
            except OtherMachineError:
                raise
            except Exception as error:
                if self.size > 1:
                    with suppress(OtherMachineError):
                        self._gather({"error": str(error) if isinstance(error, MlxMlmError) else repr(error)})
                raise
            self.share(None)

    @contextmanager
    def _communicating(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_gpu_failure(error):  # In the middle of an exchange, the others cannot be told.
                raise OtherMachineError(f"On rank {self.rank}: {explain(error)}") from error
            raise OtherMachineError(
                f"Rank {self.rank} lost contact with another machine ({error}). "
                "When they are all back, launch the same command with --resume."
            ) from None

    def _gather(self, message: dict[str, Any]) -> list[dict[str, Any]]:
        own = np.frombuffer(json.dumps(message).encode(), np.uint8)
        with self._communicating():
            longest = int(mx.distributed.all_max(mx.array(len(own)), group=self._group, stream=mx.cpu))
            padded = mx.array(np.pad(own, (0, longest - len(own)), constant_values=ord(" ")))
            gathered = mx.distributed.all_gather(padded[None], group=self._group, stream=mx.cpu)
            mx.eval(gathered)
        return [json.loads(row.tobytes()) for row in np.array(gathered)]

    def share(self, value: Any) -> list[Any]:
        """Every machine's ``value``, which must be JSON-serializable, in order of rank."""
        if self.size == 1:
            return [value]
        messages = self._gather({"value": value})
        for rank, message in enumerate(messages):
            if "error" in message:
                raise OtherMachineError(f"On rank {rank}: {message['error']}")
        return [message["value"] for message in messages]

    def total(self, values: dict[str, Any]) -> dict[str, Any]:
        """The sum of each named number over the machines that have it."""
        shared = self.share(values)
        return {name: sum(own.get(name, 0) for own in shared) for each in shared for name in each}

    def average(self, arrays: Arrays) -> Arrays:
        if self.size == 1:
            return arrays
        mx.eval(arrays)
        device.check_work()
        self.share(None)
        # As a list, since MLX would turn dotted names into a tree.
        names = sorted(arrays)
        with self._communicating():
            means = nn.average_gradients([arrays[name] for name in names], self._group)
            mx.eval(means)
        by_name = dict(zip(names, means, strict=True))
        return {name: by_name[name] for name in arrays}

    def joined(self, arrays: Sequence[mx.array]) -> tuple[list[mx.array], int]:
        """Concatenate each array over all machines, by rank. Also return the index of this machine's first row."""
        mx.eval(arrays)
        device.check_work()
        counts = self.share(len(arrays[0]))
        if self.size == 1:
            return list(arrays), 0
        whole = []
        with self._communicating():
            for own in arrays:
                padding = mx.zeros((max(counts) - len(own), *own.shape[1:]), own.dtype)
                each = mx.distributed.all_gather(mx.concatenate([own, padding])[None], group=self._group, stream=mx.cpu)
                whole.append(mx.concatenate([each[rank, :count] for rank, count in enumerate(counts)]))
                mx.eval(whole)
        return whole, sum(counts[: self.rank])

    def from_rank_zero(self, arrays: Arrays) -> Arrays:
        """Rank 0's float32 arrays, bit for bit. Every machine passes arrays of the same shapes."""
        if self.size == 1:
            return arrays
        self.share(None)
        copies = {}
        with self._communicating():
            for name in sorted(arrays):
                bits = arrays[name].view(mx.int32) if self.is_rank_zero else mx.zeros(arrays[name].shape, mx.int32)
                copies[name] = mx.distributed.all_sum(bits, group=self._group, stream=mx.cpu).view(mx.float32)
                mx.eval(copies[name])
        return {name: copies[name] for name in arrays}
