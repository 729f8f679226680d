// Scalar functions without calls or branches, so that the loops around them vectorise.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#define INLINE static inline __attribute__((always_inline))

// e^x to about one unit in the last place. Zero below -87; NaN stays NaN.
INLINE float fast_exp(float x) {
  constexpr float rounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
  const float shifted = x * 1.44269504f + rounder;
  const float n = shifted - rounder;
  const float r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact.
  float series = 1.0f / 5040;
  series = series * r + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const float result = series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127u) << 23);
  return x < -87.0f ? 0.0f : x > 88.0f ? INFINITY : result;
}

// The same function as `random_bits` in dropout.py.
INLINE uint32_t random_bits(uint32_t seed, uint32_t counter) {
  uint32_t x = seed + counter * 0x9E3779B9u;
  x = (x ^ (x >> 16)) * 0x7FEB352Du;
  x = (x ^ (x >> 15)) * 0x846CA68Bu;
  return x ^ (x >> 16);
}

struct Dropout {
  uint32_t site, threshold;
  float scale;

  explicit Dropout(const double* numbers) : site(numbers[0]), threshold(numbers[1]), scale(numbers[2]) {}
  float factor(uint32_t seed, uint32_t counter) const { return random_bits(seed, counter) >= threshold ? scale : 0.0f; }
};

// NaN is ignored here; it shows in the exponentials that follow. clang vectorises no reduction of this kind,
// so the lanes are spelled out.
INLINE float largest(const float* x, int64_t count) {
  float lanes[16];
  std::fill_n(lanes, 16, -INFINITY);
  int64_t i = 0;
  for (; i + 16 <= count; i += 16) {
#pragma omp simd
    for (int lane = 0; lane < 16; lane++) lanes[lane] = x[i + lane] > lanes[lane] ? x[i + lane] : lanes[lane];
  }
  for (; i < count; i++) lanes[0] = x[i] > lanes[0] ? x[i] : lanes[0];
  for (int half = 8; half; half /= 2)
    for (int lane = 0; lane < half; lane++) lanes[lane] = std::max(lanes[lane], lanes[lane + half]);
  return lanes[0];
}

// Replaces x with e^(x - shift), and returns the sum.
INLINE float exponentiate(float* x, int64_t count, float shift) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) {
    x[i] = fast_exp(x[i] - shift);
    sum += x[i];
  }
  return sum;
}

INLINE float dot(const float* a, const float* b, int64_t count) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}
