// The pass that StableAdamW makes before AdamW's.
#include <numeric>

#include "kernel.h"
#include "math.h"

// in: square, gradient, and the array from adamw_factors. numbers: the least denominator. out: this tensor's factors.
KERNEL(stable_adamw) {
  constexpr Size step = 32768;
  const Size size = call.in[0].size();
  const float* f = call.in[2].row();
  std::vector<double> sums((size + step - 1) / step);
  parallel(sums.size(), [&](Size piece) {
    const float *square = call.in[0].row(), *gradient = call.in[1].row();
    const float scale = f[0], second = f[2], correction = f[4] * f[4];
    const float least = std::max<float>(f[5] * f[5], call.numbers[0]);
    const Size end = std::min(size, (piece + 1) * step);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Size i = piece * step; i < end; i++) {
      const float g = gradient[i] * scale, expected = (square[i] + second * (g * g - square[i])) * correction;
      sum += g * g / (expected > least ? expected : least);
    }
    sums[piece] = sum;
  });
  const double divisor = std::max(1.0, std::sqrt(std::accumulate(sums.begin(), sums.end(), 0.0) / size));
  float* out = call.out[0].row();
  std::copy_n(f, call.in[2].size(), out);
  out[3] = f[3] / divisor;
  out[6] = 1 - (1 - f[6]) / divisor;
}
