"""Building and loading graph.cpp. That takes some seconds once; the result is kept with the native kernels."""

import functools
import importlib.machinery
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import mlx.core as mx
import nanobind

from mlx_mlm.ops.cpu.toolchain import BuildError, cached_library, compile_with, find_compiler

SOURCE = Path(__file__).with_name("graph.cpp")
FLAGS = ["-std=c++20", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNB_DOMAIN=mlx"]


def _build(output: Path) -> None:
    compiler = find_compiler("CXX", ["c++", "g++", "clang++"])
    if compiler is None:
        raise BuildError("there is no C++ compiler (on Debian and Ubuntu: apt install g++)")
    mlx, binder = Path(mx.__file__).parent, Path(nanobind.__file__).parent
    folders = [sysconfig.get_paths()["include"], mlx / "include", binder / "include", binder / "ext/robin_map/include"]
    command = [*compiler, *FLAGS, *(f"-I{folder}" for folder in folders), "-c"]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        objects = {source: Path(scratch, f"{source.stem}.o") for source in (SOURCE, binder / "src/nb_combined.cpp")}
        list(pool.map(compile_with, [[*command, source, "-o", built] for source, built in objects.items()]))
        compile_with([*compiler, "-shared", *objects.values(), f"-L{mlx / 'lib'}", "-lmlx", "-o", output])


@functools.cache
def extension() -> ModuleType:
    versions = [vars(mx)["__version__"], nanobind.__version__, importlib.machinery.EXTENSION_SUFFIXES[0]]
    path = str(cached_library("graph", [*versions, *FLAGS, SOURCE.read_text()], _build))
    loader = importlib.machinery.ExtensionFileLoader("mlx_mlm_graph", path)
    module = loader.create_module(importlib.machinery.ModuleSpec(loader.name, loader, origin=path))
    loader.exec_module(module)
    return module
