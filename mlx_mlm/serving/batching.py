"""Hands inputs from the event loop to the model's thread, which runs those of many requests together."""

import asyncio
import collections
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from mlx_mlm.common.failures import failures_explained
from mlx_mlm.ops import device

WAIT_SHARE, MOST_WAIT = 0.25, 0.01  # A pass waits for jobs this share of the last one's time, up to these seconds.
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
    """The event loop queues jobs, and the model's thread takes as many as fill a pass.

    A client that has its answer often sends its next request at once. A pass has a fixed cost, so it waits briefly
    for all the clients. On a GPU it waits for half, and runs while the event loop answers the other half; on a CPU,
    the two would compete for the cores. A single client never waits.
    """

    def __init__(self) -> None:
        self.tokens = device.efficient_tokens()
        self._turns = 1 if device.uses_every_core() else 2
        self._changed = threading.Condition()  # It guards the rest.
        self._waiting: collections.deque[_Job] = collections.deque()
        self._waiting_tokens, self._wanted, self._is_closed = 0, 1, False

    async def results(self, work: Work, inputs: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """``sizes`` are the inputs' tokens. A large request is queued a part at a time, so others pass in between."""
        results: list[Any] = []
        for part, tokens in self._parts(inputs, sizes):
            future: asyncio.Future[Sequence[Any]] = asyncio.get_running_loop().create_future()
            with self._changed:
                self._waiting.append(_Job(work, part, tokens, future))
                self._waiting_tokens += tokens
                if self._is_ready():
                    self._changed.notify()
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
        """Make :meth:`run` return."""
        with self._changed:
            self._is_closed = True
            self._changed.notify()

    def run(self) -> None:
        """Run passes until :meth:`close`. MLX's streams belong to threads, so call it where the model was loaded."""
        answered, seconds = 0, 0.0
        while not self._is_closed:
            if not self._wait(answered, min(MOST_WAIT, WAIT_SHARE * seconds)):
                device.release_memory()
            began, answered = time.perf_counter(), 0
            for jobs in self._take():
                outcomes = _outcomes(jobs)
                jobs[0].future.get_loop().call_soon_threadsafe(_settle, outcomes)
                answered += len(jobs)
            seconds = time.perf_counter() - began

    def _is_ready(self) -> bool:
        return len(self._waiting) >= self._wanted or self._waiting_tokens >= self.tokens or self._is_closed

    def _wait(self, answered: int, seconds: float) -> bool:
        """Wait up to ``seconds`` for enough jobs, and then for any. False if none comes for a long time."""
        with self._changed:
            self._wanted = max(1, (len(self._waiting) + answered) // self._turns)
            self._changed.wait_for(self._is_ready, seconds)
            self._wanted = 1
            return self._changed.wait_for(self._is_ready, IDLE_SECONDS)

    def _take(self) -> list[list[_Job]]:
        """The jobs that fill a pass, grouped by their work, without those whose client has left."""
        groups: dict[Work, list[_Job]] = {}
        tokens = 0
        with self._changed:
            while self._waiting and (not groups or tokens + self._waiting[0].tokens <= self.tokens):
                job = self._waiting.popleft()
                self._waiting_tokens -= job.tokens
                if not job.future.cancelled():
                    groups.setdefault(job.work, []).append(job)
                    tokens += job.tokens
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
