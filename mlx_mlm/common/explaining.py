"""The failures of the machine that every command and public function turns into an MlxMlmError."""

import errno
import platform
from collections.abc import Iterator
from contextlib import contextmanager

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.gpu_failures import explain, is_gpu_failure
from mlx_mlm.common.icloud import not_downloaded
from mlx_mlm.common.supported import platform_problem


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_gpu_failure(error):
            raise MlxMlmError(explain(error)) from error
        if isinstance(error, ImportError) and (problem := platform_problem()):
            raise MlxMlmError(problem) from error
        # What macOS answers to a process that may not wait for a download.
        if isinstance(error, OSError) and error.errno == errno.EDEADLK and platform.system() == "Darwin":
            raise not_downloaded(str(error.filename or "A file that this command reads"), error) from error
        raise
