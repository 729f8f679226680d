"""Small kernels that use each part of the language that the emulator has."""

import mlx.core as mx
import numpy as np

PRODUCT_HEADER = """
#include <metal_simdgroup_matrix>
#include <metal_stdlib>

#define UNROLL _Pragma("clang loop unroll(full)")
constant constexpr int SIDE = 8;
constant constexpr float FACTORS[2] = {1.0f, 0.5f};

struct Place {
  int row;
  int column;
};

METAL_FUNC Place place_of(ushort lane) {
  return Place{(lane & 16) / 4 + (lane & 6) / 2, (lane & 8) / 2 + (lane & 1) * 2};
}

template <typename T>
METAL_FUNC void stage(threadgroup T* to, const device T* from, const constant float& factor, uint member) {
  to[member] = T(float(from[member]) * factor);
}

template <typename T>
METAL_FUNC float2 pair_at(const threadgroup T* tile, const thread Place& place) {
  float2 pair;
  UNROLL
  for (int i = 0; i < 2; i++) {
    pair[i] = float(tile[place.row * SIDE + place.column + i]);
  }
  return pair;
}

METAL_FUNC void add_product(thread float2& sum, float2 left, float2 right) {
  metal::simdgroup_matrix<float, 8, 8> a, b, c, d;
  reinterpret_cast<thread float2&>(a.thread_elements()) = left;
  reinterpret_cast<thread float2&>(b.thread_elements()) = right;
  reinterpret_cast<thread float2&>(c.thread_elements()) = sum;
  simdgroup_multiply_accumulate(d, a, b, c);
  sum = reinterpret_cast<thread float2&>(d.thread_elements());
}
"""

PRODUCT = """
threadgroup T lefts[SIDE * SIDE], rights[SIDE * SIDE];
const uint member = thread_position_in_threadgroup.y * 32 + thread_position_in_threadgroup.x;
const size_t start = size_t(threadgroup_position_in_grid.z) * SIDE * SIDE;
stage(lefts, left + start, factor, member);
stage(rights, right + start, FACTORS[0], member);
threadgroup_barrier(mem_flags::mem_threadgroup);

const Place place = place_of(ushort(thread_index_in_simdgroup));
float2 sum = float2(1.0f);
add_product(sum, pair_at(lefts, place), pair_at(rights, place));
float peak = metal::max(sum.x, sum.y);
peak = metal::max(peak, simd_shuffle_xor(peak, ushort(1)));
peak = metal::max(peak, simd_shuffle_xor(peak, ushort(8)));
simdgroup_barrier(mem_flags::mem_none);
sum -= peak;
if (simdgroup_index_in_threadgroup == 0) {
  device vec<T, 2>* pairs = reinterpret_cast<device vec<T, 2>*>(result + start);
  pairs[(place.row * SIDE + place.column) / 2] = vec<T, 2>(sum);
}
"""


def product(factory, left, right, factor, source=PRODUCT, header=PRODUCT_HEADER):
    """``factor * left @ right`` less the maximum of each row, for arrays of (count, 8, 8)."""
    kernel = factory(
        name="product", input_names=["left", "right", "factor"], output_names=["result"], source=source, header=header
    )
    return kernel(
        inputs=[left, right, mx.array(factor, mx.float32)],
        template=[("T", left.dtype)],
        grid=(32, 2, left.shape[0]),
        threadgroup=(32, 2, 1),
        output_shapes=[left.shape],
        output_dtypes=[left.dtype],
    )[0]


def edited_product(factory, old, new):
    """The product kernel with the first ``old`` of its header or body replaced."""
    whole = f"{PRODUCT_HEADER}\0{PRODUCT}"
    assert old in whole, "the edit no longer applies to the kernel"
    header, source = whole.replace(old, new, 1).split("\0")
    return lambda left, right: product(factory, left, right, 1.0, source, header)


# Each is an expression of a positive float a, with the same in NumPy.
FUNCTIONS = {
    "metal::min(a, 1.0f) + metal::max(a, 2.0)": lambda a: np.minimum(a, 1) + np.maximum(a, 2),
    "metal::abs(1.0f - a) + float(metal::abs(-3))": lambda a: abs(1 - a) + 3,
    "metal::fma(a, 2.0f, 3.0f)": lambda a: a * 2 + 3,
    "metal::select(a, -a, a > 1.0f)": lambda a: np.where(a > 1, -a, a),
    "metal::clamp(a, 1.0f, 2.0f) + float(metal::clamp(int(a), 1, 2))": lambda a: (
        np.clip(a, 1, 2) + np.clip(np.floor(a), 1, 2)
    ),
    "metal::fast::exp(a) + metal::fast::exp(-INFINITY)": np.exp,
    "metal::fast::exp2(a)": np.exp2,
    "metal::fast::log2(a)": np.log2,
    "metal::precise::exp(a)": np.exp,
    "metal::precise::exp2(a)": np.exp2,
    "metal::precise::log(a)": np.log,
    "metal::precise::log2(a)": np.log2,
    "metal::precise::sqrt(a)": np.sqrt,
    "metal::precise::rsqrt(a)": lambda a: a**-0.5,
    "metal::precise::tanh(a)": np.tanh,
    "metal::simd_sum(a)": lambda a: a.sum(),
    "metal::simd_max(a)": lambda a: a.max(),
    "metal::simd_min(a)": lambda a: a.min(),
    "metal::simd_shuffle(a, ushort(5))": lambda a: a[5],
    "metal::simd_shuffle_xor(a, ushort(9))": lambda a: a[np.arange(32) ^ 9],
    "(2.0f * float4(1.0f, a, 3.0f, 4.0f) - float4(a) / 4.0f).y": lambda a: 1.75 * a,
    "metal::precise::sqrt(metal::max(float4(a, 0.0f, 0.0f, a * a), 1.0f))[3]": lambda a: np.maximum(a, 1),
}


def functions(factory, values):
    """One row for each of FUNCTIONS, of 32 ``values``."""
    lines = [f"results[{row} * 32 + lane] = {expression};" for row, expression in enumerate(FUNCTIONS)]
    source = "\n".join(["const uint lane = thread_position_in_grid.x;", "const float a = values[lane];", *lines])
    kernel = factory(name="functions", input_names=["values"], output_names=["results"], source=source)
    return kernel(
        inputs=[values],
        grid=(32, 1, 1),
        threadgroup=(32, 1, 1),
        output_shapes=[(len(FUNCTIONS), 32)],
        output_dtypes=[mx.float32],
    )[0]
