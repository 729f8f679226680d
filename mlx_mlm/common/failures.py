"""Turn failures of the machine (its GPU, its platform, a cloud drive) into an MlxMlmError that says what helps."""

import errno
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mlx_mlm.common.errors import MlxMlmError
from mlx_mlm.common.macos import not_downloaded
from mlx_mlm.common.supported import platform_problem

_FROM_METAL = re.compile(r"\[(METAL|metal::\w+|malloc)\]")
LESS_WORK = "use a smaller batch, shorter texts or a smaller model"


class _Kind(NamedTuple):
    """One kind of GPU failure. In ``remedy``, {less} is replaced by advice on how to compute less at once.

    A ``temporary`` one comes from the GPU's load or its memory, so the same work may succeed later.
    """

    pattern: str
    cause: str
    remedy: str
    temporary: bool = False


_TRY_AGAIN = (
    "Close other programs that use the GPU, and try again. If it still fails, restart the Mac, or set "
    "MLX_MLM_REFERENCE=all in the environment to use only MLX's own kernels."
)
# The first that matches applies.
_KINDS = (
    _Kind(
        r"Impacting ?Interactivity",
        "macOS stopped the GPU's work to keep the display responsive",
        "Set AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 in the environment, or turn the display off while the command runs "
        "(pmset displaysleepnow). If it still happens, {less}.",
        temporary=True,
    ),
    _Kind(
        r"Resource limit",
        "Metal ran out of buffers",
        "A new process starts with all of them. If it happens again, please report it.",
        temporary=True,
    ),
    _Kind(
        r"Insufficient Memory|OutOfMemory|Unable to allocate",
        "There was not enough memory",
        "Close other programs, or {less}.",
        temporary=True,
    ),
    _Kind(r"maximum allowed buffer size", "An array was too large for the GPU", "To make it fit, {less}."),
    _Kind(
        r"Timeout|Hang",
        "macOS stopped the GPU's work because it took too long",
        "Close other programs that use the GPU, or {less}.",
    ),
    _Kind(
        r"No Metal device",
        "This process cannot reach the GPU",
        "Run it in an ordinary terminal, outside any sandbox or virtual machine.",
    ),
    _Kind(
        r"Unable to (build|load)",
        "Metal could not build a kernel",
        "Set MLX_MLM_REFERENCE=all in the environment to use only MLX's own kernels, and please report it with the "
        "output of `mlx-mlm doctor`.",
    ),
    _Kind(r"InnocentVictim", "The GPU failed", _TRY_AGAIN, temporary=True),
    _Kind(r"", "The GPU failed", _TRY_AGAIN),
)


def _reported(error: BaseException) -> str:
    return str(error).splitlines()[0].rstrip(". ")  # A compiler's whole log may follow.


def _kind_of(error: BaseException) -> _Kind:
    return next(kind for kind in _KINDS if re.search(kind.pattern, _reported(error)))


def is_temporary(error: BaseException) -> bool:
    return is_gpu_failure(error) and _kind_of(error).temporary


def is_gpu_failure(error: BaseException) -> bool:
    # MLX raises a plain RuntimeError for every GPU failure, so only the text identifies it.
    # One that happens while MLX is being imported arrives as an ImportError.
    return isinstance(error, RuntimeError | ImportError) and _FROM_METAL.match(str(error)) is not None


def explain(error: BaseException, less: str = LESS_WORK) -> str:
    """A message for the user: the cause with MLX's error text, then the remedies on a second line."""
    kind = _kind_of(error)
    return f"{kind.cause}: {_reported(error)}.\n{kind.remedy.format(less=less)}"


@contextmanager
def failures_explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_gpu_failure(error):
            raise MlxMlmError(explain(error)) from error
        if isinstance(error, ImportError) and (problem := platform_problem()):
            raise MlxMlmError(problem) from error
        # macOS gives this error for a cloud file, if the process is not allowed to wait for its download.
        if isinstance(error, OSError) and error.errno == errno.EDEADLK and platform.system() == "Darwin":
            raise not_downloaded(str(error.filename or "A file that this command reads"), error) from error
        raise
