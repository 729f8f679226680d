"""Telling a failure of the GPU from a bug, and saying what helps.

MLX raises a plain RuntimeError for each of them, so they are known by their text.
"""

import re
from typing import NamedTuple

_FROM_METAL = re.compile(r"\[(METAL|metal::\w+|malloc)\]")
LESS_WORK = "use a smaller batch, shorter texts or a smaller model"


class _Kind(NamedTuple):
    """In a ``remedy``, {less} is the way to compute less at once."""

    pattern: str
    cause: str
    remedy: str


# The first that matches applies.
_KINDS = (
    _Kind(
        r"Impacting ?Interactivity",
        "macOS stopped the GPU's work to keep the display responsive",
        "Set AGX_RELAX_CDM_CTXSTORE_TIMEOUT=1 in the environment, or turn the display off while the command runs "
        "(pmset displaysleepnow). If it still happens, {less}.",
    ),
    _Kind(
        r"Resource limit",
        "Metal ran out of buffers",
        "A new process starts with all of them. If it happens again, please report it.",
    ),
    _Kind(
        r"Insufficient Memory|OutOfMemory|Unable to allocate",
        "There was not enough memory",
        "Close other programs, or {less}.",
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
    _Kind(
        r"",
        "The GPU failed",
        "Close other programs that use the GPU, and try again. If it still fails, restart the Mac, or set "
        "MLX_MLM_REFERENCE=all in the environment to use only MLX's own kernels.",
    ),
)


def is_gpu_failure(error: BaseException) -> bool:
    # One that happens while MLX is being imported arrives as an ImportError.
    return isinstance(error, RuntimeError | ImportError) and _FROM_METAL.match(str(error)) is not None


def explain(error: BaseException, less: str = LESS_WORK) -> str:
    """The cause, with MLX's own words, and on a second line the remedies."""
    said = str(error).splitlines()[0].rstrip(". ")  # A compiler's whole log may follow.
    kind = next(kind for kind in _KINDS if re.search(kind.pattern, said))
    return f"{kind.cause}: {said}.\n{kind.remedy.format(less=less)}"
