"""Fixtures for every test. Their folders are shared by the whole run: copy one before changing it."""

import functools
import gc
import os
from contextlib import nullcontext
from pathlib import Path

import pytest

# Native code is built into the cache, so it lasts between runs, but apart from the user's own.
os.environ["MLX_MLM_CACHE"] = str(Path(__file__).parent.parent / ".pytest_cache" / "mlx-mlm")
os.environ.setdefault("MLX_ENABLE_TF32", "0")
# PyTorch's threads wait for each other after every op, which is slow while the other test process has a core.
os.environ.setdefault("MKL_NUM_THREADS", "1")
# ONNX Runtime, in Python and in Node, would report its use to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Without bytecode, each process that a test starts spends a third of its start on compiling the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import mlx_mlm  # noqa: F401 (before anything imports MLX, or its matrix products stay slow on Linux)
from tests.ops.metal.fixtures import *  # noqa: F403
from tests.support.corpus import lines
from tests.support.fusion import fusing
from tests.support.tiny import FAMILIES, make_tiny


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The tests' imports make a million lasting objects, which the garbage collector would search again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    """A function from a family's name to the folder of its tiny model."""
    return functools.cache(lambda family: make_tiny(family, tmp_path_factory.mktemp(f"tiny-{family}")))


@pytest.fixture(scope="session", params=FAMILIES)
def tiny(request, tiny_of):
    return tiny_of(request.param)


@pytest.fixture(scope="session")
def tiny_bert(tiny_of):
    return tiny_of("bert")


@pytest.fixture(scope="session")
def tiny_modernbert(tiny_of):
    return tiny_of("modernbert")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A text file of 400 distinct lines."""
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(lines()) + "\n", encoding="utf-8")
    return path


@pytest.fixture(params=["fast", "reference"])
def path(request):
    """Run the test on the machine's fast path, and on the plain MLX one."""
    from mlx_mlm.ops.dispatch import reference_path

    with reference_path() if request.param == "reference" else nullcontext():
        yield request.param


@pytest.fixture(scope="session", autouse=True)
def _unfused():
    """On Linux, graphs are traced but not fused, except in tests that are marked ``fused``."""
    from mlx_mlm.ops import dispatch

    with fusing(False), pytest.MonkeyPatch.context() as patch:
        if dispatch.pretend_gpu:  # For the processes that tests start. This one has read the variable already.
            patch.setenv("MLX_DISABLE_COMPILE", "1")
        yield


@pytest.fixture(scope="session", autouse=True)
def _unsynced():
    """A run waits for the disk some fifty times, which only a power cut would reveal. New processes still wait."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(autouse=True)
def _follow_markers(request, monkeypatch):
    """The tests of the pretend-GPU run are too short for a shape to recur, so they compile every forward pass."""
    from mlx_mlm.ops import compiling

    if request.node.get_closest_marker("pretend_gpu"):
        monkeypatch.setattr(compiling, "UNCOMPILED_PASSES", 0)
    with fusing(True) if request.node.get_closest_marker("fused") else nullcontext():
        yield


@pytest.fixture
def as_on_gpu(monkeypatch):
    """Take a GPU's defaults and graph, on any machine."""
    from mlx_mlm.ops import dispatch

    monkeypatch.setattr(dispatch, "pretend_gpu", True)


@pytest.fixture
def exact_shapes(monkeypatch):
    """Neither pad nor compile the passes of inference, as on a Linux CPU."""
    from mlx_mlm.ops import compiling

    monkeypatch.setattr(compiling, "on_gpu", lambda: False)


@pytest.fixture
def in_float32(monkeypatch):
    """Runs in this process train in float32 on a GPU too. For a test whose tolerances leave no room for 16 bits."""
    from mlx_mlm.ops import device

    monkeypatch.setattr(device, "default_dtype", lambda **_: "float32")
