"""The emulator's language and its place in MLX's graph, against NumPy, and proof that its checks can fail."""

import mlx.core as mx
import numpy as np
import pytest

from tests.ops.metal.generated import KernelError
from tests.ops.metal.samples import FUNCTIONS, edited_product, functions, product

# Small whole numbers, so that every product is exact in every dtype.
LEFT, RIGHT = np.random.default_rng(0).integers(-2, 3, size=(2, 3, 8, 8)).astype(np.float32)


def wanted_product(left, right, factor):
    result = factor * left @ right
    return result - result.max(axis=-1, keepdims=True)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_a_kernel_with_helpers_and_matrices_matches_numpy(dtype, gpu):
    result = product(gpu, mx.array(LEFT).astype(dtype), mx.array(RIGHT).astype(dtype), 2.0)
    np.testing.assert_array_equal(result.astype(mx.float32), wanted_product(LEFT, RIGHT, 2.0))


def test_functions_match_numpy(gpu):
    values = np.random.default_rng(0).uniform(0.1, 4, 32).astype(np.float32)
    for row, (expression, wanted) in zip(np.array(functions(gpu, mx.array(values))), FUNCTIONS.items(), strict=True):
        np.testing.assert_allclose(row, wanted(values.astype(np.float64)), rtol=1e-5, atol=1e-6, err_msg=expression)


def test_positions_cover_a_grid_that_the_threadgroups_do_not_divide(gpu):
    names = ["thread_position_in_grid", "threadgroup_position_in_grid", "thread_position_in_threadgroup"]
    names += ["threads_per_grid", "threadgroups_per_grid"]
    source = "const uint3 at = thread_position_in_grid;\nconst uint first = ((at.x * 5 + at.y) * 3 + at.z) * 16;\n"
    for index, name in enumerate(names):
        source += f"for (int axis = 0; axis < 3; axis++) seen[first + {3 * index} + axis] = int({name}[axis]);\n"
    kernel = gpu(name="positions", input_names=["unused"], output_names=["seen"], source=source)
    (seen,) = kernel(
        inputs=[mx.zeros(1)],
        grid=(20, 5, 3),
        threadgroup=(16, 4, 1),
        output_shapes=[(20, 5, 3, 16)],
        output_dtypes=[mx.int32],
        init_value=-7,
    )
    at = np.stack(np.indices((20, 5, 3)), axis=-1)
    same_for_all = np.broadcast_to([20, 5, 3, 2, 2, 3, -7], (20, 5, 3, 7))
    np.testing.assert_array_equal(seen, np.concatenate([at, at // [16, 4, 1], at % [16, 4, 1], same_for_all], axis=-1))


def test_kernels_run_in_a_compiled_gradient_on_new_values_each_time(quick_gpu):
    @mx.custom_function
    def op(left, right):
        return product(quick_gpu, left, right, 1.0)

    @op.vjp
    def _(primals, cotangent, output):
        # Not the true gradient, but a second launch, with a transposed input.
        return product(quick_gpu, cotangent, primals[1].swapaxes(1, 2), 2.0), None

    step = mx.compile(mx.value_and_grad(lambda left, right: (op(left + 1, right) * right).sum()))
    for left, right in [(LEFT, RIGHT), (RIGHT, LEFT)]:
        value, gradient = step(mx.array(left), mx.array(right))
        assert value.item() == (wanted_product(left + 1, right, 1.0) * right).sum()
        np.testing.assert_array_equal(gradient, wanted_product(right, right.swapaxes(1, 2), 2.0))


def test_a_crash_in_a_compiled_graph_is_an_exception_and_mlx_goes_on(quick_emulator):
    crashing = edited_product(quick_emulator.metal_kernel, "left + start", "left + (size_t(1) << 44)")
    left = mx.array(LEFT) + 1
    result = mx.compile(lambda left: crashing(left * 2, left) + 1)(left)
    for _ in range(2):
        with pytest.raises(KernelError, match="ended with -11"):
            mx.eval(result)
    np.testing.assert_array_equal(left * 2, (LEFT + 1) * 2)


MULTIPLY = "add_product(sum, pair_at(lefts, place), pair_at(rights, place));"
FAULTS = {
    "lanes reach one helper from two places": (MULTIPLY, f"if (member % 2) {MULTIPLY} else {MULTIPLY}", "some lanes"),
    "a helper writes past threadgroup memory": ("to[member]", "to[member + 1]", "heap-buffer-overflow"),
    "a vector is not aligned": ("(result + start)", "(result + start + 1)", "misaligned"),
    "too much threadgroup memory": ("lefts[SIDE * SIDE]", "lefts[8192]", "too much threadgroup memory"),
    "a minimum of mixed types": ("SIDE * SIDE;", "metal::min(SIDE, member);", "ambiguous"),
    "vectors of mixed types": ("sum -= peak", "sum -= int2(1)", "no match for .operator-"),
    "a matrix's elements taken for a vector": ("reinterpret_cast<thread float2&>(d.", "(d.", "no match for .operator="),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_a_gpu_would_not_allow_is_caught(fault, emulator):
    old, new, message = FAULTS[fault]
    with pytest.raises(KernelError, match=message):
        mx.eval(edited_product(emulator.metal_kernel, old, new)(mx.array(LEFT), mx.array(RIGHT)))
