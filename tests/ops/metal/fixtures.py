"""Kernels run on the GPU where there is Metal, and on the emulator elsewhere."""

import shutil
import sys

import mlx.core as mx
import pytest

from mlx_mlm.ops import dispatch, races
from mlx_mlm.ops.diagnosis import every_op
from mlx_mlm.ops.metal import launch
from tests.ops.metal.emulator import Emulator, real_metal_kernel
from tests.ops.metal.generated import exported


@pytest.fixture(scope="session")
def emulator():
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the emulator needs Linux and g++")
    return Emulator()


@pytest.fixture(scope="session")
def quick_emulator(emulator):
    return Emulator(thorough=False)


@pytest.fixture
def install(monkeypatch):
    """``install(factory, edit)`` has kernels made by ``factory``, from their source as changed by ``edit``."""

    def install(factory=real_metal_kernel, edit=None):
        def metal_kernel(*, source, **definition):
            if edit:
                assert edit(source) != source, "the edit no longer applies to the kernel"
                source = edit(source)
            return factory(source=source, **definition)

        monkeypatch.setattr(mx.fast, "metal_kernel", metal_kernel)
        launch.kernel.cache_clear()

    yield install
    launch.kernel.cache_clear()


@pytest.fixture
def gpu(request, install):
    """Makes Metal kernels run, and gives the factory that does it."""
    factory = real_metal_kernel if mx.metal.is_available() else request.getfixturevalue("emulator").metal_kernel
    install(factory)
    return factory


@pytest.fixture
def quick_gpu(request, install):
    """Like ``gpu``, for whole models: the emulator takes one thread order and has no sanitizers."""
    factory = real_metal_kernel if mx.metal.is_available() else request.getfixturevalue("quick_emulator").metal_kernel
    install(factory)
    return factory


@pytest.fixture
def kernel_sources(install):
    """A set that gains the generated source of every kernel that is launched. None runs: their outputs are zeros."""
    sources = set()

    def metal_kernel(**definition):
        kernel = real_metal_kernel(**definition)

        def call(*, inputs, **options):
            sources.add(exported(lambda *arrays: kernel(inputs=list(arrays), **options), *inputs).source)
            return list(map(mx.zeros, options["output_shapes"], options["output_dtypes"]))

        return call

    install(metal_kernel)
    return sources


@pytest.fixture
def first_use(monkeypatch, tmp_path):
    """No op has chosen a Metal path yet, and no race is recorded."""
    monkeypatch.setattr(dispatch, "_logged", set())
    monkeypatch.setattr(races, "cache_folder", lambda name: tmp_path / name)
    for op in every_op():
        monkeypatch.setattr(op, "choices", {key: value for key, value in op.choices.items() if key == "native"})


@pytest.fixture
def winning_kernels(first_use, monkeypatch):
    """Every kernel that passes its self-check is used, however slow."""
    monkeypatch.setattr(races, "race", lambda *_, **__: races.Result(2.0, 1.0, 2.0))


@pytest.fixture
def mac(winning_kernels, monkeypatch):
    """The ops take their Metal paths. Add ``gpu`` or ``quick_gpu`` to run them."""
    monkeypatch.setattr(dispatch, "pretend_gpu", True)
    monkeypatch.setattr(dispatch, "backend", lambda: "metal")
    if not mx.metal.is_available():  # MLX's own kernel cannot be forced on a CPU, where its plain form stands in.
        attend = mx.fast.scaled_dot_product_attention
        monkeypatch.setattr(
            mx.fast, attend.__name__, lambda *arrays, force_fused=False, **options: attend(*arrays, **options)
        )
