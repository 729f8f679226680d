"""Fast matrix products for MLX's own operations on Linux.

MLX's CPU wheel bundles the reference BLAS, some fifty times slower than OpenBLAS. A library that exports
``cblas_sgemm`` and is loaded before MLX takes its place. This module must not import MLX.
"""

import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mlx_mlm.ops.cpu.toolchain import BuildError, cached_library, compile_with, find_compiler

problem: str | None = None  # why MLX's products are slow, and the fix
provider: str = "MLX's own"


def openblas_path() -> Path:
    """The library inside the scipy-openblas32 package."""
    spec = importlib.util.find_spec("scipy_openblas32")
    found = sorted(Path(spec.origin).parent.glob("lib/libscipy_openblas*.so")) if spec and spec.origin else []
    if not found:
        raise BuildError("the package scipy-openblas32 is not installed")
    return found[0]


@functools.cache
def _openblas() -> ctypes.CDLL:
    return ctypes.CDLL(str(openblas_path()))


def _forwarder() -> Path:
    source = Path(__file__).with_name("forward_sgemm.c")

    def build(output: Path) -> None:
        compiler = find_compiler("CC", ["cc", "gcc", "clang"])
        if compiler is None:
            raise BuildError("there is no C compiler")
        compile_with([*compiler, "-O2", "-shared", "-fPIC", source, "-o", output])

    return cached_library("sgemm", [source.read_text(), os.uname().machine], build)


def _forward_products() -> None:
    """The forwarder is not linked to OpenBLAS, since that would make all of OpenBLAS's symbols global too.

    Another copy of OpenBLAS, such as PyTorch's on Arm, would then call into this one and crash.
    """
    sgemm = ctypes.cast(_openblas().scipy_cblas_sgemm, ctypes.c_void_p)
    forwarder = ctypes.CDLL(str(_forwarder()), mode=ctypes.RTLD_GLOBAL)
    ctypes.c_void_p.in_dll(forwarder, "mlx_mlm_sgemm").value = sgemm.value


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Keep OpenBLAS's own threads asleep. After a product they spin for a while, on cores that the kernels need."""
    library = _openblas()
    before = library.scipy_openblas_get_num_threads()
    library.scipy_openblas_set_num_threads(1)
    try:
        yield
    finally:
        library.scipy_openblas_set_num_threads(before)


def install() -> None:
    """Give MLX a fast BLAS, or leave the reason why not in ``problem``."""
    global problem, provider
    if sys.platform != "linux":
        return
    slow = "MLX's matrix products will be tens of times slower than they could be"
    if "mlx.core" in sys.modules:
        problem = f"{slow}, because MLX was imported first. Put `import mlx_mlm` above every import of mlx."
        return
    try:
        _forward_products()
        provider = "OpenBLAS, from scipy-openblas32"
    except KeyboardInterrupt:
        # This runs while the package is imported, before the command line can catch anything.
        if sys.argv and Path(sys.argv[0]).name in ("mlx-mlm", "-m"):
            raise SystemExit(130) from None
        raise
    except (BuildError, OSError) as error:
        try:
            ctypes.CDLL("libopenblas.so.0", mode=ctypes.RTLD_GLOBAL)
            provider = "OpenBLAS, from the system"
        except OSError:
            problem = (
                f"{slow}: {error}, and the system has no OpenBLAS. Install either: `apt install g++` or "
                "`apt install libopenblas0` on Debian and Ubuntu."
            )
