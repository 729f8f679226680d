"""The model of what Metal would launch: small graphs that are worked out by hand, and bounds on the default steps."""

import json
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import pytest

if sys.platform != "linux":
    pytest.skip("The model's extension is built on Linux only.", allow_module_level=True)

from benchmarks.graph.counting import kernels_of
from benchmarks.graph.graph import given
from benchmarks.graph.kernel_flops import FLOPS
from benchmarks.graph.report import totals
from benchmarks.graph.stand_ins import metal_primitives

RUNNER = Path(__file__).parent.parent / "benchmarks" / "run.py"

# The most launches, TFLOP and GB. These are counts, the same on any machine. Lower them when a change gains.
BOUNDS = {
    ("modernbert", "plain"): (3600, 6.5, 79),
    ("modernbert", "kernels"): (1650, 6.3, 42),
    ("bert", "plain"): (2900, 4.7, 57),
    ("bert", "kernels"): (1900, 4.4, 29),
}
# The weights in the products of all layers but the last. Each costs 6 FLOPs for each of a step's 8,192 tokens.
WEIGHTS = {"modernbert": 21 * 768 * (4 * 768 + 3 * 1152), "bert": 11 * 768 * (4 * 768 + 2 * 3072)}


@pytest.fixture(autouse=True)
def metal():
    with metal_primitives():
        yield


def array(*shape, dtype=mx.float32):
    return given(mx.zeros(shape, dtype))


def cost(*outputs):
    """Launches, FLOPs and bytes."""
    found = totals(kernels_of(outputs))
    return found["launches"], found["flops"], found["bytes"]


def test_views_are_free_until_a_reshape_must_copy():
    x = array(4, 6, 10)
    assert cost(x.reshape(24, 10)[::2].T, *mx.split(x, 2, axis=2), x[:, :, :5].reshape(24, 5)) == (0, 0, 0)
    assert cost(x.swapaxes(0, 1).reshape(6, 2, 2, 10)) == (0, 0, 0)
    assert cost(x.swapaxes(0, 1).reshape(24, 10)) == (1, 0, 2 * 960)
    assert cost(x[:, :, :5].reshape(4, 30)) == (1, 0, 2 * 480)


@pytest.mark.fused
def test_a_compiled_chain_is_one_kernel_that_reads_a_broadcast_input_once():
    def chain(x, bias):
        return (mx.exp(x + bias) * x).astype(mx.float16)

    x, bias = array(8, 100), array(100)
    assert cost(chain(x, bias)) == (4, 0, (3200 + 400 + 3200) + 2 * 3200 + 3 * 3200 + (3200 + 1600))
    assert cost(mx.compile(chain)(x, bias)) == (1, 0, 3200 + 400 + 1600)


def test_a_cast_keeps_a_transposed_array_transposed():
    assert cost(array(6, 10).T.astype(mx.float16).T.reshape(60)) == (1, 0, 240 + 120)


def test_a_product_copies_only_an_operand_with_no_unit_stride():
    a, b = array(8, 32), array(16, 32)
    assert cost(a @ b.T) == (1, 2 * 8 * 32 * 16, 4 * (256 + 512 + 128))
    assert cost(a[:, ::2] @ b.T[:16]) == (2, 2 * 8 * 16 * 16, 4 * (2 * 128 + 128 + 256 + 128))


def test_overlapping_windows_count_in_full_and_a_broadcast_mask_once():
    windows = mx.as_strided(array(20, 8), (4, 8, 8), (32, 8, 1))
    scores = mx.addmm(array(5, 8), array(4, 5, 8), windows.swapaxes(1, 2))
    assert cost(scores) == (1, 2 * 4 * 5 * 8 * 8, 4 * (40 + 160 + 256 + 160))


def test_concatenating_copies_each_part_and_padding_fills_first():
    x = array(10, 10)
    assert cost(mx.concatenate([x[:, :3], x.T[:, :2]], axis=1)) == (2, 0, 2 * 120 + 2 * 80)
    assert cost(mx.pad(x, 1)) == (2, 0, 4 * 144 + 2 * 400)


def test_an_update_copies_the_whole_array_only_if_something_else_reads_it():
    x, part = mx.exp(array(100)), array(10)
    updated = mx.slice_update(x, part, mx.array([0]), [0])
    assert cost(updated) == (2, 0, 800 + 80)
    assert cost(updated, x) == (3, 0, 800 + 800 + 80)


