"""Puts a Python function into MLX's graph, where it runs at evaluation, also under ``mx.compile``."""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import sysconfig
from pathlib import Path

import mlx.core as mx

from tests.ops.metal.programs import HERE, cached, run

FLAGS = ["-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", "-DNDEBUG", "-DNB_DOMAIN=mlx"]


def defer(function, inputs, shapes, dtypes):
    """Arrays that ``function`` will fill. It turns a list of the inputs' bytes into the outputs' bytes, joined."""
    models = [mx.zeros(shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True)]
    return _module().defer(function, [mx.contiguous(array) for array in inputs], models)


def _build(path):
    import nanobind  # It is installed only on Linux.

    mlx, binding = Path(mx.__file__).parent, Path(nanobind.__file__).parent
    folders = [
        sysconfig.get_paths()["include"],
        mlx / "include",
        binding / "include",
        binding / "ext/robin_map/include",
    ]
    sources = [HERE / "primitive.cpp", binding / "src/nb_combined.cpp"]
    run(["g++", *FLAGS, *(f"-I{folder}" for folder in folders), *sources, f"-L{mlx / 'lib'}", "-lmlx", "-o", path])


@functools.cache
def _module():
    versions = [mx.__version__, importlib.metadata.version("nanobind"), importlib.machinery.EXTENSION_SUFFIXES[0]]
    path = cached("primitive.so", [*versions, *FLAGS, (HERE / "primitive.cpp").read_text()], _build)
    spec = importlib.util.spec_from_file_location("emulator_primitive", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
