// Products with matrices that are stored in under 32 bits, and the low-rank update of LoRA.
#include "kernel.h"
#include "math.h"

namespace {

// By integer steps, since the threads treat denormal operands as zero and small weights are denormal in float16.
INLINE float from_half(uint32_t half) {
  constexpr uint32_t exponent_bits = 31u << 23, rebias = 112u << 23;
  const uint32_t moved = (half & 0x7FFF) << 13, exponent = moved & exponent_bits;
  const uint32_t normal = moved + (exponent == exponent_bits ? 2 * rebias : rebias);
  const uint32_t small = std::bit_cast<uint32_t>(std::bit_cast<float>(moved + rebias + (1u << 23)) - 0x1p-14f);
  return std::bit_cast<float>((exponent ? normal : small) | (half & 0x8000) << 16);
}

// The first three inputs of a call, and its first number: the same codes as in matrices.py.
struct Narrow {
  enum Format { FOUR_BITS = 4, EIGHT_BITS = 8, FLOAT16 = 16, BFLOAT16 = 17 };
  const Tensor &words, &scales, &biases;
  const Format format;
  const Size rows = words.rows, columns = words.columns * 32 / std::min<int>(format, 16);

  explicit Narrow(const Call& call)
      : words(call.in[0]), scales(call.in[1]), biases(call.in[2]), format(Format(int(call.numbers[0]))) {}

  void widen(Size begin, Size end, float* __restrict to) const {
    const Size count = (end - begin) * columns;
    if (format >= FLOAT16) {
      const auto* from = reinterpret_cast<const uint16_t*>(words.row<uint32_t>(begin));
      if (format == FLOAT16)
        for (Size i = 0; i < count; i++) to[i] = from_half(from[i]);
      else
        for (Size i = 0; i < count; i++) to[i] = std::bit_cast<float>(uint32_t(from[i]) << 16);
      return;
    }
    const Size group = columns / scales.columns;
    const uint32_t* from = words.row<uint32_t>(begin);
    for (Size index = 0; index < count / group; index++, to += group, from += group * format / 32) {
      const float scale = scales.row(begin)[index], bias = biases.row(begin)[index];
      if (format == EIGHT_BITS) {
        const auto* levels = reinterpret_cast<const uint8_t*>(from);
        for (Size i = 0; i < group; i++) to[i] = levels[i] * scale + bias;
        continue;
      }
      using Integers = int32_t __attribute__((vector_size(32)));
      using Floats = float __attribute__((vector_size(32)));
      for (Size i = 0; i < group / 8; i++) {
        const Integers levels = ((Integers{} + int32_t(from[i])) >> Integers{0, 4, 8, 12, 16, 20, 24, 28}) & 15;
        const Floats values = __builtin_convertvector(levels, Floats) * scale + bias;
        std::memcpy(to + 8 * i, &values, sizeof values);
      }
    }
  }

  void widen_in_parallel(float* to) const {
    parallel_ranges(rows, columns, [&](Size begin, Size end) { widen(begin, end, to + begin * columns); });
  }
};

}  // namespace

// in: words, scales or none, biases or none. numbers: the format.
KERNEL(widen) { Narrow(call).widen_in_parallel(call.out[0].row()); }

// in: as above, then x, and a bias or none. numbers: the format, whether the matrix is transposed.
KERNEL(narrow_product) {
  constexpr Size few_rows = 64, band = 64;
  const Narrow matrix(call);
  const Tensor &x = call.in[3], &y = call.out[0];
  const float* bias = call.in[4].row();
  const bool transposed = call.numbers[1];
  if (!transposed || x.rows > few_rows) {
    const Scratch wide(matrix.rows * matrix.columns);
    matrix.widen_in_parallel(wide.data);
    return multiply_in_parallel(y.rows, y.columns, x.columns, {x.row(), x.columns},
                                {wide.data, matrix.columns, transposed}, y.row(), false, bias);
  }
  // With few rows the time goes into moving the matrix, so a band of it is widened and used while it is in cache.
  parallel((matrix.rows + band - 1) / band, [&](Size task) {
    const Size begin = task * band, end = std::min(matrix.rows, begin + band);
    thread_local std::vector<float> wide;
    wide.resize(std::max<size_t>(wide.size(), band * matrix.columns));
    matrix.widen(begin, end, wide.data());
    for (Size row = 0; bias && row < y.rows; row++) std::copy(bias + begin, bias + end, y.row(row) + begin);
    multiply(y.rows, end - begin, x.columns, {x.row(), x.columns}, {wide.data(), matrix.columns, true}, y.row() + begin,
             y.columns, bias);
  });
}

// c + a b. in: c, a, b. numbers: whether b is transposed.
KERNEL(add_product) {
  const Tensor &c = call.in[0], &a = call.in[1], &b = call.in[2], &sum = call.out[0];
  if (sum.data != c.data) std::copy_n(c.row(), c.size(), sum.row());
  multiply_in_parallel(c.rows, c.columns, a.columns, {a.row(), a.columns}, {b.row(), b.columns, bool(call.numbers[0])},
                       sum.row(), true);
}