def test_a_gather_reads_only_the_rows_that_it_takes():
    assert cost(array(1000, 16)[array(5, dtype=mx.int32)]) == (1, 0, 20 + 2 * 320)


def test_custom_functions_and_dependencies_pass_views_on():
    turned = mx.custom_function(lambda x: x.T)(array(6, 10))
    waiting = mx.depends(turned, [mx.exp(array(3))])
    assert cost(waiting.T.reshape(60)) == (1, 0, 24)
    assert cost(waiting.reshape(60)) == (2, 0, 24 + 480)


def test_a_norm_is_one_kernel_and_its_gradient_sums_columns():
    x, weight, bias, slopes = array(10, 20), array(20), array(20), array(10, 20)
    outputs, gradients = mx.vjp(lambda *arrays: mx.fast.layer_norm(*arrays, 1e-5), [x, weight, bias], [slopes])
    assert cost(*outputs) == (1, 0, 2 * 800 + 2 * 80)
    assert cost(*gradients) == (3, 0, (4 * 800 + 2 * 80) + 2 * (800 + 80))


def test_rotary_positions_copy_a_part_of_a_fused_projection():
    def turned(x):
        heads = x.reshape(2, 5, 3, 8).swapaxes(1, 2)
        return mx.fast.rope(heads, 8, traditional=False, base=100.0, scale=1.0, offset=0)

    assert cost(turned(array(10, 24))) == (1, 0, 2 * 960)
    assert cost(turned(array(10, 72)[:, :24])) == (2, 0, 4 * 960)


@pytest.mark.parametrize(
    ("size", "gradient", "forced", "fused"),
    [(64, False, False, True), (32, False, False, False), (64, True, False, False), (64, True, True, True)],
)
def test_masked_attention_is_fused_where_metal_fuses_it(size, gradient, forced, fused):
    q, k, v = (array(2, 3, 16, size) for _ in range(3))
    mask = array(2, 1, 16, 16, dtype=mx.bool_)

    def attend(q):
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=0.5, mask=mask, force_fused=forced)

    mixed = mx.vjp(attend, [q], [q])[0][0] if gradient else attend(q)
    launches, flops, moved = cost(mixed.swapaxes(1, 2).reshape(32, -1))
    assert flops == 2 * 2 * (2 * 3 * 16 * 16 * size)
    if fused:
        assert (launches, moved) == (1, 4 * q.nbytes + 512)
    else:  # Scaling, a product, the mask, the softmax, a product, and joining the heads.
        assert launches == 6


def test_a_custom_kernel_reads_each_input_once_and_copies_strided_ones(monkeypatch):
    monkeypatch.setitem(FLOPS, "example", lambda inputs, template: template["N"] * inputs["counts"].sum().item())
    kernel = mx.fast.metal_kernel(name="example", input_names=["a", "b", "c", "counts"], output_names=["y"], source="")

    @mx.compile
    def launch(x, counts):
        inputs = [x, x, x[:, :5], counts]
        return kernel(inputs=inputs, template=[("N", 7)], output_shapes=[(10,)], output_dtypes=[mx.float16])[0]

    assert cost(launch(array(10, 10), mx.array([1, 2]))) == (2, 21, 2 * 200 + (400 + 200 + 8 + 20))


def test_a_kernel_takes_the_longer_of_its_two_times():
    a = array(4000, 4000)
    assert totals(kernels_of([a @ a]))["modelled_seconds"]["M1"] == pytest.approx(128e9 / 2e12 + 5e-6)
    assert totals(kernels_of([mx.exp(a)]))["modelled_seconds"]["M1"] == pytest.approx(128e6 / 58e9 + 5e-6)


def test_the_default_steps_cost_no_more_than_they_did():
    command = [sys.executable, RUNNER, "graph", *WEIGHTS, "--kinds", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    results = {result["case"]: result for result in json.loads(done.stdout)["results"]}
    for (workload, path), (launches, teraflops, gigabytes) in BOUNDS.items():
        found = results[f"{workload}, {path}"]
        assert found["launches"] <= launches, (workload, path)
        assert found["flops"] <= teraflops * 1e12, (workload, path)
        assert found["bytes"] <= gigabytes * 1e9, (workload, path)
        assert found["kinds"]["linear product"]["flops"] > 6 * 8192 * WEIGHTS[workload], (workload, path)
