"""Hands inputs from the event loop to the model's thread, which runs those of many requests together."""

import asyncio
import contextlib
import queue
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.failures import failures_explained
from mlx_mlm.ops import device

IDLE_SECONDS = 30  # after which the memory that is cached for the next pass is freed


class Work(NamedTuple):
    """``function(inputs, *options)`` gives a result for each input. Inputs of equal work can run together."""

    function: Callable[..., Sequence[Any]]
    options: tuple[Hashable, ...] = ()


class _Job(NamedTuple):
    work: Work
    inputs: Sequence[Any]
    tokens: int
    future: "asyncio.Future[Sequence[Any]]"


Outcome = tuple[_Job, Sequence[Any] | Exception]


class Batcher:
    """No job waits for others: a pass takes those that came during the pass before it."""

    def __init__(self) -> None:
        self.tokens = device.efficient_tokens()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()

    async def results(self, work: Work, inputs: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """``sizes`` are the inputs' tokens. A large request is queued a part at a time, so others pass in between."""
        results: list[Any] = []
        for part, tokens in self._parts(inputs, sizes):
            future: asyncio.Future[Sequence[Any]] = asyncio.get_running_loop().create_future()
            self._jobs.put(_Job(work, part, tokens, future))
            results.extend(await future)
        return results

    def _parts(self, inputs: Sequence[Any], sizes: Sequence[int]) -> Iterator[tuple[Sequence[Any], int]]:
        first = tokens = 0
        for index, size in enumerate(sizes):
            if index > first and tokens + size > self.tokens:
                yield inputs[first:index], tokens
                first, tokens = index, 0
            tokens += size
        yield inputs[first:], tokens

    def close(self) -> None:
        """Make :meth:`run` return. No job may follow."""
        self._jobs.put(None)

    def run(self) -> None:
        """Run jobs until :meth:`close`. MLX's streams belong to threads, so call it where the model was loaded."""
        while (first := self._next()) is not None:
            for jobs in self._with_waiting(first):
                outcomes = _outcomes(jobs)
                jobs[0].future.get_loop().call_soon_threadsafe(_settle, outcomes)

    def _next(self) -> _Job | None:
        with contextlib.suppress(queue.Empty):
            return self._jobs.get(timeout=IDLE_SECONDS)
        device.release_memory()
        return self._jobs.get()

    def _with_waiting(self, job: _Job) -> list[list[_Job]]:
        """``job`` and those behind it that fill a pass, grouped by work, without those whose client has left."""
        groups: dict[Work, list[_Job]] = {}
        tokens = 0
        while True:
            if not job.future.cancelled():
                groups.setdefault(job.work, []).append(job)
                tokens += job.tokens
            if tokens >= self.tokens or self._jobs.empty():
                break
            if (following := self._jobs.get()) is None:
                self.close()
                break
            job = following
        return list(groups.values())


def _outcomes(jobs: list[_Job]) -> list[Outcome]:
    """If jobs fail together, each runs again alone, so that only the one at fault gets the error."""
    function, options = jobs[0].work
    try:
        with failures_explained():
            results = function([each for job in jobs for each in job.inputs], *options)
            device.check_work()
    except Exception as error:
        if len(jobs) == 1:
            return [(jobs[0], error)]
    else:
        outcomes: list[Outcome] = []
        end = 0
        for job in jobs:
            start, end = end, end + len(job.inputs)
            outcomes.append((job, results[start:end]))
        return outcomes
    return [outcome for job in jobs for outcome in _outcomes([job])]


def _settle(outcomes: list[Outcome]) -> None:
    for job, outcome in outcomes:
        if job.future.cancelled():
            continue
        if isinstance(outcome, Exception):
            job.future.set_exception(outcome)
        else:
            job.future.set_result(outcome)
