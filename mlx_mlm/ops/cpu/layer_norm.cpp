// Layer normalisation, and RMS normalisation, which takes the mean as zero. numbers: eps, and whether to centre.
// The backward pass finds a row's statistics again: the row is in cache, and nothing is kept.
#include "kernel.h"
#include "math.h"

namespace {

struct Statistics {
  float mean, scale;
};

Statistics measure(const float* x, Size width, float eps, bool centred) {
  float sum = 0, squares = 0;
#pragma omp simd reduction(+ : sum)
  for (Size i = 0; i < width; i++) sum += x[i];
  const float mean = centred ? sum / width : 0;
#pragma omp simd reduction(+ : squares)
  for (Size i = 0; i < width; i++) squares += (x[i] - mean) * (x[i] - mean);
  return {mean, 1 / std::sqrt(squares / width + eps)};
}

}  // namespace

// in: x, weight, bias or none.
KERNEL(layer_norm) {
  const Size width = call.in[0].columns;
  const std::vector<float> zeros(width);
  const float *weight = call.in[1].row(), *bias = call.in[2].data ? call.in[2].row() : zeros.data();
  parallel_ranges(call.in[0].rows, width, [&](Size begin, Size end) {
    for (Size row = begin; row < end; row++) {
      const float* x = call.in[0].row(row);
      float* y = call.out[0].row(row);
      const Statistics s = measure(x, width, call.numbers[0], call.numbers[1]);
#pragma omp simd
      for (Size i = 0; i < width; i++) y[i] = (x[i] - s.mean) * s.scale * weight[i] + bias[i];
    }
  });
}

// in: dy, x, weight. out: dx, dweight, and dbias if there is a bias.
KERNEL(layer_norm_backward) {
  const Size rows = call.in[0].rows, width = call.in[0].columns, tasks = std::clamp<Size>(rows / 64, 1, 64);
  const float* weight = call.in[2].row();
  std::vector<float> partial(2 * tasks * width);
  parallel(tasks, [&](Size task) {
    float *dweight = &partial[task * width], *dbias = &partial[(tasks + task) * width];
    for (Size row = rows * task / tasks; row < rows * (task + 1) / tasks; row++) {
      const float *dy = call.in[0].row(row), *x = call.in[1].row(row);
      float* dx = call.out[0].row(row);
      const Statistics s = measure(x, width, call.numbers[0], call.numbers[1]);
      float mean_dy = 0, mean_product = 0;
#pragma omp simd reduction(+ : mean_dy, mean_product)
      for (Size i = 0; i < width; i++) {
        const float normal = (x[i] - s.mean) * s.scale;
        dweight[i] += dy[i] * normal;
        dbias[i] += dy[i];
        mean_dy += dy[i] * weight[i];
        mean_product += dy[i] * weight[i] * normal;
      }
      mean_dy = call.numbers[1] ? mean_dy / width : 0;
      mean_product /= width;
#pragma omp simd
      for (Size i = 0; i < width; i++)
        dx[i] = s.scale * (dy[i] * weight[i] - mean_dy - (x[i] - s.mean) * s.scale * mean_product);
    }
  });
  for (size_t output = 1; output < call.out.size(); output++) {
    std::fill_n(call.out[output].row(), width, 0.0f);
    add_columns(&partial[(output - 1) * tasks * width], tasks, width, call.out[output].row());
  }
}
