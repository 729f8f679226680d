"""The process that runs the readers, so that a file which crashes or hangs a library ends only this process.

It reads one job a line from standard input, writes the cache entry, and answers with one line.
"""

import dataclasses
import errno
import gzip
import importlib
import json
import os
import resource
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.data.extraction.base import DAMAGED, MAX_DEPTH, TOO_DEEP, Input, Unreadable
from mlx_mlm.data.extraction.cache import Outcome
from mlx_mlm.data.extraction.prose import tidy
from mlx_mlm.data.files import File, byte_blocks, is_compressed

OUT_OF_MEMORY = 75  # the exit status


@dataclasses.dataclass(frozen=True)
class Job:
    """``seconds`` of processor time and ``memory`` bytes are the most that the reader may take."""

    path: str
    reader: str
    encoding: str | None
    entry: str
    seconds: float
    memory: int


class _MemoryWatch(threading.Thread):
    """macOS does not enforce a limit on memory, so a thread checks it. The libraries release the GIL as they work."""

    ceiling = float("inf")

    def run(self) -> None:
        while True:
            time.sleep(0.05)
            if _resident_bytes() > self.ceiling:
                os._exit(OUT_OF_MEMORY)


def _resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * resource.getpagesize()


def main() -> None:
    """The answer to a job is null, or the text of an error that is not the file's fault."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not be taken for an answer.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    sys.setrecursionlimit(6 * MAX_DEPTH)
    watch = _MemoryWatch(daemon=True)
    watch.start()
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        job = Job(**json.loads(line))
        answer = None
        watch.ceiling = _resident_bytes() + job.memory
        # SIGPROF ends the process. It counts processor time, so a busy or sleeping machine does not set it off.
        signal.setitimer(signal.ITIMER_PROF, job.seconds)
        try:
            _write_entry(job)
        except ImportError as error:
            answer = f"{error}. Install the readers again with: pip install --upgrade 'mlx-mlm[documents]'"
        except OSError as error:
            answer = f"{error.strerror}. Make room in the cache, or set MLX_MLM_CACHE to another folder."
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), file=answers, flush=True)


def _write_entry(job: Job) -> None:
    module, _, function = job.reader.partition(".")
    reader = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    with gzip.open(job.entry, "wt", compresslevel=1, encoding="utf-8") as entry:
        try:
            with _opened(job) as source:
                size = 0
                for paragraph in reader(source):
                    size += len(paragraph.text)
                    source.check_expansion(size)
                    text = tidy(paragraph.text)
                    if any(map(str.isalnum, text)):
                        entry.write(json.dumps([text, paragraph.place], ensure_ascii=False) + "\n")
                outcome = Outcome(notes=dict(+source.notes))
        except Unreadable as error:
            outcome = Outcome(error.cause, error.detail)
        except RecursionError:
            outcome = Outcome(TOO_DEEP)
        except MemoryError:
            os._exit(OUT_OF_MEMORY)
        except ImportError:
            raise
        except Exception as error:  # The libraries' failures share no narrower class.
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
                raise
            outcome = Outcome(DAMAGED, str(error))
        entry.write(json.dumps(dataclasses.asdict(outcome)) + "\n")


@contextmanager
def _opened(job: Job) -> Iterator[Input]:
    file = File(Path(job.path), "it")
    with file.open() as stream:
        source = Input(stream, file.stat().st_size, job.encoding)
        if not is_compressed(file):
            yield source
            return
    with tempfile.TemporaryFile(dir=Path(job.entry).parent) as unpacked:
        try:
            unpacked.writelines(byte_blocks(file, lambda _: None))
        except MlxMlmError:
            source.check_expansion(unpacked.tell() + (1 << 20))
            raise Unreadable(DAMAGED) from None
        unpacked.seek(0)
        source.stream = cast(BinaryIO, unpacked)
        yield source
