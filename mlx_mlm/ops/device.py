"""What the rest of the project may know about the device."""

import os
import re
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import mlx.core as mx

from mlx_mlm.ops.cpu import blas, native
from mlx_mlm.ops.dispatch import OPS, on_gpu, rounded_products


def describe() -> str:
    return f"{mx.device_info().get('device_name', 'unknown')} ({'GPU' if on_gpu() else 'CPU'})"


def default_dtype(*, allow_float16: bool = False) -> str:
    """The dtype of matrix products. Few CPUs gain from 16 bits, and an M1 or M2 only emulates bfloat16.

    Allow float16 only where an overflow would be detected and handled.
    """
    if not on_gpu():
        return "float32"
    emulates_bfloat16 = re.search(r"\bM[12]\b", str(mx.device_info().get("device_name", "")))
    return "float16" if allow_float16 and emulates_bfloat16 else "bfloat16"


def array_dtype(dtype: str) -> mx.Dtype:
    """The dtype of the arrays, for products in ``dtype``.

    If it differs, the native kernels round the operands themselves, under :func:`rounded_products`.
    """
    return mx.float32 if dtype == "bfloat16" and is_native() and native.has_bfloat16() else getattr(mx, dtype)


@contextmanager
def training_products(dtype: str) -> Iterator[None]:
    """The context for a step or an evaluation of a run in ``dtype``.

    With the native kernels, only small products are left to MLX, such as those of ExLM's alignments.
    """
    rounded = array_dtype(dtype) != getattr(mx, dtype)
    with rounded_products(rounded), blas.on_one_thread() if is_native() else nullcontext():
        yield


def efficient_tokens() -> int:
    """How many tokens keep the device busy with a base-sized model. More at once would only take memory."""
    return 8192 if on_gpu() else 2048


def uses_every_core() -> bool:
    """Whether other work on the CPU slows a pass down."""
    return not on_gpu()


def inference_tokens() -> int:
    """The same for a pass of inference. On a CPU, fewer tokens keep more of a layer's arrays in cache."""
    return efficient_tokens() // (1 if on_gpu() else 2)


def typical_flops() -> float:
    """A rough rate of useful FLOPs in training, to size the steps of a timed run. It is assumed, not measured."""
    return 3e12 if on_gpu() else 5e10 * native.thread_count()


def is_native() -> bool:
    """Whether the native kernels run, which hold everything in float32 and make no temporary arrays."""
    return not on_gpu() and all(op.choice().path == "native" for op in list(OPS.values()) if op.self_check)


def total_memory() -> int:
    """The machine's memory, or a container's share of it."""
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def usable_memory() -> int:
    """Bytes that a run may use. A quarter is kept free (up to 2.5 GB on a small laptop), and Metal's limit applies."""
    total = total_memory()
    usable = total - min(total // 3, max(total // 4, 5 * 2**29))
    return min(usable, int(mx.device_info().get("max_recommended_working_set_size", usable)))


def _status(field: bytes) -> int:
    return 1024 * int(Path("/proc/self/status").read_bytes().partition(field)[2].split()[0])


def peak_memory() -> int:
    """The most bytes that this process has held. Metal's buffers are not all counted as resident, so MLX is asked."""
    # On Linux, getrusage starts from the size of the parent process.
    resident = _status(b"VmHWM:") if sys.platform == "linux" else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # MLX's peak leaves out its cache of freed buffers, so the cache's current size is added.
    cached = mx.get_cache_memory() if on_gpu() else 0
    return max(resident, mx.get_peak_memory() + cached)


def current_memory() -> int | None:
    """The bytes that this process holds now, or None if the system does not report it."""
    return _status(b"VmRSS:") if sys.platform == "linux" else None


def _plain_cache() -> int:
    return 2**30 if on_gpu() else 2**26


def default_cache() -> int:
    return 2**23 if is_native() else _plain_cache()  # The native kernels have their own memory.


def limit_cache(size: int) -> None:
    """Cap the freed buffers that MLX keeps. On Metal they otherwise grow to the memory limit, unreported."""
    mx.set_cache_limit(size)


@contextmanager
def working_memory() -> Iterator[None]:
    """Cap MLX's cache for a job; afterwards, free the cached memory and restore the caller's cap."""
    before = mx.set_cache_limit(_plain_cache())
    try:
        yield
        check_work()
    finally:
        release_memory()
        mx.set_cache_limit(before)


def check_work() -> None:
    """Raise any failure of the work so far. Call it before results are trusted.

    ``mx.eval`` can return from a command buffer that failed, with wrong values, and leave the error to a later call.
    """
    mx.synchronize()


@contextmanager
def without_gpu() -> Iterator[None]:
    """Compute on the CPU, which reads the same memory. A GPU that has failed may refuse all further work."""
    with mx.stream(mx.cpu):
        yield


def release_memory() -> None:
    """Free the memory that is cached for the next step. Call it after the last step."""
    mx.clear_cache()
    native.release()
