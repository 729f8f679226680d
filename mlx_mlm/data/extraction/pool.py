"""Extracts the text of many documents at once, in a process for each core, into the cache.

The processes are started as plain commands. ``multiprocessing`` would run the user's script again in each of them.
"""

import dataclasses
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.files import PARTIAL, cache_folder
from mlx_mlm.data.extraction.cache import Outcome, Result, entry_name, outcome_of, private_folder
from mlx_mlm.data.extraction.formats import Format
from mlx_mlm.data.extraction.worker import OUT_OF_MEMORY, Job
from mlx_mlm.data.files import File, printable

# What one file may take: a fixed amount, and more for each megabyte of it.
SECONDS, SECONDS_PER_MEGABYTE = 15, 45
MEMORY, MEMORY_PER_BYTE = 800_000_000, 40

TOO_SLOW = "too slow to read, for its size. Save it again, or as plain text"
TOO_MUCH_MEMORY = "in need of too much memory, for its size. Save it again, or as plain text"
CRASHED = "so damaged that its reader crashed. Save it again"

# The worker gets this process's search path, and so never imports a file from the folder in which it starts.
_START = "import sys; sys.path[:] = sys.argv[1:]; from mlx_mlm.data.extraction.worker import main; main()"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def extract(
    documents: Sequence[tuple[File, Format]], encoding: str | None, advance: Callable[[float], None]
) -> list[Result]:
    """The result for each document. ``advance`` is called with the number of documents just done."""
    stopped = threading.Event()
    workers = [_Worker(stopped) for _ in range(min(cores(), len(documents)))]
    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    for index in range(len(documents)):
        waiting.put(index)
    done: queue.SimpleQueue[tuple[int, Result] | Exception] = queue.SimpleQueue()

    def work(worker: _Worker) -> None:
        try:
            while not stopped.is_set():
                index = waiting.get_nowait()
                done.put((index, _result(worker, *documents[index], encoding, folder)))
        except queue.Empty:
            pass
        except Exception as error:
            done.put(error)
        finally:
            worker.close()

    results: dict[int, Result] = {}
    try:
        folder = private_folder()
        with ThreadPoolExecutor(max(1, len(workers))) as threads:
            try:
                for worker in workers:
                    threads.submit(work, worker)
                while len(results) < len(documents):
                    if isinstance(answer := done.get(), Exception):
                        raise answer
                    results[answer[0]] = answer[1]
                    advance(1)
            finally:
                stopped.set()
                for worker in workers:
                    worker.kill()
    except OSError as error:
        raise MlxMlmError(
            f"Cannot keep the text of documents in {cache_folder('documents')}: {error.strerror or error}. "
            "Make room there, or set MLX_MLM_CACHE to another folder."
        ) from error
    return [results[index] for index in range(len(documents))]


def _result(worker: "_Worker", file: File, kind: Format, encoding: str | None, folder: Path) -> Result:
    digest = file.digest()
    entry = folder / entry_name(digest, kind, encoding)
    if outcome := outcome_of(entry):
        return entry, outcome
    size = file.stat().st_size
    descriptor, name = tempfile.mkstemp(PARTIAL, dir=folder)  # Only its owner can read it.
    os.close(descriptor)
    partial = Path(name)
    seconds = SECONDS + SECONDS_PER_MEGABYTE * size / 1e6
    job = Job(str(file.path.absolute()), kind.reader, encoding, name, seconds, MEMORY + MEMORY_PER_BYTE * size)
    try:
        cause = worker.run(job, file)
        if cause == CRASHED:  # Something else may have ended the process, or an earlier file may have harmed it.
            cause = worker.run(job, file)
        if cause:
            return None, Outcome(cause)
        if file.digest() != digest:
            raise MlxMlmError(
                f"{file.name} changed while it was being read. Run the command again once it is complete."
            )
        if (outcome := outcome_of(partial)) is None:
            raise MlxMlmError(
                f"The text of {file.name} was removed from {folder} as it was made. Run the command again."
            )
        partial.replace(entry)
        return entry, outcome
    finally:
        partial.unlink(missing_ok=True)


class _Worker:
    """A process that is started for the first file that is not in the cache, and again after a file ends it."""

    def __init__(self, stopped: threading.Event) -> None:
        self.stopped = stopped
        self.process: subprocess.Popen[bytes] | None = None

    def run(self, job: Job, file: File) -> str | None:
        """Do the job. If that ends the process, return the cause."""
        process = self.process or self._start()
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(dataclasses.asdict(job)).encode() + b"\n")
            process.stdin.flush()
        if answer := process.stdout.readline():
            if problem := json.loads(answer):
                raise MlxMlmError(f"Cannot read {file.name}: {printable(problem, 600)}")
            return None
        status = process.wait()
        self.close()
        return {-signal.SIGPROF: TOO_SLOW, OUT_OF_MEMORY: TOO_MUCH_MEMORY}.get(status, CRASHED)

    def _start(self) -> subprocess.Popen[bytes]:
        if self.stopped.is_set():
            raise MlxMlmError("Reading was stopped.")
        command = [sys.executable, "-c", _START, *map(str, sys.path)]
        with tempfile.TemporaryFile() as errors:
            # In a session of its own, it does not get the terminal's Ctrl-C. It ends when its input does.
            self.process = process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, start_new_session=True
            )
            assert process.stdout
            if self.stopped.is_set() or b"ready\n" not in process.stdout:
                errors.seek(0)
                reason = printable(errors.read().decode(errors="replace").strip().rpartition("\n")[2])
                raise MlxMlmError(f"Cannot start {sys.executable} to read documents: {reason}. Install mlx-mlm again.")
        return process

    def kill(self) -> None:
        if process := self.process:
            process.kill()

    def close(self) -> None:
        if process := self.process:
            self.process = None
            with suppress(BrokenPipeError), process:
                process.kill()
