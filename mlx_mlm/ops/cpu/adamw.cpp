// Passes over whole gradients: the optimizer's two, and scaling.
#include <numeric>

#include "kernel.h"
#include "math.h"

// in: any number of gradients.
KERNEL(global_norm) {
  constexpr Size step = 32768;
  std::vector<std::pair<const float*, Size>> pieces;
  for (const Tensor& x : call.in)
    for (Size first = 0; first < x.size(); first += step)
      pieces.emplace_back(x.row() + first, std::min(step, x.size() - first));
  std::vector<double> squares(pieces.size());
  parallel(pieces.size(), [&](Size i) { squares[i] = dot(pieces[i].first, pieces[i].first, pieces[i].second); });
  *call.out[0].row() = std::sqrt(std::accumulate(squares.begin(), squares.end(), 0.0));
}

// in: x, and one number to multiply it by.
KERNEL(scale) {
  parallel_ranges(call.in[0].size(), 1, [&](Size begin, Size end) {
    const float *x = call.in[0].row(), factor = *call.in[1].row();
    float* y = call.out[0].row();
#pragma omp simd
    for (Size i = begin; i < end; i++) y[i] = x[i] * factor;
  });
}

// in: weight, mean, square, gradient, and the array from adamw_factors. out: weight, mean, square.
KERNEL(adamw) {
  parallel_ranges(call.in[0].size(), 1, [&](Size begin, Size end) {
    const float *weight = call.in[0].row(), *mean = call.in[1].row(), *square = call.in[2].row();
    const float *gradient = call.in[3].row(), *f = call.in[4].row();
    float *new_weight = call.out[0].row(), *new_mean = call.out[1].row(), *new_square = call.out[2].row();
    const float scale = f[0], first = f[1], second = f[2], size = f[3], correction = f[4], eps = f[5], shrink = f[6];
#pragma omp simd
    for (Size i = begin; i < end; i++) {
      const float g = gradient[i] * scale;
      const float m = mean[i] + first * (g - mean[i]), v = square[i] + second * (g * g - square[i]);
      new_weight[i] = weight[i] * shrink - size * m / (std::sqrt(v) * correction + eps);
      new_mean[i] = m;
      new_square[i] = v;
    }
  });
}
