"""Building, loading and calling the native kernels."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import logging
import math
import os
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import mlx.core as mx

from mlx_mlm.ops.cpu.blas import openblas_path
from mlx_mlm.ops.cpu.toolchain import BuildError, cached_library, compile_with, find_compiler
from mlx_mlm.ops.dispatch import OPS, UnavailableError, rounds_products

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).parent
_MLX_VERSION: str = vars(mx)["__version__"]
_COMMON_FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-DNDEBUG", "-pthread"]
# None of these gives up infinities or NaN. Sums are reordered only where a pragma allows it.
_KERNEL_FLAGS = ["-O3", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=fast"]
_PROCESSOR_FLAGS = {"x86_64": ["-march=native", "-mprefer-vector-width=512"], "aarch64": ["-mcpu=native"]}


def run(
    kernel: str,
    inputs: Sequence[mx.array | None],
    shapes: Sequence[Sequence[int]],
    numbers: Sequence[float] = (),
    *,
    overwrite: int = 0,
) -> list[mx.array]:
    """Add a kernel to the graph, with one float32 output for each of ``shapes``.

    Each of the first ``overwrite`` outputs reuses the memory of the input of the same index, if nothing else needs it.
    """
    module = _load()
    if isinstance(module, str):
        raise UnavailableError(f"The native CPU kernels are off, so this run is several times slower: {module}.")
    floats = [float(number) for number in numbers]
    return module.run(kernel, list(inputs), list(shapes), floats, overwrite, rounds_products())


def has_bfloat16() -> bool:
    """Whether the kernels run, on a processor that has instructions for products in bfloat16."""
    return OPS["linear"].choice().path == "native" and not isinstance(module := _load(), str) and module.has_bfloat16()


def take_over_sums(arrays: Sequence[mx.array]) -> None:
    """Let the kernels do the large sums in the graph of ``arrays``, which must not be differentiated afterwards.

    MLX would do them on one thread and in new memory, since it works in place only in memory of its own.
    """
    if OPS["linear"].choice().path == "native" and not isinstance(module := _load(), str):
        module.take_over_sums(list(arrays))


def map_file(path: Path) -> mx.array | None:
    """A file from its ninth byte on as float32, with no copy; or None where that cannot be done."""
    if OPS["linear"].choice().path != "native" or isinstance(module := _load(), str):
        return None
    with path.open("rb") as file:
        return module.map_file(file.fileno(), os.fstat(file.fileno()).st_size)


def read_file(path: Path, offset: int, size: int) -> mx.array | None:
    """``size`` bytes of a file as float32, in the kernels' own memory; or None where that cannot be done."""
    if OPS["linear"].choice().path != "native" or isinstance(module := _load(), str) or not 0 < size < 2**33:
        return None
    with path.open("rb") as file:
        return module.read_file(file.fileno(), offset, size // 4)


def run_kernels(arrays: Sequence[mx.array]) -> None:
    """Run every kernel that the arrays depend on, faster than ``mx.eval`` would. Not within a gradient or a trace."""
    if _load.cache_info().currsize and not isinstance(module := _load(), str):
        module.run_kernels(arrays)


def record(function: Callable[[list[mx.array]], list[mx.array]], like: Sequence[mx.array]) -> Any:
    """Trace ``function`` once. The result's ``replay(arrays)`` builds its graph again, with no Python."""
    module = _load()
    assert not isinstance(module, str), module
    placeholders = [module.placeholder(array) for array in like]
    return module.Recording(placeholders, function(placeholders))


def release() -> None:
    """Return the kernels' free memory to the system. They keep it otherwise, for the next step."""
    if _load.cache_info().currsize and not isinstance(module := _load(), str):
        module.release()


def as_float32(*arrays: mx.array | None) -> list[mx.array]:
    """The arrays that are not None, cast to float32, the only dtype that the kernels compute in."""
    return [array.astype(mx.float32) for array in arrays if array is not None]


def thread_count() -> int:
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    available = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container may see every core, but be limited to a few cores' time.
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        available = min(available, math.ceil(int(quota) / int(period)))
    return min(int(chosen) if chosen.isdecimal() and int(chosen) else available, 64)  # 64 is OpenBLAS's limit.


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise BuildError(f"the package {name} is not installed")
    return Path(spec.origin).parent


def _processor() -> str:
    """The first processor's model and instruction sets."""
    with Path("/proc/cpuinfo").open() as lines:
        first = lines.read(8192).split("\n\n")[0].splitlines()
    return "\n".join(line for line in first if line.startswith(("model name", "flags", "Features", "CPU part")))


def _build(output: Path) -> None:
    import sysconfig
    import tempfile
    from concurrent.futures import ThreadPoolExecutor

    compiler = find_compiler("CXX", ["c++", "g++", "clang++"])
    if compiler is None:
        raise BuildError("there is no C++ compiler (on Debian and Ubuntu: apt install g++)")
    python = Path(sysconfig.get_paths()["include"])
    if not (python / "Python.h").exists():
        raise BuildError("Python's headers are missing (on Debian and Ubuntu: apt install python3-dev)")
    mlx, nanobind = _package("mlx.core"), _package("nanobind")
    logger.info("Building the native CPU kernels for this machine. This happens once, and takes some seconds.")
    includes = [python, mlx / "include", nanobind / "include", nanobind / "ext/robin_map/include"]
    binding = ["-O1", "-fno-strict-aliasing", "-DNB_DOMAIN=mlx", *(f"-I{folder}" for folder in includes)]
    kernel = [*_KERNEL_FLAGS, *_PROCESSOR_FLAGS.get(platform.machine(), [])]
    units = {nanobind / "src/nb_combined.cpp": binding, SOURCES / "binding.cpp": binding}
    units |= {source: kernel for source in sorted(SOURCES.glob("[!.]*.cpp")) if source not in units}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(min(thread_count(), 8)) as pool:
        objects = {source: Path(folder) / f"{source.stem}.o" for source in units}
        commands: list[list[str | Path]] = [
            [*compiler, *_COMMON_FLAGS, *units[source], "-c", source, "-o", objects[source]] for source in units
        ]
        list(pool.map(compile_with, commands))
        libraries: list[str | Path] = [f"-L{mlx / 'lib'}", "-lmlx", openblas_path()]
        compile_with([*compiler, "-shared", "-pthread", *objects.values(), *libraries, "-o", output])


@functools.cache
def _load() -> ModuleType | str:
    """The extension, or why there is none."""
    try:
        sources = [path.read_text() for path in sorted(SOURCES.glob("[!.]*")) if path.suffix in (".cpp", ".h")]
        versions = [_MLX_VERSION, importlib.machinery.EXTENSION_SUFFIXES[0], *platform.libc_ver()]
        versions += [(_package("nanobind") / "__init__.py").read_text(), openblas_path().name]
        path = cached_library("kernels", [*versions, _processor(), *_COMMON_FLAGS, *_KERNEL_FLAGS, *sources], _build)
    except (BuildError, OSError) as error:
        return f"they could not be built: {error}"
    try:
        ctypes.CDLL(str(openblas_path()))
        loader = importlib.machinery.ExtensionFileLoader("mlx_mlm_kernels", str(path))
        module = loader.create_module(importlib.machinery.ModuleSpec(loader.name, loader, origin=str(path)))
        loader.exec_module(module)
        module.start(thread_count(), mx.zeros(1))
    except TypeError:
        return f"the installed nanobind is not the one that MLX {_MLX_VERSION} was built with; reinstall mlx-mlm"
    except (ImportError, OSError) as error:
        return f"{error}; delete {path} to build them again"
    return module
