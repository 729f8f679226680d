"""Proof that the emulator catches faults that are put into the loss kernel."""

import re
from importlib import resources

import mlx.core as mx
import pytest

from tests.ops.metal.cases import Rows
from tests.ops.metal.generated import KernelError

SOURCE = (resources.files("mlx_mlm.ops.metal") / "loss_rows.metal").read_text()
BARRIERS = list(re.finditer(r"\w+_barrier\(.*\);", SOURCE))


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
