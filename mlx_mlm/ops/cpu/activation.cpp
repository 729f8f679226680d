// Activations and their gated forms. numbers: which activation, and whether it is gated.
#include "kernel.h"
#include "math.h"

namespace {

struct Point {
  float value, derivative;
};

// The normal distribution's tail is formula 7.1.26 of Abramowitz and Stegun, good to 1e-7.
INLINE Point gelu(float x) {
  const float t = 1 / (1 + 0.231641888f * std::fabs(x)), gaussian = fast_exp(-0.5f * x * x);
  const float series = (((1.061405429f * t - 1.453152027f) * t + 1.421413741f) * t - 0.284496736f) * t + 0.254829592f;
  const float tail = 0.5f * series * t * gaussian, cdf = x < 0 ? tail : 1 - tail;
  return {x * cdf, cdf + x * gaussian * 0.398942280f};
}

// x sigmoid(u), where du is the derivative of u.
INLINE Point times_sigmoid(float x, float u, float du) {
  const float s = 1 / (1 + fast_exp(-u));
  return {x * s, s + x * s * (1 - s) * du};
}

INLINE Point gelu_tanh(float x) {
  constexpr float a = 1.595769122f, b = a * 0.044715f;
  return times_sigmoid(x, x * (a + b * x * x), a + 3 * b * x * x);
}

INLINE Point relu(float x) { return {x < 0 ? 0 : x, x > 0 ? 1.0f : 0.0f}; }

INLINE Point silu(float x) { return times_sigmoid(x, x, 1); }

template <Point at(float)>
void apply(const Call& call) {
  const bool gated = call.numbers[1], backward = call.in.size() == 2;
  const Size width = call.in[0].columns / (1 + gated);
  parallel_ranges(call.in[0].rows, width, [&](Size begin, Size end) {
    for (Size row = begin; row < end; row++) {
      const float *x = call.in[0].row(row), *gate = x + width, *dy = call.in.back().row(row);
      float* out = call.out[0].row(row);
      if (!backward && !gated) {
#pragma omp simd
        for (Size i = 0; i < width; i++) out[i] = at(x[i]).value;
      } else if (!backward) {
#pragma omp simd
        for (Size i = 0; i < width; i++) out[i] = at(x[i]).value * gate[i];
      } else if (!gated) {
#pragma omp simd
        for (Size i = 0; i < width; i++) out[i] = dy[i] * at(x[i]).derivative;
      } else {
#pragma omp simd
        for (Size i = 0; i < width; i++) {
          const float input = x[i];
          out[i] = dy[i] * gate[i] * at(input).derivative;
          out[width + i] = dy[i] * at(input).value;
        }
      }
    }
  });
}

constexpr Kernel kinds[] = {apply<gelu>, apply<gelu_tanh>, apply<relu>, apply<silu>};

}  // namespace

// in: x.
KERNEL(activation) { kinds[int(call.numbers[0])](call); }

// in: x, dy.
KERNEL(activation_backward) { kinds[int(call.numbers[0])](call); }
