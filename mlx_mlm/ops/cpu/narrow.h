// Matrices that are stored in under 32 bits.
#pragma once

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

// The formats have the same codes as in matrices.py.
struct Narrow {
  enum Format { FOUR_BITS = 4, EIGHT_BITS = 8, FLOAT16 = 16, BFLOAT16 = 17, FLOAT32 = 32 };
  const Tensor &words, &scales, &biases;
  const Format format;
  const Size rows = words.rows, columns = words.columns * 32 / (format == BFLOAT16 ? 16 : format);

  // The first three inputs of a call, and its first number.
  explicit Narrow(const Call& call)
      : words(call.in[0]), scales(call.in[1]), biases(call.in[2]), format(Format(int(call.numbers[0]))) {}

  // Not for FLOAT32.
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
      using EightIntegers = int32_t __attribute__((vector_size(32)));
      using EightFloats = float __attribute__((vector_size(32)));
      for (Size i = 0; i < group / 8; i++) {
        constexpr EightIntegers shifts{0, 4, 8, 12, 16, 20, 24, 28};
        const EightIntegers levels = ((EightIntegers{} + int32_t(from[i])) >> shifts) & 15;
        const EightFloats values = __builtin_convertvector(levels, EightFloats) * scale + bias;
        std::memcpy(to + 8 * i, &values, sizeof values);
      }
    }
  }

  void widen_in_parallel(float* to) const {
    parallel_ranges(rows, columns, [&](Size begin, Size end) { widen(begin, end, to + begin * columns); });
  }
};

}  // namespace
