"""What the rest of the project may know about the device."""

import resource
import sys
from pathlib import Path

import mlx.core as mx

from mlx_mlm.ops.cpu import native


def on_gpu() -> bool:
    return mx.default_device() == mx.gpu


def describe() -> str:
    return f"{mx.device_info().get('device_name', 'unknown')} ({'GPU' if on_gpu() else 'CPU'})"


def default_dtype() -> str:
    """For products. A CPU gains nothing from 16 bits."""
    return "bfloat16" if on_gpu() else "float32"


def peak_memory() -> int:
    """The most bytes that this process has held. Metal's buffers are not all counted as resident, so MLX is asked."""
    if sys.platform == "linux":  # There getrusage starts from the size of the parent process.
        resident = 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])
    else:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return max(resident, mx.get_peak_memory())


def release_memory() -> None:
    """Hand back what is kept for the next step, when there will be none."""
    mx.clear_cache()
    native.release()


def limit_cache() -> None:
    """Cap the freed buffers that MLX keeps. On Metal they otherwise grow to the memory limit, unreported."""
    mx.set_cache_limit(2**30 if on_gpu() else 2**25)
