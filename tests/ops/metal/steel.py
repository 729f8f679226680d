"""Runs the attention kernel whose headers come with the installed MLX, as the body of a custom kernel."""

import re
from pathlib import Path

import mlx.core as mx

INCLUDES = Path(mx.__file__).parent / "include"
ATTENTION = "mlx/backend/metal/kernels/steel/attn/kernels/steel_attention.h"
HEAD_SIZE = 64
# MLX's own choice for this head size: tiles of 32 queries and 32 keys, and four SIMD groups.
TILE, SIMDGROUPS = 32, 4

# This header of MLX specialises a template for each address space. To g++ they are all one, so TRAITS takes its place.
REPLACED = "mlx/backend/metal/kernels/steel/utils/type_traits.h"
TRAITS = """
namespace metal {
template <bool, typename Yes, typename No> struct Choose { using type = Yes; };
template <typename Yes, typename No> struct Choose<false, Yes, No> { using type = No; };
template <bool choice, typename Yes, typename No> using conditional_t = typename Choose<choice, Yes, No>::type;
template <bool> struct Enable {};
template <> struct Enable<true> { using type = void; };
template <bool choice> using enable_if_t = typename Enable<choice>::type;
template <typename A, typename B> constexpr bool is_same_v = __is_same(A, B);
template <typename T> struct is_integral { static constexpr bool value = is_same_v<T, int> || is_same_v<T, bool>; };
template <typename T> T pointed_at(const T*);
template <typename Pointer> using pointer_element_t = decltype(pointed_at(Pointer()));
using precise::log2;
}
"""

BODY = """
const int heads = queries_shape[1], length = queries_shape[2], key_count = keys_shape[2];
AttnParams params = {};
params.B = queries_shape[0];
params.H = heads;
params.D = SIZE;
params.gqa_factor = 1;
params.scale = metal::precise::rsqrt(float(SIZE));
params.qL = length;
params.NQ = (length + TILE - 1) / TILE;
params.NQ_aligned = length / TILE;
params.qL_rem = length % TILE;
params.kL = key_count;
params.NK = (key_count + TILE - 1) / TILE;
params.NK_aligned = key_count / TILE;
params.kL_rem = key_count % TILE;
AttnMaskParams mask_params = {{0, 0, key_count}};
for (int axis = 0; axis < 3; axis++) {
  params.Q_strides[axis] = params.O_strides[axis] = queries_strides[axis];
  params.K_strides[axis] = params.V_strides[axis] = keys_strides[axis];
}
attention<T, TILE, TILE, SIZE, SIZE, SIMDGROUPS, 1, bool>(
    queries, keys, values, output, &params, &mask_params, visible, nullptr, log_sums, thread_index_in_simdgroup,
    simdgroup_index_in_threadgroup, threadgroup_position_in_grid, thread_position_in_threadgroup);
"""


def _with_includes(name, seen):
    if name in seen:
        return ""
    seen.add(name)
    text = (INCLUDES / name).read_text(encoding="utf-8").replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda match: _with_includes(match[1], seen), text)


def _header():
    def function_constant(match):
        return f"constexpr {match[1]} {match[2]} = {int(match[2] in ('has_mask', 'save_lse'))};"

    text = _with_includes(ATTENTION, {REPLACED})
    text = re.sub(r"constant (\w+) (\w+) \[\[function_constant\(\d+\)\]\];", function_constant, text)
    # g++ does not take this attribute between a type and a parameter's name.
    return TRAITS + re.sub(r"\[\[threadgroup\(\d+\)\]\]", "", text) + "\n"


def attention(emulator, queries, keys, values, visible):
    """The output and each query's log-sum-exp.

    The arrays are (batch, heads, tokens, HEAD_SIZE), and ``visible`` is a boolean (queries, keys).
    """
    kernel = emulator.metal_kernel(
        name="steel",
        input_names=["queries", "keys", "values", "visible"],
        output_names=["output", "log_sums"],
        header=_header(),
        source=BODY,
    )
    batch, heads, length, _ = queries.shape
    return kernel(
        inputs=[queries, keys, values, visible],
        template=[("T", queries.dtype), ("SIZE", HEAD_SIZE), ("TILE", TILE), ("SIMDGROUPS", SIMDGROUPS)],
        grid=(32 * -(-length // TILE), SIMDGROUPS * heads, batch),
        threadgroup=(32, SIMDGROUPS, 1),
        output_shapes=[queries.shape, (batch, heads, length)],
        output_dtypes=[queries.dtype, mx.float32],
    )
