"""What stands in for Metal's compiler and the GPU, and proof that each check can fail."""

import re
import shutil
import sys
from importlib import resources

import mlx.core as mx
import pytest

from mlx_mlm.ops.metal.loss_rows import loss_rows
from tests.ops.metal.cases import Rows
from tests.ops.metal.emulator import KernelError, check_address_spaces, exported

SOURCE = (resources.files("mlx_mlm.ops.metal") / "loss_rows.metal").read_text()
BARRIERS = list(re.finditer(r"\w+_barrier\(.*\);", SOURCE))
needs_clang = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("clang++"), reason="the address space check needs Linux and clang++"
)


def generated(rows, size, gradient=True):
    arrays = Rows.random(rows, size, mx.bfloat16).arrays()
    return exported(lambda *arrays: loss_rows(*arrays, 0.1, gradient)[:2], *arrays).source


def before(line, addition):
    return lambda source: source.replace(line, f"{addition}\n{line}", 1)


@needs_clang
@pytest.mark.parametrize(("rows", "size", "gradient"), [(1, 7, True), (7, 8, False), (8, 7, True), (8, 8, True)])
def test_address_spaces_are_right_for_small_and_large_inputs(rows, size, gradient, install):
    install()
    source = generated(rows, size, gradient)
    assert f"const {'constant' if rows < 8 else 'device'} int32_t* ids" in source
    assert f"const {'constant' if size < 8 else 'device'} float* bias" in source
    check_address_spaces(source)


@needs_clang
def test_a_device_pointer_to_an_input_is_refused_only_when_the_input_is_small(install):
    install(edit=before("const int target", "const device int* alias = ids; (void)alias;"))
    check_address_spaces(generated(8, 8))
    with pytest.raises(KernelError, match=r"cannot initialize a variable|changes address space"):
        check_address_spaces(generated(7, 8))


@needs_clang
@pytest.mark.parametrize("memory", ["losses", "peaks"])
def test_a_pointer_without_an_address_space_is_refused(memory, install):
    install(edit=before("const int target", f"float* alias = {memory}; (void)alias;"))
    with pytest.raises(KernelError, match=r"cannot initialize a variable|changes address space"):
        check_address_spaces(generated(8, 8))


def test_the_kernel_has_one_barrier():
    assert len(BARRIERS) == 1


@pytest.mark.parametrize("barrier", BARRIERS, ids=lambda barrier: f"offset {barrier.start()}")
def test_removing_a_barrier_is_caught(barrier, emulator, install):
    install(emulator.metal_kernel, lambda source: source[: barrier.start()] + source[barrier.end() :])
    with pytest.raises(KernelError, match="depends on the order of the threads"):
        Rows.random(1, 1027).assert_match_pytorch()


FAULTS = {
    "some threads skip the barrier": ("threadgroup_barrier(", "if (member < 32) threadgroup_barrier(", "a barrier"),
    "some lanes skip a SIMD sum": ("= metal::simd_sum(mean)", "= lane ? metal::simd_sum(mean) : 0", "some lanes"),
    "a read past the row": ("spare < size", "spare <= size", "heap-buffer-overflow"),
    "a read past threadgroup memory": ("lane < SIMDGROUPS", "lane <= SIMDGROUPS", "out of bounds"),
    "an implicit conversion to bfloat": ("= T(0.0f)", "= 0.0f", "no match for .operator="),
    "a double": ("const float share", "const double share", "poisoned"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_a_gpu_would_not_allow_is_caught(fault, emulator, install):
    old, new, message = FAULTS[fault]
    install(emulator.metal_kernel, lambda source: source.replace(old, new, 1))
    with pytest.raises(KernelError, match=message):
        Rows.random(2, 1027, mx.bfloat16).assert_match_pytorch()


@pytest.mark.parametrize("write", ["losses[row] = 0.0f;", "means[simdgroup_index_in_threadgroup] = group_mean;"])
def test_memory_that_was_never_written_does_not_pass_for_zero(write, emulator, install):
    # Zero is the right value in both places, so only the poison can show that the write is missing.
    case = Rows.random(2, 40)
    case.logits[:], case.bias[:], case.weights[0] = 0, 0, 0
    install(emulator.metal_kernel, lambda source: source.replace(write, ""))
    assert abs(case.run(smoothing=0.1)[0]).max() > 1e30
